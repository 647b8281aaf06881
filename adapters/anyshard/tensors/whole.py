"""The general rule: gather, run torch's own function, and write back what it has changed."""

from __future__ import annotations

import collections
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.tensors.expressions import ABSENT
from anyshard.tensors.shared_memory import Mirror
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import GlobalTensor, GlobalView, make, replaced, requires_grad, tensors_in
from anyshard.versions.autograd import outside_autograd, storage_of
from anyshard.versions.subclasses import as_plain_tensors

#: With whether they write. To wait for one at once could block a ring of ranks.
_POINT_TO_POINT = {"isend": False, "send": False, "irecv": True, "recv": True}


class _Transfer:
    def __init__(self, work: Any, finish: Callable[[], object], tensors: Sequence[torch.Tensor] = ()) -> None:
        self._work, self._finish, self._tensors = work, [finish], tensors

    def result(self) -> list[torch.Tensor]:
        """Torch's would be the gathered copies."""
        self.wait()
        return list(self._tensors)

    def get_future(self) -> Any:
        future: Any = torch.futures.Future()
        future.set_result(self.result())
        return future

    def wait(self, *args: Any, **kwargs: Any) -> Any:
        result = self._work.wait(*args, **kwargs)
        while self._finish:
            self._finish.pop()()
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._work, name)


class _Gather(torch.autograd.Function):
    """The gradient is this rank's own, and whole. The runtime averages it with those of the units."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, wholes: list[torch.Tensor]) -> torch.Tensor:
        with as_plain_tensors():
            ctx.device = source.device
        return wholes.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(ctx.device), None


def read(storages: Iterable[GlobalStorage], call: str) -> dict[GlobalStorage, torch.Tensor]:
    wholes, by_synchronizer = {}, collections.defaultdict(list)
    for storage in dict.fromkeys(storages):
        if storage.whole is None:
            by_synchronizer[storage.synchronizer].append(storage)
        else:
            wholes[storage] = storage.whole
    for synchronizer, shared in by_synchronizer.items():
        wholes.update(zip(shared, synchronizer.read(shared, call)))
    return wholes


def value_of(tensor: torch.Tensor, call: str) -> torch.Tensor:
    """As a plain tensor outside any graph. Do not write to it."""
    if not isinstance(tensor, GlobalTensor):
        return tensor.detach()
    view = tensor._anyshard_view
    view.cell.storage.take_in_mirrors()
    return view.of(read([view.cell.storage], call)[view.cell.storage]) if view.plain is None else view.plain.detach()


def in_graph(tensor: GlobalTensor, whole: torch.Tensor) -> torch.Tensor:
    """`whole`, which is its value, joined to its place in the graph."""
    view = tensor._anyshard_view
    if view.weight is None and tensor.is_leaf:  # a leaf of the user's own, such as a copy of a parameter
        return stand_for_plain(tensor, whole)
    return _Gather.apply(tensor if view.weight is None else view.weight.leaf(), [whole])  # type: ignore[no-untyped-call, no-any-return]


def stand_for_plain(tensor: GlobalTensor, whole: torch.Tensor) -> torch.Tensor:
    """From now on it is whole on this rank, like any tensor whose gradient is this rank's own."""
    view = tensor._anyshard_view
    if not tensor.is_leaf:
        view.plain, view.derivation = in_graph(tensor, whole).clone(), None
        return view.plain
    old = view.cell.storage
    if old.label is None and old.whole is None and view.window is None:  # so that its aliases follow
        view.cell.storage = private(whole.view(-1), old)
    view.plain = whole.detach().requires_grad_(requires_grad(tensor))
    view.plain.grad = None if view.gradient is None else value_of(view.gradient, ".grad").clone()
    return view.plain


def private(flat: torch.Tensor, like: GlobalStorage) -> GlobalStorage:
    storage = GlobalStorage(like.synchronizer, like.split, flat, ABSENT)
    storage.part, storage.whole = None, flat
    return storage


