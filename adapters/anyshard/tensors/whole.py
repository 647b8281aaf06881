"""The general rule: gather, run torch's own function, and write back what it has changed."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Collection, Iterable
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.patching import Function
from anyshard.tensors.expressions import ABSENT
from anyshard.tensors.shared_memory import Mirror
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import (
    Args,
    GlobalTensor,
    GlobalView,
    Kwargs,
    Window,
    make,
    replaced,
    requires_grad,
    tensors_in,
)
from anyshard.tensors.transfers import Transfer
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.one_thread import AwaitedBackward
from anyshard.versions.storages import storage_of
from anyshard.versions.subclasses import as_plain_tensors

# To wait for one of these at once could block a ring of ranks.
_SENDING = ("isend", "send")
_RECEIVING = ("irecv", "recv")


class _Gather(torch.autograd.Function):
    """The gradient is this rank's own, and whole. The runtime averages it with those of the units."""

    @staticmethod
    def forward(ctx: Any, source: torch.Tensor, wholes: list[torch.Tensor]) -> torch.Tensor:
        with as_plain_tensors():
            ctx.device = source.device
        ctx.awaited = AwaitedBackward()
        return wholes.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.awaited.arrive()
        return gradient.to(ctx.device), None


def read(storages: Iterable[GlobalStorage], call: str) -> dict[GlobalStorage, torch.Tensor]:
    """The flat, whole value of each."""
    wholes = {}
    by_synchronizer = collections.defaultdict(list)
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
    if view.plain is not None:
        return view.plain.detach()
    synchronizer = view.cell.storage.synchronizer
    with contextlib.nullcontext() if synchronizer is None else synchronizer.undisturbed([view.cell.storage]):
        storage = view.cell.storage
        return view.of(read([storage], call)[storage])


def in_graph(tensor: GlobalTensor, whole: torch.Tensor) -> torch.Tensor:
    """`whole`, which is its value, joined to its place in the graph."""
    view = tensor._anyshard_view
    if view.weight is None and tensor.is_leaf:  # a leaf of the user's own, such as a copy of a parameter
        return stand_for_plain(tensor, whole)
    return _Gather.apply(tensor if view.weight is None else view.weight.whole_leaf(), [whole])  # type: ignore[no-untyped-call, no-any-return]


def stand_for_plain(tensor: GlobalTensor, whole: torch.Tensor) -> torch.Tensor:
    """From now on it is whole on this rank, like any tensor whose gradient is this rank's own."""
    view = tensor._anyshard_view
    if not tensor.is_leaf:
        view.plain, view.derivation = in_graph(tensor, whole).clone(), None
        return view.plain
    old = view.cell.storage
    if old.label is None and old.whole is None and view.window is None:  # so that its aliases follow
        view.cell.storage = unshared_storage(whole.view(-1), old)
    view.plain = whole.detach().requires_grad_(requires_grad(tensor))
    view.plain.grad = None if view.gradient is None else value_of(view.gradient, ".grad").clone()
    return view.plain


def unshared_storage(flat: torch.Tensor, like: GlobalStorage) -> GlobalStorage:
    """One that is whole on this rank, and unknown to the others."""
    storage = GlobalStorage(like.synchronizer, like.split, flat, ABSENT)
    storage.part, storage.whole = None, flat
    return storage


def run(
    function: Function,
    name: str,
    args: Args,
    kwargs: Kwargs,
    written: Collection[torch.Tensor] = (),
    overwritten: GlobalTensor | None = None,
) -> Any:
    """`written` may change with no sign on its version counter. `overwritten` is not read first."""
    tensors = tensors_in(args, kwargs)
    gathered = _GatheredArguments(name, tensors, written, overwritten)
    given = gathered.plain if written else gathered.as_in_forward(tensors)
    plain_args, plain_kwargs = replaced((tuple(args), dict(kwargs)), lambda tensor: given[id(tensor)])
    result = function(*plain_args, **plain_kwargs)
    if not hasattr(result, "is_completed"):
        gathered.write_back()
        return replaced(result, gathered.as_result, torch.Tensor)
    if name in _SENDING:
        return Transfer(result, after_wait=gathered.plain.clear)  # the copies must live until they are sent
    if name in _RECEIVING:
        return Transfer(result, after_wait=gathered.write_back)
    result.wait()  # a collective, which all ranks have started
    gathered.write_back()
    return Transfer(result, tensors_in(args[:1], {}) or list(gathered.ours.values()))


