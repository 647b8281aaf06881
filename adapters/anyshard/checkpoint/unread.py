"""A tensor that stays on disk until it is used, so that a rank reads only its own range of each weight."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.formats.contents import StoredTensor, map_leaves

_DESCRIBING = frozenset(("size", "dim", "numel", "is_floating_point", "is_complex", "element_size", "__len__"))
_DESCRIBED = frozenset(("shape", "ndim", "dtype", "layout", "requires_grad", "is_sparse", "is_cuda", "is_leaf"))


class Unread(torch.Tensor):
    """Any use of its values reads all of it, once, so that an edit through a view is kept. We use `read_range`."""

    stored: StoredTensor
    _read: torch.Tensor | None = None

    @classmethod
    def of(cls, stored: StoredTensor) -> Unread:
        # On the meta device, so that code that gets past us fails instead of finding stray values.
        unread = torch.empty(stored.shape, dtype=stored.dtype, device="meta").as_subclass(cls)
        unread.stored = stored
        return unread

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first, kwargs = func.__name__, args[0] if args else None, kwargs or {}
        if isinstance(first, cls) and first._read is None:
            attribute = func.__self__.__name__ if name == "__get__" else None
            if name in _DESCRIBING or attribute in _DESCRIBED:
                return super().__torch_function__(func, types, args, kwargs)  # type: ignore[no-untyped-call]
            if attribute in ("device", "is_meta"):
                return torch.device("cpu") if attribute == "device" else False
        if isinstance(first, cls) and name in ("detach", "requires_grad_"):  # `nn.Parameter` insists on the class
            return first
        args, kwargs = map_leaves((tuple(args), kwargs), lambda leaf: leaf.whole() if isinstance(leaf, cls) else leaf)
        return func(*args, **kwargs)

    def source(self) -> StoredTensor | torch.Tensor:
        """The tensor on disk, unless it has been read."""
        return self.stored if self._read is None else self._read

    def read_range(self, start: int, stop: int) -> torch.Tensor:
        return self.stored.read(start, stop) if self._read is None else self._read.reshape(-1)[start:stop]

    def whole(self) -> torch.Tensor:
        if self._read is None:
            self._read = self.stored.whole()
        return self._read

    def __deepcopy__(self, memo: Any) -> torch.Tensor:
        return Unread.of(self.stored) if self._read is None else self._read.clone()
