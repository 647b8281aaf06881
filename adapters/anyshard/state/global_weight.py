"""What stands behind a global parameter: its shard and its gradient, as global storages."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable

import torch

from anyshard.state import slices
from anyshard.state.gradient_hooks import GradientHooks, as_own_gradient, for_leaf
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.tensors import protocols, whole
from anyshard.tensors.expressions import ABSENT, Step, filled
from anyshard.tensors.shared_memory import Mirror, mirror_in, watch_memory
from anyshard.tensors.storage import GlobalStorage, Split
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tensor import Cell, GlobalTensor, GlobalView, make, show_device
from anyshard.versions.autograd import count_edits, is_backward_running
from anyshard.versions.subclasses import (
    is_dtensor,
    read_grad,
    write_grad,
)


class _WaitingGradient:
    """What `no_sync` has set aside, as `SharedMemory` of the gradient. No meeting knows of it."""

    def __init__(self, sharded: ShardedState, storage: GlobalStorage) -> None:
        self._sharded, self._storage = sharded, storage

    def memory(self) -> None:
        return None

    def take_in(self) -> None:
        self._sharded.scheduler.finish_gradients()
        if self._storage.part is None:
            self._storage.synchronizer.refuse_while_reducing(self._storage, "read")

    def follow(self) -> None:
        pass

    def part_ways(self) -> None:
        pass


class GlobalWeight:
    """Joins a global parameter to its shard, its gradient and its hooks."""

    def __init__(self, sharded: ShardedState, param: ShardedParam, split: Split) -> None:
        self._sharded, self._param, self._synchronizer = (
            sharded,
            param,
            sharded.synchronizer if param.is_split else None,
        )
        self.compute_dtype = param.layout.compute_dtype
        self._gradient: Any = None
        self._detached: list[weakref.ref[torch.Tensor]] = []
        #: The gradient is this rank's own, for the next backward to average. Whether it was None before that.
        self.has_own_gradient = self._had_no_gradient = False
        if self._synchronizer is None:
            self.storage = self._gradient_storage = GlobalStorage(None, split, param.shard, ABSENT)
            self.storage.whole = torch.detach(param.local).view(-1)
        else:
            self.storage = self._synchronizer.create_agreed(split, param.shard)
            self._gradient_storage = self._synchronizer.create_agreed(split, param.shard, is_gradient=True)
            self._gradient_storage.label = f"the gradient of {param.name!r}"
            self.take_in_gradient()
        self.hooks = GradientHooks(sharded, param, self._gradient_storage, self.take_in_gradient)
        self._waiting = _WaitingGradient(sharded, self._gradient_storage)
        self.storage.label = repr(param.name)
        self.storage.is_exposed = sharded.config.exposes_shards
        self.storage.model = self._gradient_storage.model = sharded.number
        self.storage.before_write, self.storage.after_write = self.before_write, self.after_write
        param.on_move = self._follow_shard

    @property
    def is_copied_for_running_call(self) -> bool:
        shard = self._param.shard
        is_copied = shard.dtype != self.compute_dtype or shard.device != self._sharded.topology.device
        return is_copied and self._sharded.scheduler.is_busy

    def before_write(self) -> None:
        self._sharded.scheduler.before_edit(self._param)

    def after_write(self) -> None:
        self._sharded.scheduler.after_edit(self._param)

    def _follow_shard(self) -> None:
        if self._synchronizer is None:
            self.storage.whole = torch.detach(self._param.local).view(-1)
        else:
            self.storage.part = self._param.shard
            self._synchronizer.commit(self.storage)

    def note_detached(self, alias: torch.Tensor) -> None:
        self._detached = [*(each for each in self._detached if each() is not None), weakref.ref(alias)]

    def before_move(self) -> None:
        """A move ends all sharing of memory, so a state dict from before it keeps its values."""
        if self._synchronizer is not None:
            protocols.leave_aliases(self._param.parameter._anyshard_view)  # type: ignore[attr-defined]
            return
        for alias in (alias for each in self._detached if (alias := each()) is not None):
            self._param.track_alias(alias)
        self._detached = []
        self._param.leave_memory()

    def follow_move(self) -> None:
        """The shard and its gradient are on another device now."""
        param, device = self._param, self._param.shard.device
        if self._synchronizer is None:
            self.storage.part, self.storage.device = param.shard, device
            self._follow_shard()
        else:
            self._synchronizer.relocate(self.storage, param.shard, device)
            self._synchronizer.relocate(self._gradient_storage, param.gradient_part(), device)
        for tensor in param.parameter, self._gradient:
            if tensor is not None:
                show_device(tensor)

    @property
    def has_hooks(self) -> bool:
        return bool(self.hooks.early or self.hooks.late)

    def leaf(self) -> torch.Tensor:
        self._param.sync_requires_grad()
        if self._sharded.synchronizer is not None:
            self._sharded.synchronizer.is_irregular = True
        return self._param.unsharded

    def whole_leaf(self) -> torch.Tensor:
        leaf = self.leaf()
        return slices.whole_leaf(self._param) if self._param.is_sliced else leaf

    def as_own_gradient(self, gradient: Any) -> Any:
        return as_own_gradient(self._param, gradient)

    def start_backward(self) -> None:
        self._sharded.scheduler.start_gradients()

    def add_averaged(self, part: torch.Tensor) -> None:
        self._sharded.scheduler.finish_gradients()
        self._sharded.scheduler.note_used(self._param)
        earlier = self._param.gradient_part()
        self._param.set_gradient_part(part.contiguous() if earlier is None else earlier.add_(part))

    def count_write(self) -> None:
        count_edits([self._param.local])

    def version(self) -> int:
        return self._param.local._version  # type: ignore[no-any-return]

    def take_in_gradient(self) -> None:
        """The reductions have written the gradient's shard, on all ranks."""
        if self._synchronizer is not None:
            self._gradient_storage.part = self._param.gradient_part()
            self._synchronizer.commit(self._gradient_storage)

    @staticmethod
    def take_in_gradients(weights: Iterable[GlobalWeight], synchronizer: Synchronizer) -> None:
        """The same for all of a model's."""
        split = [weight for weight in weights if weight._synchronizer is not None]
        for weight in split:
            part = read_grad(weight._param.local)
            weight._gradient_storage.part = part if part is None or part.ndim == 1 else part.view(-1)
        synchronizer.commit(*[weight._gradient_storage for weight in split])

    @staticmethod
    def drop_gradients(weights: Sequence[GlobalWeight]) -> None:
        """`.grad = None` for some of one model's. Those that no other code has looked at take a short way."""
        sharded, unseen = weights[0]._sharded, []
        if not is_backward_running():
            sharded.scheduler.finish_gradients()
        is_usual = (
            sharded.synchronizer is not None and not sharded.synchronizer.is_reducing and not is_backward_running()
        )
        for weight in weights:
            storage = weight._gradient_storage
            is_seen = weight._gradient is not None or weight.has_own_gradient or storage.mirrors
            if is_seen or storage.whole is not None or weight._synchronizer is None or not is_usual:
                weight.set_gradient(None)
            elif storage.part is not None:
                unseen += [storage]
                write_grad(weight._param.local, None)
        if sharded.synchronizer is not None:
            sharded.synchronizer.note_dropped(unseen)

    def write_gradient(self, gradient: torch.Tensor | None) -> None:
        """Replace that of `local`, unseen by the other ranks."""
        write_grad(self._param.local, gradient)
        self._gradient = None
        self.take_in_gradient()

    def gradient(self) -> torch.Tensor | None:
        param, storage = self._param, self._gradient_storage
        if self.hooks.is_showing or (is_backward_running() and read_grad(param.unsharded) is not None):
            self.hooks.was_read = True
            return self.as_own_gradient(read_grad(param.unsharded))  # type: ignore[no-any-return]
        self._sharded.scheduler.finish_gradients()
        if self._synchronizer is None:
            return read_grad(param.local)  # type: ignore[no-any-return]
        if self._synchronizer.is_reducing:
            self.take_in_gradient()
        if self._gradient is None and storage.part is not None:
            self._gradient = make(GlobalView(Cell(storage), param.shape, is_fixed=True))
        return self._gradient  # type: ignore[no-any-return]

    def set_gradient(self, value: torch.Tensor | None) -> None:
        param = self._param
        if self.hooks.is_showing:
            write_grad(
                param.unsharded,
                value if value is None else for_leaf(param, value, ".grad").detach().to(param.unsharded),
            )
            return
        self._sharded.scheduler.finish_gradients()
        self._replace_gradient(value)
        self.has_own_gradient &= value is not None

    def _replace_gradient(self, value: torch.Tensor | None) -> None:
        param, storage, synchronizer = self._param, self._gradient_storage, self._synchronizer
        if synchronizer is None:
            write_grad(param.local, whole.value_of(value, ".grad") if isinstance(value, GlobalTensor) else value)
            return
        if (value is None and storage.part is None) or (value is not None and value is self._gradient):
            return
        synchronizer.refuse_while_reducing(storage, "replaced")
        if value is not None and (value.shape, value.dtype, value.device) != (
            param.shape,
            storage.dtype,
            storage.device,
        ):
            raise whole.refuse_reshaping(str(storage.label), "Assigning to .grad")
        if self._gradient is not None:
            self._gradient._anyshard_view.is_fixed = False
            cell, self._gradient = weakref.ref(self._gradient._anyshard_view.cell), None
            protocols.detach_aliases(cell())
        is_plain = (
            value is not None
            and not is_dtensor(value)
            and not isinstance(value, GlobalTensor)
            and value.layout == torch.strided
        )
        self._reset_gradient(None if value is None else torch.zeros_like(param.shard))
        storage.part_with_mirrors()
        if value is not None and is_plain:  # it may differ between the ranks, and be averaged under either name
            synchronizer.note_write(storage, synchronizer.own_expression, replaces_part=True)
            storage.whole = (value.detach() if value.requires_grad else value).reshape(-1)
            if not value.is_contiguous():
                mirror_in(storage, value)
        elif value is not None:
            self.gradient().data.copy_(value.detach().to_dense() if value.is_sparse else value.detach())  # type: ignore[union-attr]
            protocols.adopt_aliases(self._gradient._anyshard_view, value)  # type: ignore[union-attr]

    def start_with_gradient(self, gradient: torch.Tensor) -> None:
        """One from before the wrap."""
        self.has_own_gradient = self._had_no_gradient = True
        self._replace_gradient(gradient)

    @property
    def has_plain_gradient(self) -> bool:
        """Whether other code may have the gradient as plain memory, and so read or write it unseen."""
        if self._synchronizer is None:
            return read_grad(self._param.local) is not None
        return (
            self._gradient_storage.whole is not None
            or id(self._gradient_storage) in self._synchronizer.mirrors.storages
        )

    def expect_own_gradient(self) -> None:
        """Some is waiting in the runtime. Whoever has kept `.grad` gets it when they use that."""
        mirrors = self._gradient_storage.mirrors
        if self._gradient is not None and not self.has_plain_gradient and self._waiting not in mirrors:
            mirrors.append(self._waiting)

    def stop_expecting_own_gradient(self) -> None:
        if self._synchronizer is not None:
            self._synchronizer.mirrors.remove(self._gradient_storage, self._waiting)

    @staticmethod
    def read_gradients(weights: Iterable[GlobalWeight]) -> dict[GlobalStorage, torch.Tensor]:
        """The flat values of those that are split, with one meeting for all."""
        storages = [each._gradient_storage for each in weights if each._synchronizer is not None]
        for storage in storages:
            storage.take_in_mirrors()
        return whole.read((storage for storage in storages if storage.part is not None), "no_sync()")

    def add_own_gradient(self, own: torch.Tensor, values: Mapping[GlobalStorage, torch.Tensor]) -> None:
        """In place, as autograd does. It may keep `own`. `values` are from `read_gradients`."""
        param, storage, synchronizer = self._param, self._gradient_storage, self._synchronizer
        earlier = read_grad(param.local)
        if not self.has_own_gradient:
            self.has_own_gradient, self._had_no_gradient = True, earlier is None
        if synchronizer is None:
            write_grad(param.local, own if earlier is None else earlier.add_(own))
            return
        if earlier is None:
            self._reset_gradient(torch.zeros_like(param.shard))
            storage.whole = own.view(-1)
        else:
            storage.whole = values[storage].add_(own.view(-1))
        synchronizer.note_write(storage, synchronizer.own_expression, replaces_part=True)
        storage.writes += 1
        for mirror in list(storage.mirrors):
            mirror.follow()

    def take_own_gradient(self, receive: Callable[[torch.Tensor], None]) -> None:
        """What aliases the gradient stays with it, and shows the average once there is one."""
        param, storage, synchronizer = self._param, self._gradient_storage, self._synchronizer
        self.has_own_gradient, gradient = False, read_grad(param.local)
        if gradient is None:
            return
        if synchronizer is None:
            receive(gradient)
            gradient.zero_()
            return
        synchronizer.refuse_while_reducing(storage, "replaced")
        storage.take_in_mirrors()
        receive(synchronizer.read_alone(storage))
        synchronizer.is_irregular = True  # other ranks may have none
        memory = None if storage.whole is None else watch_memory(storage.whole)
        # Ranks that have not looked at theirs still have what was there before.
        self._reset_gradient(None if self._had_no_gradient else torch.zeros_like(param.shard))
        if memory is not None and (flat := memory()) is not None:
            Mirror(storage, flat, is_behind=True)

    def _reset_gradient(self, zeros: torch.Tensor | None) -> None:
        storage = self._gradient_storage
        expression = ABSENT if zeros is None else Step.of(filled, [0, storage.dtype, storage.device], {})
        storage.synchronizer.note_write(storage, expression, replaces_part=True)
        storage.part, storage.whole = zeros, None
        storage.writes += 1
        self._param.set_gradient_part(zeros)


def weight_of(param: ShardedParam) -> GlobalWeight:
    return param.parameter._anyshard_view.weight  # type: ignore[attr-defined, no-any-return]
