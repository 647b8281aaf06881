"""Lets `prepare` compute with stored weights, as DoRA does. Each is read for the one operation that needs it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from anyshard.formats.contents import StoredTensor
from anyshard.plan.packed import find_payload, is_wrapper, stored_tensor, will_be_packed
from anyshard.state import whole_copy
from anyshard.tensors.dispatch import DESCRIBING
from anyshard.tensors.expressions import name_of
from anyshard.tensors.tensor import replaced, tensors_in
from anyshard.versions.storages import storage_of, watch_storage
from anyshard.versions.subclasses import write_data

_WITHOUT_VALUES = DESCRIBING | {"__set__", "__hash__", "data", "detach", "grad", "data_ptr"}
_MOVES = frozenset(("to", "cpu", "float", "half", "bfloat16", "type"))


def _is_packed(tensor: torch.Tensor) -> bool:
    return will_be_packed(tensor) and find_payload(tensor) is not None


class ReadingOnUse(TorchFunctionMode):
    """`sources` are for hollow parameters. One that is written to gets its values, and keeps them."""

    def __init__(self, sources: Mapping[nn.Parameter, StoredTensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._copies: list[tuple[torch.Tensor, Any]] = []
        # Each with an alias, which keeps the address taken.
        stored = ((stored_tensor(weight), source) for weight, source in sources.items())
        self._hollow = {each.data_ptr(): (each, each.data, source) for each, source in stored if each.numel()}

    def source_of(self, tensor: torch.Tensor) -> StoredTensor | None:
        """Of a packed weight, that of its payload."""
        if _is_packed(tensor):
            tensor = stored_tensor(tensor).data
        is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided
        found = self._hollow.get(tensor.data_ptr()) if is_dense and not tensor.is_meta else None
        return None if found is None else found[2]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, reads = name_of(function), kwargs or {}, []
        if name in _WITHOUT_VALUES:
            return function(*args, **kwargs)
        if name in _MOVES and self.source_of(args[0]) is not None and not is_wrapper(args[0]):
            blank = args[0].new_empty(0)
            if function(blank, *args[1:], **kwargs) is blank:
                return args[0]

        def read(tensor: torch.Tensor) -> torch.Tensor:
            if (source := self.source_of(tensor)) is None:
                return tensor
            if _is_packed(tensor):
                reads.append((tensor, whole_copy(tensor, read(stored_tensor(tensor).data))))
                return reads[-1][1]  # type: ignore[no-any-return]
            living = (revive() for other, revive in self._copies if other.data_ptr() == tensor.data_ptr())
            if (whole := next((each for each in living if each is not None), None)) is None:
                whole = source.whole().to(tensor.device, tensor.dtype)
            reads.append((tensor, whole))
            self._copies.append((tensor, watch_storage(whole)))
            return whole

        args, kwargs = replaced((tuple(args), dict(kwargs)), read, torch.Tensor)
        operands = [(each, each._version) for each in tensors_in(args, kwargs) if not each.is_inference()]
        result = function(*args, **kwargs)
        edited = [stored_tensor(each) for each, version in operands if each._version != version]
        self._keep_edits([storage_of(each)._cdata for each in edited])
        return next((tensor for tensor, whole in reads if result is whole), result)

    def _keep_edits(self, written: list[int]) -> None:
        """A copy counts for as long as a view of it lives."""
        copies = [(tensor, revive, whole) for tensor, revive in self._copies if (whole := revive()) is not None]
        self._copies = [copy[:2] for copy in copies]
        for tensor, _, whole in copies:
            if storage_of(whole)._cdata in written and self.source_of(tensor) is not None:
                for alias in self._hollow[tensor.data_ptr()][0], tensor:
                    write_data(alias, whole)