def run(
    function: Any,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    written: Collection[torch.Tensor] = (),
    overwritten: torch.Tensor | None = None,
) -> Any:
    """`written` may change with no sign on its version counter. `overwritten` is not read first."""
    tensors = tensors_in(args, kwargs)
    ours = {id(tensor): tensor for tensor in tensors if isinstance(tensor, GlobalTensor)}
    views = {key: tensor._anyshard_view for key, tensor in ours.items()}
    unread = views[id(overwritten)].cell.storage if overwritten is not None else None
    needed = [view.cell.storage for view in views.values() if view.plain is None]
    wholes = read((each for each in needed if each is not unread), f"{name}()")
    if unread is not None:
        with outside_autograd():
            wholes[unread] = torch.empty(unread.split.numel, dtype=unread.dtype, device=unread.device)
    versions = {storage: whole._version for storage, whole in wholes.items()}
    opened = {key: _open(tensor, wholes) for key, tensor in ours.items()}
    histories = {key: plain.grad_fn for key, plain in opened.items()}
    given = _as_in_forward(opened, views, [tensor for tensor in tensors if id(tensor) not in ours], written)
    result = function(*replaced(tuple(args), lambda t: given[id(t)]), **replaced(dict(kwargs), lambda t: given[id(t)]))

    def finish() -> None:
        changed = {storage for storage, whole in wholes.items() if whole._version != versions[storage]}
        changed.update(view.cell.storage for view in map(views.get, map(id, written)) if view and view.plain is None)
        for key, view in views.items():
            if view.plain is None:
                _check_edit(ours[key], opened[key], histories[key], name)
                if view.cell.storage in changed and view.base is not None:
                    view.base.count_write()
        for storage in (storage for storage in wholes if storage in changed):
            if storage.synchronizer is None:
                storage.announce_write()
            else:
                storage.synchronizer.overwrite(storage, wholes[storage], f"{name}()")

    if hasattr(result, "is_completed") and name in _POINT_TO_POINT:
        return _Transfer(result, finish if _POINT_TO_POINT[name] else lambda: opened.clear())
    if hasattr(result, "is_completed"):  # a collective, which all ranks have started
        result.wait()
        finish()
        return _Transfer(result, tuple, tensors_in(args[:1], {}) or list(ours.values()))
    finish()
    return replaced(result, lambda plain: _as_result(plain, ours, opened, wholes), torch.Tensor)


def _open(tensor: GlobalTensor, wholes: Mapping[GlobalStorage, torch.Tensor]) -> torch.Tensor:
    view = tensor._anyshard_view
    if view.plain is not None:
        return view.plain
    whole = view.of(wholes[view.cell.storage])
    return in_graph(tensor, whole) if torch.is_grad_enabled() and requires_grad(tensor) else whole


def _as_in_forward(
    opened: dict[int, torch.Tensor],
    views: Mapping[int, GlobalView],
    others: list[torch.Tensor],
    written: Collection[Any],
) -> dict[int, torch.Tensor]:
    """Beside activations, a weight has the dtype and the device that it would have in its unit's forward."""
    given = dict(opened)
    for key, view in () if written else views.items():
        if view.base is not None:
            if any(other.dtype == view.base.compute_dtype and other.dim() for other in others):
                given[key] = given[key].to(view.base.compute_dtype)
            given[key] = given[key].to(next((other.device for other in others if other.is_cuda), given[key].device))
    return given


def _check_edit(tensor: GlobalTensor, plain: torch.Tensor, history: Any, name: str) -> None:
    view = tensor._anyshard_view
    if plain.shape != view.shape or plain.dtype != view.cell.storage.dtype:
        if view.cell.storage.label is not None and view.weight is not None:
            raise refuse_reshaping(view.cell.storage.label, f"{name}()")
        raise ShardingError(
            f"{name}() would change a sharded tensor's shape in place. Use a form that returns a new one."
        )
    if plain.grad_fn is not history and torch.is_grad_enabled() and history is None and plain.requires_grad:
        view.plain = plain  # autograd has recorded the edit


def refuse_reshaping(parameter: str, action: str) -> ShardingError:
    return ShardingError(
        f"{action} would change the shape, dtype or device of {parameter}, which is sharded. Do that before "
        "anyshard.shard(), or use the param_dtype and device options."
    )


def _as_result(
    plain: torch.Tensor,
    ours: Mapping[int, GlobalTensor],
    opened: Mapping[int, torch.Tensor],
    wholes: Mapping[GlobalStorage, torch.Tensor],
) -> torch.Tensor:
    """What points into a gathered copy must point into the tensor, or writes to it would be lost."""
    for key, each in opened.items():
        if plain is each:
            return ours[key]
    if type(plain) is not torch.Tensor or plain.requires_grad or plain.layout != torch.strided or not plain.numel():
        return plain
    for view in (tensor._anyshard_view for tensor in ours.values()):
        whole = wholes.get(view.cell.storage)
        if whole is not None and view.cell.storage.synchronizer is not None and _is_within(plain, whole):
            if plain.dtype != whole.dtype or plain.is_conj():
                if view.cell.storage.whole is None:
                    Mirror(view.cell.storage, whole)
                return plain
            window = (plain.shape, plain.stride(), int(plain.storage_offset() - whole.storage_offset()))
            return make(GlobalView(view.cell, plain.shape, window, view.base))  # type: ignore[no-any-return]
    return plain


def _is_within(plain: torch.Tensor, whole: torch.Tensor) -> bool:
    return bool(storage_of(plain)._cdata == storage_of(whole)._cdata)


def shared_copy(tensor: GlobalTensor, on_device: bool) -> torch.Tensor:
    """A plain tensor that shares its value from now on."""
    view, storage = tensor._anyshard_view, tensor._anyshard_view.cell.storage
    if view.plain is not None or storage.whole is not None:
        return value_of(tensor, "Reading a tensor's memory")
    device = storage.device if on_device else torch.device("cpu")
    found = (mirror.memory and mirror.memory() for mirror in storage.mirrors)
    flat = next((each for each in found if each is not None and each.device == device), None)
    if flat is None:
        flat = read([storage], "Reading a tensor's memory")[storage].to(device)
        if storage.whole is None:
            Mirror(storage, flat)
    return view.of(flat)