class _GatheredArguments:
    """The global tensors of one call. Each has a `plain` tensor, which is a view of its storage's whole value."""

    def __init__(
        self,
        name: str,
        tensors: list[torch.Tensor],
        written: Collection[torch.Tensor],
        overwritten: GlobalTensor | None,
    ) -> None:
        self._call = f"{name}()"
        self._written = written
        #: By `id`, as `plain` is.
        self.ours = {id(tensor): tensor for tensor in tensors if isinstance(tensor, GlobalTensor)}
        unread = None if overwritten is None else overwritten._anyshard_view.cell.storage
        views = [tensor._anyshard_view for tensor in self.ours.values()]
        needed = [view.cell.storage for view in views if view.plain is None and view.cell.storage is not unread]
        self._wholes = read(needed, self._call)
        if unread is not None:
            with outside_autograd():
                self._wholes[unread] = torch.empty(unread.split.numel, dtype=unread.dtype, device=unread.device)
        self._versions = {storage: whole._version for storage, whole in self._wholes.items()}
        self.plain = {key: self._plain_for(tensor) for key, tensor in self.ours.items()}
        self._were_in_graph = {key for key, plain in self.plain.items() if plain.grad_fn is not None}

    def _plain_for(self, tensor: GlobalTensor) -> torch.Tensor:
        view = tensor._anyshard_view
        if view.plain is not None:
            return view.plain
        whole = view.of(self._wholes[view.cell.storage])
        return in_graph(tensor, whole) if torch.is_grad_enabled() and requires_grad(tensor) else whole

    def as_in_forward(self, tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
        """Beside activations, a weight has the dtype and the device that it would have in its unit's forward."""
        others = [tensor for tensor in tensors if id(tensor) not in self.ours]
        gpu = next((other.device for other in others if other.is_cuda), None)
        given = dict(self.plain)
        for key, tensor in self.ours.items():
            weight = tensor._anyshard_view.base
            if weight is None:
                continue
            if any(other.dtype == weight.compute_dtype and other.dim() for other in others):
                given[key] = given[key].to(weight.compute_dtype)
            if gpu is not None:
                given[key] = given[key].to(gpu)
        return given

    def write_back(self) -> None:
        changed = {storage for storage, whole in self._wholes.items() if whole._version != self._versions[storage]}
        for tensor in self._written:
            if isinstance(tensor, GlobalTensor) and tensor._anyshard_view.plain is None:
                changed.add(tensor._anyshard_view.cell.storage)
        for key, tensor in self.ours.items():
            view, plain = tensor._anyshard_view, self.plain[key]
            if view.plain is not None:
                continue
            self._refuse_other_shape(view, plain)
            if torch.is_grad_enabled() and plain.grad_fn is not None and key not in self._were_in_graph:
                view.plain = plain  # autograd has recorded the edit
            if view.cell.storage in changed:
                view.count_write()
        for storage, whole in self._wholes.items():  # in an order that is the same on all ranks
            if storage not in changed:
                continue
            if storage.synchronizer is None:
                storage.announce_write()
            else:
                storage.synchronizer.overwrite(storage, whole, self._call)

    def _refuse_other_shape(self, view: GlobalView, plain: torch.Tensor) -> None:
        storage = view.cell.storage
        if plain.shape == view.shape and plain.dtype == storage.dtype:
            return
        if storage.label is not None and view.weight is not None:
            raise refuse_reshaping(storage.label, self._call)
        raise ShardingError(
            f"{self._call} would change a sharded tensor's shape in place. Use a form that returns a new one."
        )

    def as_result(self, result: torch.Tensor) -> torch.Tensor:
        """What points into a gathered copy must point into the tensor, or writes to it would be lost."""
        for key, plain in self.plain.items():
            if result is plain:
                return self.ours[key]
        if type(result) is not torch.Tensor or result.requires_grad:
            return result
        if result.layout != torch.strided or not result.numel():
            return result
        for tensor in self.ours.values():
            view = tensor._anyshard_view
            whole = self._wholes.get(view.cell.storage)
            if whole is not None and view.cell.storage.synchronizer is not None and _is_within(result, whole):
                return _pointing_into(view, whole, result)
        return result


def _pointing_into(view: GlobalView, whole: torch.Tensor, result: torch.Tensor) -> torch.Tensor:
    if result.dtype == whole.dtype and not result.is_conj():
        window = Window(result.shape, result.stride(), int(result.storage_offset() - whole.storage_offset()))
        return make(GlobalView(view.cell, result.shape, window, view.base))
    if view.cell.storage.whole is None:  # no window can describe it, so the gathered copy stays
        Mirror(view.cell.storage, whole)
    return result


def refuse_reshaping(parameter: str, action: str) -> ShardingError:
    return ShardingError(
        f"{action} would change the shape, dtype or device of {parameter}, which is sharded. Do that before "
        "sharding, or use the param_dtype and device options."
    )


def _is_within(plain: torch.Tensor, whole: torch.Tensor) -> bool:
    return bool(storage_of(plain)._cdata == storage_of(whole)._cdata)


def shared_copy(tensor: GlobalTensor, on_device: bool) -> torch.Tensor:
    """A plain tensor that shares its value from now on."""
    view, storage = tensor._anyshard_view, tensor._anyshard_view.cell.storage
    if view.plain is not None or storage.synchronizer is None:
        return value_of(tensor, "Reading a tensor's memory")
    device = storage.device if on_device else torch.device("cpu")
    for mirror in storage.mirrors:  # also while it is whole, since two copies learn of each other's edits late
        flat = mirror.memory()
        if flat is not None and flat.device == device and flat.dim() == 1:
            return view.of(flat)
    with storage.synchronizer.undisturbed([storage]):
        storage = view.cell.storage  # it may have been replaced meanwhile
        flat = read([storage], "Reading a tensor's memory")[storage]
        if storage.whole is None:
            Mirror(storage, flat := flat.to(device))
        elif storage.mirrors:  # they must hear of edits
            Mirror(storage, flat)
    return view.of(flat)
