"""Follows a backward pass: gathers each call's weights when the pass reaches it, and reduces when it has left.

Autograd, kept on one thread, runs later operations first. So when it reaches a call, it is done with every call that
started later.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.runtime import participants
from anyshard.runtime.accumulation import Accumulation
from anyshard.runtime.calls import Call
from anyshard.runtime.collectives import Collectives
from anyshard.runtime.handle import Handle
from anyshard.runtime.participants import Participants
from anyshard.runtime.unused import Usage
from anyshard.state import slices
from anyshard.state.global_weight import weight_of
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.tensors.whole import value_of
from anyshard.versions.autograd import (
    after_backward,
    backward_fills_every_leaf,
    before_node,
    can_have_gradient,
    is_backward_running,
    may_be_in_custom_function,
    outside_autograd,
)
from anyshard.versions.one_thread import RUNNING_PASS, AwaitedBackward, is_accumulating
from anyshard.versions.streams import refuse_capture
from anyshard.versions.subclasses import as_plain_tensors, hook_leaf, outside_modes, write_grad

_NO_GRAPH = (
    "A sharded .grad has no graph, so backward(create_graph=True) would lose it. Use "
    "torch.autograd.grad(loss, parameters, create_graph=True), and assign the results to .grad."
)

_EVERY_MODELS: weakref.WeakSet[Backward] = weakref.WeakSet()


class Backward:
    def __init__(self, sharded: ShardedState, collectives: Collectives, on_start: Callable[[], None]) -> None:
        self._collectives, self._handles, self._prefetch = collectives, collectives.handles, sharded.config.prefetch
        self._sharded = sharded
        self._on_start = on_start
        self.syncs = True
        #: Those that have written `.grad`.
        self.passes = 0
        #: The first call since the last pass whose graph has each handle.
        self.awaited: dict[Handle, int] = {}
        self._unseen_backward: AwaitedBackward | None = None
        self._active: list[Call] = []
        self._finisher: weakref.ref[Any] | None = None
        self._is_full, self._owes_gradients = True, False
        #: Since the last pass, all ranks have run a training forward of the wrapper together.
        self.follows_joint_forward = False
        self._reached: set[Participants] = set()
        self._accumulation = Accumulation(sharded, collectives)
        #: Whether the running pass writes `.grad`, and whether it has begun under `no_sync` with no other rank.
        self._accumulates, self._is_apart = True, False
        self._weights = {param: weight_of(param) for param in sharded.params}
        #: Whether the pass has collectives of the model's own, which no reduction may come before on only some ranks.
        self._reduces_alike = any(param.is_sliced for param in sharded.params)
        _EVERY_MODELS.add(self)

    @property
    def is_running(self) -> bool:
        return self._finisher is not None and self._finisher() is not None

    def watch(self, param: ShardedParam) -> None:
        hooks: list[Any] = [self._on_unsharded_gradient, functools.partial(self._on_global_gradient, param)]
        for tensor, hook in zip((param.unsharded, param.parameter), hooks):
            if can_have_gradient(param.shard):
                hook_leaf(tensor, hook)
                tensor.requires_grad_(param.trainable)

    def link(self, call: Call, node: Any) -> None:
        call.is_in_graph = True
        awaited = AwaitedBackward()

        def begin(gradients: object) -> None:
            awaited.arrive()
            self._begin(call)

        before_node(node, begin)

    def expect_unseen_backward(self) -> None:
        """After an outermost call whose results have none of our hooks.

        Backward may still come: a reentrant checkpoint runs the call again, or a loss has left by a side effect. We
        cannot tell when that is over, so it is awaited for as long as the model lives.
        """
        trains = torch.is_grad_enabled() and any(handle.is_trainable for handle in self._handles)
        if trains or may_be_in_custom_function():
            self._unseen_backward = AwaitedBackward()

    def link_input(self, call: Call, node: Any) -> None:
        """No earlier call will end the first one, and an embedding before it may need much memory."""
        before_node(node, lambda gradients: self._leave_first(call))

    def _leave_first(self, call: Call) -> None:
        if call in self._active:
            for other in [other for other in reversed(self._active) if other.order >= call.order]:
                self._end(other)
            self._collectives.streams.release_buffer()

    def provide(self, call: Call, handle: Handle, view: torch.Tensor) -> torch.Tensor:
        """Autograd unpacks a view of a weight that `call` has saved."""
        if call in handle.users:
            return view
        if is_backward_running():
            self._begin(call)
            return view
        flat = torch.empty_like(handle.buffer.flat)  # someone looks into the graph
        for param in handle.params:
            own = param.own_slice(value_of(param.parameter, "A saved tensor"))
            flat[param.slot.offset :][: param.slot.numel] = own.reshape(-1)
        return flat.view(view.dtype).as_strided(view.shape, view.stride(), view.storage_offset())

    @outside_modes
    def borrow(self, handle: Handle) -> None:
        """For code that reads a weight during backward, outside any forward."""
        self.start()
        if handle.is_resident and handle.is_stale and handle not in self.awaited:
            self._collectives.reshard_if_idle(handle, even_budgeted=True)
        self._collectives.unshard(handle, in_backward=True)
        self._collectives.wait_for(handle)
        if not handle.users:
            handle.users.add(self)

    @outside_modes
    def start(self) -> None:
        if self.is_running:
            return
        refuse_capture("the backward")
        _forget_failed_passes()
        self._is_full = backward_fills_every_leaf()
        if self._is_full and RUNNING_PASS.creates_graph:
            raise ShardingError(_NO_GRAPH)
        self._accumulates = self._is_full or is_accumulating()
        # The ranks compare the gradients of all models now, and this pass may reach any of them.
        others = [each for each in _EVERY_MODELS if each._waits_beside(self) and each._accumulation.take_back()]
        self._accumulation.take_back()
        found = self._find_participants()
        self._is_apart = found is Participants.ALONE and not self.syncs
        finisher = functools.partial(Backward._finish, self)
        self._finisher = weakref.ref(finisher, self._note_failure)  # it dies with a pass that fails
        self._owes_gradients = self._is_full and found is not Participants.ALONE
        after_backward(finisher)
        for other in others:
            after_backward(other._show_pending)
        # With no meeting, nothing has told whether all ranks have something pending.
        has_pending = self._accumulation.has_pending and found is not Participants.UNKNOWN
        replicas = self._collectives.stays_within, self._collectives.awaits_replicas
        self._collectives.order.open_backward(finisher, (self.syncs, self._is_full, has_pending, replicas))
        self._collectives.order.note_participants(found)
        if self._is_full:
            self._on_start()

    def _waits_beside(self, other: Backward) -> bool:
        synchronizer = self._sharded.synchronizer
        is_beside = self is not other and synchronizer is not None and synchronizer is other._sharded.synchronizer
        return is_beside and self._finisher is None

    @property
    def _reduces(self) -> bool:
        """A hook that replays the model may leave `no_sync` within the pass."""
        return self.syncs and self._accumulates

    def _find_participants(self) -> Participants:
        """Under `no_sync` a pass needs no other rank's gradients, so the ranks may make different numbers of them."""
        call = "backward()" if self._accumulates else "autograd.grad()"  # the two must not pair up
        if self.syncs and self._collectives.stays_within:
            call += " in no_sync(sharded=True)"
        if self.syncs or self._sharded.config.exposes_shards:
            return participants.for_backward(self._sharded, call, is_optional=not self._is_full)
        if self.needs_no_rank and not self._collectives.order.is_open:
            return Participants.ALONE
        return participants.for_backward(self._sharded, f"{call} in no_sync()", is_optional=True)

    @property
    def needs_no_rank(self) -> bool:
        """Nothing is gathered or reduced for now, and no meeting would tell whether the others are here."""
        return not self.syncs and self._sharded.synchronizer is None and not self._sharded.config.exposes_shards

    def recover(self) -> None:
        """Forget a pass that an exception cut short, such as running out of memory."""
        if self._finisher is not None:
            self._note_failure()
            self._collectives.order.abandon(self._finisher() or self)
            self._finisher = None
            self._collectives.usage = Usage()
            self._collectives.streams.wait_for_reductions()
            participants.end_backward(self._sharded)
            for handle in self._handles:
                handle.users -= {self, *self._active}
                for param in handle.params:
                    write_grad(param.unsharded, None)
            self._active.clear()

    def _note_failure(self, _: object = None) -> None:
        """Some gradients have been averaged and others not, which is safe only if all ranks have failed alike."""
        if self._owes_gradients:
            self._owes_gradients = False
            self._sharded.topology.watchdog.record_failure("backward()")

    def _show_pending(self) -> None:
        if self._finisher is None:
            self._accumulation.show()

    @property
    def may_owe_gradients(self) -> bool:
        """Whether a pass is running or has failed, or some wait for a reduction."""
        return self._finisher is not None or self._accumulation.has_pending or self._collectives.awaits_replicas

    def complete_gradients(self, averages: bool) -> None:
        """Deal with what `no_sync` has left, so that whoever reads a gradient gets all of it."""
        if averages and not self._sharded.config.exposes_shards and not is_backward_running():
            self._accumulation.take_back()
        if self._sharded.synchronizer is not None and self._sharded.synchronizer.is_reducing:
            _forget_failed_passes()
        if not self.may_owe_gradients:
            return
        if is_backward_running():  # a hook reads what has been reduced so far
            self._collectives.streams.wait_for_reductions()
            self._collectives.streams.wait_for_uploads()
        else:
            self.recover()
            if self._accumulation.owes_replicas or (self._accumulation.has_pending and averages):
                self._average_what_waits()
            elif self._accumulation.has_pending:
                self._accumulation.hand_out()

    def _average_what_waits(self) -> None:
        call, collectives = "Reading gradients after no_sync()", self._collectives
        found = participants.for_backward(self._sharded, call, is_optional=False)
        collectives.order.open(self, call, (), is_routine=False)
        collectives.order.note_participants(found)
        stays, collectives.stays_within = collectives.stays_within, False
        try:
            with outside_autograd():
                self._flush(self, syncs=True)
        finally:
            collectives.stays_within = stays

    @outside_modes
    def _begin(self, call: Call) -> None:
        self.start()
        if call in self._active:
            return
        if call.parent is not None:
            if not call.parent.is_running and call.parent not in self._active:
                self._begin(call.parent)
        elif not call.is_recomputed:
            call.method.is_routine = True
            self._reached.add(call.participants)
        left = [] if call.is_recomputed else [other for other in self._active if other.order > call.order]
        self._active.append(call)
        for handle in call.handles:
            handle.users.add(call)
        if self._prefetch == "post":
            self._unshard(call)
        for other in reversed(left):
            self._end(other)
        self._unshard(call)
        for handle, block in call.handles.items():
            self._collectives.wait_for(handle)
            if handle.outdated and handle not in call.unsaved:
                handle.catch_up(handle.params[block])
            handle.sync_requires_grad(block)
        if call.is_recomputed:
            after_backward(functools.partial(self._end, call))
        elif self._prefetch == "pre":
            previous, group = call.previous, call.method.unit.group
            while group is not None and previous is not None and previous.method.unit.group == group:
                previous = previous.previous
            if previous is not None:
                self._unshard(previous)

    def _unshard(self, call: Call) -> None:
        for handle in call.handles:
            if handle not in call.unsaved:
                self._collectives.unshard(handle, in_backward=True)

    def _end(self, call: Call) -> None:
        if call not in self._active:
            return
        self._active.remove(call)
        self._collectives.free_unused_buffers()
        for handle in call.handles:
            handle.users.discard(call)
            if handle.users:
                continue
            has_more = handle.blocks and call.method.unit.has_earlier
            if has_more and (self._reduces_alike or not (handle.is_trainable and handle.has_every_gradient())):
                self._collectives.linger(handle)
            else:
                if self._is_due(handle, call):
                    self._collect(handle, self._reduces)
                self._collectives.reshard_if_idle(handle)

    def _is_due(self, handle: Handle, call: Call) -> bool:
        # An earlier call will bring the missing gradients, and one reduction can serve both.
        expects_more = self.awaited.get(handle, call.order) < call.order and not call.is_recomputed
        is_joint = self._reduces and self._collectives.order.participants is not Participants.ALONE
        if self._reduces_alike and is_joint:  # a rank whose experts got no tokens has no gradients of them
            return handle.is_trainable and not expects_more
        return handle.has_gradients() and (not expects_more or handle.has_every_gradient())

    def _collect(self, handle: Handle, syncs: bool) -> None:
        if syncs:
            if self._is_apart and is_backward_running():  # it has left `no_sync`, and needs the others after all
                self._is_apart, self._owes_gradients = False, self._is_full
                participants.for_backward(self._sharded, "backward()", is_optional=False)
                self._collectives.order.note_participants(Participants.IRREGULAR)
            self._collectives.reduce(handle)
        else:
            with outside_autograd():
                handle.set_aside()
            self._accumulation.has_pending = self._sharded.has_set_aside = True

    def _finish(self) -> None:
        for handle in self._handles:
            handle.users -= {self, *self._active}
        self._active.clear()
        finisher, self._finisher = self._finisher and self._finisher(), None
        if self._is_full:
            for handle in self._handles:
                handle.buffer.unpin()
        try:
            self._flush(finisher or self, self._reduces)
        except BaseException:
            self._note_failure()
            raise
        has_averaged = self._owes_gradients and self._reduces
        if self._owes_gradients:
            if self._reduces and self.follows_joint_forward and self._reached == {Participants.ALONE}:
                self._sharded.topology.watchdog.record("skip the backward of a batch", is_collective=False)
            self._owes_gradients = False
        if self._is_full:
            self.follows_joint_forward = False
        self._reached.clear()
        self.passes += is_accumulating()
        self.awaited.clear()
        while self._sharded.kept_gradients:
            with outside_autograd():
                self._sharded.kept_gradients.pop()()
        self._show_pending()
        if has_averaged:
            self._collectives.check_mesh()

    def _flush(self, sequence: object, syncs: bool) -> None:
        self._accumulation.stop_expecting()
        usage, crosses = self._collectives.usage, syncs and not self._collectives.stays_within
        try:
            for handle in reversed(self._handles):
                has_earlier = (syncs and handle.pending is not None) or (crosses and handle.awaits_replicas)
                if has_earlier or handle.has_gradients():
                    self._collect(handle, syncs)
                self._collectives.reshard_if_idle(handle)
            self._collectives.drop_unused_gradients()
            for param in self._sharded.zeros_if_unused if crosses and self._is_full else ():
                if param.local.requires_grad and param.gradient_part() is None:
                    self._weights[param].write_gradient(torch.zeros_like(param.local))
            self._collectives.free_unused_buffers()
        except BaseException:
            self._collectives.usage = Usage()
            self._collectives.order.abandon(sequence)
            participants.end_backward(self._sharded)
            raise
        self._accumulation.has_pending &= not syncs
        self._collectives.awaits_replicas &= not crosses
        self._collectives.order.close(sequence, self._collectives)
        self._collectives.streams.wait_for_reductions()
        self._collectives.streams.wait_for_uploads()
        participants.end_backward(self._sharded)
        if self._sharded.follows_fsdp2:
            self._call_later_hooks(usage.reduced_params)

    def _call_later_hooks(self, params: list[ShardedParam]) -> None:
        for param in params:
            hooks = self._weights[param].hooks
            if not hooks.late or param.gradient_part() is None:
                continue
            if is_backward_running():
                after_backward(hooks.call_late)  # by when other models are done too
            else:
                hooks.call_late()

    def _on_unsharded_gradient(self, gradient: torch.Tensor) -> None:
        if self._finisher is None or self._finisher() is None:  # `is_running`, which is too slow for each weight
            self.start()
        if RUNNING_PASS.creates_graph and RUNNING_PASS.is_accumulating:
            raise ShardingError(_NO_GRAPH)

    def _on_global_gradient(self, param: ShardedParam, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """The parameter object itself is in a graph, as the argument of a custom autograd function."""
        if gradient is None:
            return None
        own = slices.slice_of_gradient(param, gradient) if param.is_sliced else gradient
        hooked = weight_of(param).hooks.run_early(own)
        after_backward(functools.partial(_drop_gradient, param.parameter))
        self.divert_gradient(param, own if hooked is None else hooked)
        return torch.zeros_like(gradient)

    def divert_gradient(self, param: ShardedParam, gradient: torch.Tensor) -> torch.Tensor:
        """A hook for a whole gradient that came by no unit. It is reduced at the end of the pass."""
        self.start()
        with outside_autograd():
            self._collectives.handle_of[param].add_pending(param, gradient)
        self._accumulation.has_pending = True
        return torch.zeros_like(gradient)


def _forget_failed_passes() -> None:
    """Any model's would hold up all others on its ranks, even once the user has dropped it."""
    for backward in list(_EVERY_MODELS):
        if not backward.is_running:
            backward.recover()


def _drop_gradient(parameter: torch.Tensor) -> None:
    with as_plain_tensors():
        write_grad(parameter, None)
