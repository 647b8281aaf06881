"""One flat parameter while the model runs: whether it is unsharded, who needs it, and its gradients."""

from __future__ import annotations

import bisect
import enum
import functools
from collections.abc import Sequence
from typing import Any

import torch

from anyshard.plan.cost import reduce_dtype_of, resident_units
from anyshard.runtime.edits import Edits
from anyshard.runtime.gathered import GatheredBuffer
from anyshard.runtime.kept_views import KeptView
from anyshard.state.global_weight import weight_of
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import FlatGroup, ShardedState
from anyshard.state.unsharded import after_gather, before_free
from anyshard.versions import optim
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.subclasses import as_plain_tensors, read_grad, write_data, write_grad

EVERY = slice(None)


class Residence(enum.Enum):
    """Where a flat parameter's whole weights are."""

    #: Nowhere, or only in a buffer that is held for other code's views. A kept weight stands for the global parameter.
    SHARDED = enum.auto()
    #: In the backend's buffer.
    UNSHARDED = enum.auto()
    #: Still there, but out of use. Those who have kept a weight are treated as if it were sharded.
    IDLE = enum.auto()
    #: This rank has filled the buffer alone, and the backend takes it for free.
    FETCHED = enum.auto()


class Handle:
    def __init__(self, sharded: ShardedState, index: int, group: FlatGroup) -> None:
        self.index, self.label, self.device = index, group.label, sharded.topology.device
        self._sharded, self.unit = sharded, group.unit
        self.layout, self.holder, self.shard, self.params = group.layout, group.holder, group.shard, group.params
        self.reduce_dtype = reduce_dtype_of(group.layout, sharded.config)
        #: Whether other ranks have what this one needs to compute with it, or to read it whole.
        self.is_spread = self.layout.shard_size > 1 or bool(self.layout.slice_indices)
        #: Casting while the gradients are flattened saves the backend a copy.
        wide = torch.promote_types(self.layout.compute_dtype, self.reduce_dtype)
        self.gradient_dtype = wide if self.holder.takes_wide_gradients else self.layout.compute_dtype
        #: It stays unsharded until its weights change.
        self.is_resident = self.holder.can_keep and group.unit in resident_units(sharded.plan, sharded.config)
        self.move_to(Residence.SHARDED)
        #: The state's version at the last gather. In a later one the shard may have changed.
        self.version = 0
        #: The shard may have changed since, within that version.
        self.is_stale = False
        #: The global parameters that were written since the gather, other than through the unsharded ones.
        self.outdated: set[ShardedParam] = set()
        #: If it serves a group of units, the parameters of each.
        self.blocks: list[slice] = []
        #: The calls that need it gathered.
        self.users: set[object] = set()
        #: What to wait for while a gather is under way.
        self.ready: Any = None
        #: Whole gradients that wait for a reduction, and the weights that they came from.
        self.pending: torch.Tensor | None = None
        self.used: set[ShardedParam] = set()
        #: Those whose gradients have been reduced within the shard group, and wait for the replicas.
        self.used_within: set[ShardedParam] = set()
        self.buffer = GatheredBuffer(self.label, self.holder)
        #: A gather has begun, and nobody has waited for it yet. Whether others had views as it began.
        self.is_arriving = self._was_held = False
        self._synchronizer = None if sharded.config.exposes_shards else sharded.synchronizer
        self._kept_views: list[KeptView] = []
        self._is_keeping_edits = False
        self._edits = Edits(self.buffer, (), ())
        self._offsets = [slot.offset for slot in self.layout.slots]
        ends = [*self._offsets[1:], self.layout.length]
        self._gaps = [end - slot.offset - slot.numel for slot, end in zip(self.layout.slots, ends)]
        self._lengths, self._places = _cut_into_pieces(self.params, self.layout.range_length)

    @property
    def is_trainable(self) -> bool:
        return self.params[0].trainable or any(param.trainable for param in self.params)

    @property
    def awaits_replicas(self) -> bool:
        return self.holder.replicas is not None and self.holder.replicas.waiting is not None

    @property
    def has_aliases(self) -> bool:
        """Whether other code can write to its shard unseen. Only one that is not split hands out plain aliases."""
        return self.layout.shard_size == 1 and any(param.has_aliases for param in self.params)

    def move_to(self, residence: Residence) -> None:
        self.residence = residence
        # Each call asks for these several times.
        self.is_unsharded, self.is_fetched = residence is not Residence.SHARDED, residence is Residence.FETCHED

    @property
    def is_fresh(self) -> bool:
        return self.is_unsharded and not (self.is_stale or self.is_fetched or self.outdated)

    @property
    def keys(self) -> list[int]:
        """The ids of the storages that are freed with it."""
        return [] if self.buffer.key is None else [self.buffer.key]

    def look_up(self, param: ShardedParam) -> torch.Tensor:
        """What its module computes with."""
        shown = param.in_own_class(param.unsharded)
        if param.outer is not None:
            param.lent.append(shown)
            self._sharded.slice_uses += param.is_sliced
        return shown

    def sync_requires_grad(self, block: slice = EVERY) -> None:
        for param in self.params[block]:
            if param.local.requires_grad != param.unsharded.requires_grad:
                param.sync_requires_grad()

    def suits_forward(self, version: int) -> bool:
        """A call that is using it goes on with the values that it has."""
        return self.version == version and (not self.is_stale or bool(self.users))

    def resume(self) -> None:
        """An idle one."""
        self._stop_following()
        self.move_to(Residence.UNSHARDED)
        after_gather(self.params)
        if self.buffer.is_fixed:
            self._edits.take_snapshots()

    def prepare_refill(self) -> bool:
        """Before `unshard` or `fetch`. Returns whether others have views, and so must not run until it is full."""
        self._stop_following()
        self._was_held = self.buffer.is_held and self.buffer.other_users() > 0
        return self._was_held

    def unshard(self) -> None:
        ShardedParam.refresh_flat_shard(self.params)
        self._show(self.buffer.gather().view(self.layout.compute_dtype))
        self.move_to(Residence.UNSHARDED)

    def fetch(self) -> None:
        """Unshard it over the side channel, with no collective."""
        self.buffer.allocate()
        self.move_to(Residence.FETCHED)
        flat = self.buffer.flat
        for param in self.params:
            storage = weight_of(param).storage
            own = param.own_slice(storage.synchronizer.read_alone(storage))
            flat.narrow(0, param.slot.offset, param.slot.numel).view(own.shape).copy_(own)
        self._show(flat)

    def _show(self, flat: torch.Tensor) -> None:
        if self.buffer.adopt(flat):
            views = [flat.narrow(0, slot.offset, slot.numel).view(slot.shape) for slot in self.layout.slots]
            for param, view in zip(self.params, views):
                write_data(param.unsharded, param.shard.view(param.shape) if param.computes_on_shard else view)
            self._edits = Edits(self.buffer, self.params, views)
        ShardedParam.pass_on_versions(self.params)
        self._edits.restart()
        self.is_stale, self.is_arriving = False, True
        self.outdated.clear()

    def arrive(self) -> None:
        """The buffer is full. Until now, whoever had kept a weight got the global parameter's value."""
        self.is_arriving = False
        after_gather(self.params)
        self._edits.drop_snapshots()
        if self._was_held or self.buffer.is_fixed:
            self._edits.take_snapshots()
        if not self.is_fetched:
            self.buffer.note_gathered()

    def expect_edit_of(self, param: ShardedParam) -> None:
        if self.is_unsharded and not self._is_keeping_edits:
            self.outdated.add(param)

    def catch_up(self, params: Sequence[ShardedParam]) -> None:
        """Read those of them that are outdated. A second gather would need all ranks, and one may have edited alone."""
        if self.outdated:
            for param in [param for param in params if param in self.outdated]:
                self.outdated.remove(param)
                self._edits.overwrite(param)

    def suspend(self) -> None:
        """Takes the unsharded weights out of use. Call it before their memory is freed."""
        if self.buffer.key is not None and self.residence in (Residence.UNSHARDED, Residence.FETCHED):
            before_free(self.params)
            if self.buffer.other_users():
                self._start_following()
            else:
                self._edits.drop_snapshots()
        if self.residence is Residence.UNSHARDED:
            self.move_to(Residence.IDLE)

    def reshard(self) -> None:
        if self.is_fetched:
            self.buffer.is_held = True
            if not self.is_followed:
                self.buffer.release()
        elif self.is_unsharded:
            self.buffer.run_freeing(self.holder.free, self.is_followed)
        self.move_to(Residence.SHARDED)

    @property
    def is_followed(self) -> bool:
        """It is out of use, and other code had views of it when we last looked."""
        return bool(self._kept_views)

    def param_at(self, view: torch.Tensor) -> ShardedParam:
        """The one in whose place a view of the buffer starts."""
        offset = (view.data_ptr() - self.buffer.flat.data_ptr()) // self.buffer.flat.element_size()
        return self.params[max(bisect.bisect_right(self._offsets, offset) - 1, 0)]

    def expect_unseen_edits_of(self, view: torch.Tensor) -> None:
        if (param := self.param_at(view)).is_in_use:
            param.expect_unseen_edits()

    def _start_following(self) -> None:
        self._edits.take_snapshots()
        self._kept_views = [KeptView(self, place, self._synchronizer) for place in range(len(self.params))]

    def _stop_following(self) -> None:
        kept, self._kept_views = self._kept_views, []
        for view in kept:
            view.close()

    def forget_views(self) -> None:
        """The last of the others' views has gone."""
        self._stop_following()
        self._edits.drop_snapshots()

    def overwrite(self, param: ShardedParam) -> None:
        if not self._is_keeping_edits:
            self.outdated.discard(param)
            self._edits.overwrite(param)

    def move_views(self, place: int) -> torch.Tensor | None:
        return self._edits.former_views.move(place)

    def is_edited(self, place: int) -> bool:
        return self._edits.take(place)

    def keep_edits(self, block: slice = EVERY) -> None:
        if not (self.is_unsharded or self.buffer.is_held):
            return
        is_fixed = self.buffer.is_fixed
        if not is_fixed and self._edits.is_untouched(block):
            return
        was_keeping, self._is_keeping_edits = self._is_keeping_edits, True
        try:
            with outside_autograd():
                if is_fixed:
                    self._make_up_for_snapshots()
                self._edits.keep(block)
        finally:
            self._is_keeping_edits = was_keeping

    def _make_up_for_snapshots(self) -> None:
        """NumPy has got the memory since the gather, and its writes leave no trace. The shards tell what was there."""
        if self.is_stale or self.has_aliases or self.version != self._sharded.version:
            return
        for param in self.params:
            if param.is_in_use and param.before_edits is None and not (param in self.outdated or param.is_edited()):
                self._edits.take_snapshot_from_shards(param, can_read_alone=self._synchronizer is not None)

    def has_gradients(self) -> bool:
        with as_plain_tensors():
            return bool([param for param in self.params if read_grad(param.unsharded) is not None])

    def has_every_gradient(self) -> bool:
        with as_plain_tensors():
            return not [param for param in self.params if param.trainable and read_grad(param.unsharded) is None]

    def _flatten_gradients(self, buffer: torch.Tensor | None = None) -> torch.Tensor:
        parts = []
        zero = torch.zeros((), dtype=self.layout.compute_dtype, device=self.device)
        with as_plain_tensors():  # an embedding's is not in use
            gradients = [read_grad(param.unsharded) for param in self.params]
            for param in self.params:
                write_grad(param.unsharded, None)
        self.used.update([param for param, each in zip(self.params, gradients) if each is not None])
        for param, gap, gradient in zip(self.params, self._gaps, gradients):
            if gradient is None:
                gap += param.slot.numel
            else:
                gradient = gradient.to_dense() if gradient.is_sparse else gradient
                parts += [gradient if gradient.ndim == 1 else gradient.flatten()]
            if gap:
                parts.append(zero.expand(gap))
        if len(parts) == 1 and (buffer is None or not buffer.is_cuda):  # on a GPU it must lie in the buffer's pool
            return parts[0].detach().contiguous()  # type: ignore[no-any-return]
        return torch.cat(parts) if buffer is None else optim.concatenate(parts, buffer)

    def set_aside(self) -> None:
        """Add the new gradients to those that wait, in the reduce dtype."""
        flat = self._flatten_gradients()
        self.pending = flat.to(self.reduce_dtype) if self.pending is None else self.pending.add_(flat)

    def add_pending(self, param: ShardedParam, gradient: torch.Tensor) -> None:
        if self.pending is None:
            self.pending = torch.zeros(self.layout.length, dtype=self.reduce_dtype, device=self.device)
        self.pending.narrow(0, param.slot.offset, param.slot.numel).add_(gradient.reshape(-1).to(self.device))
        self.used.add(param)

    def take_gradients(
        self, buffer: torch.Tensor | None, is_mine: bool
    ) -> tuple[list[torch.Tensor], set[ShardedParam]]:
        """All local gradients as one flat tensor, in a list for `Holder.reduce` to pop. Zeros, for others' sake."""
        if not is_mine:
            empty = torch.empty(self.layout.length, dtype=self.gradient_dtype, device=self.device)
            return [(empty if buffer is None else buffer).zero_()], set()
        flat = self._flatten_gradients(buffer)
        if self.pending is not None:
            total, self.pending = self.pending.add_(flat), None
            flat = total.to(self.gradient_dtype) if buffer is None or not buffer.is_cuda else buffer.copy_(total)
        used, self.used = self.used, set()
        return [flat], used

    def reduce(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        if self.is_resident:
            return self.holder.reduce_and_keep(gradients)
        return self.buffer.run_freeing(functools.partial(self.holder.reduce, gradients), self.is_followed)

    def deliver(self, reduced: torch.Tensor, receivers: Sequence[ShardedParam]) -> None:
        pieces = reduced.unsafe_split_with_sizes(self._lengths)  # they are no views, so each counts its own edits
        for param in receivers:
            gradient, earlier = pieces[self._places[param]], read_grad(param.local)
            if param.gradient_scale != 1:
                gradient.mul_(param.gradient_scale)
            if param.local.ndim != 1:
                gradient = param.shaped(gradient).data
            if earlier is None:
                write_grad(param.local, gradient)
            else:
                earlier.add_(gradient)


def _cut_into_pieces(params: Sequence[ShardedParam], length: int) -> tuple[list[int], dict[ShardedParam, int]]:
    """The lengths of a flat shard's parameters and padding, and each parameter's place among them."""
    lengths, places, end = [], {}, 0
    for param in params:
        if param.stop > param.start and param.start_in_flat_shard > end:
            lengths.append(param.start_in_flat_shard - end)
            end = param.start_in_flat_shard
        places[param] = len(lengths)
        lengths.append(param.stop - param.start)
        end += lengths[-1]
    return [*lengths, length - end], places
