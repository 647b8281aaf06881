"""Runs each call into the model with the weights that it needs unsharded."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from anyshard import nested
from anyshard.errors import ShardingError
from anyshard.plan.cost import kept_units
from anyshard.ranks.signals import SIGNALS
from anyshard.runtime import participants
from anyshard.runtime.backward import Backward
from anyshard.runtime.buffers import BufferSync
from anyshard.runtime.calls import Call, Method
from anyshard.runtime.collectives import Collectives
from anyshard.runtime.conversions import Conversions
from anyshard.runtime.handle import EVERY, Handle
from anyshard.runtime.inputs import run_for_inputs
from anyshard.runtime.outputs import Outputs
from anyshard.runtime.own_collectives import OwnCollectives
from anyshard.runtime.participants import Participants
from anyshard.runtime.readable import keep_readable
from anyshard.runtime.saved_weights import Saving
from anyshard.runtime.transformed import Transformed
from anyshard.runtime.unit import Unit, cache_weights
from anyshard.state.param import ShardedParam
from anyshard.state.scheduler import Scheduler
from anyshard.state.sharded import ShardedState
from anyshard.state.summon import Summoned
from anyshard.versions.autograd import is_backward_running, may_be_in_custom_function
from anyshard.versions.one_thread import take_over_engine
from anyshard.versions.streams import refuse_capture
from anyshard.versions.subclasses import is_transforming, outside_modes, outside_transforms, read_grad

_FURTHEST_AHEAD = 3


class Runtime(Scheduler):
    def __init__(self, sharded: ShardedState) -> None:
        take_over_engine(run_for_inputs, SIGNALS)
        self.sharded, self.root, self.config = sharded, sharded.root, sharded.config
        self.collectives = Collectives(sharded)
        self.handles = self.collectives.handles
        self.backward = Backward(sharded, self.collectives, self._note_inner_backward)
        self.kept_units = kept_units(sharded.plan, sharded.config)
        self._resident = [handle for handle in self.handles if handle.is_resident]
        self.thread = threading.get_ident()
        self._calls: list[Call] = []
        self._savings: list[Saving] = []
        self._counter = itertools.count()
        self._last_in_graph: Call | None = None
        self._last_unit: Unit | None = None
        self._is_routine = False
        self._may_have_edits = False
        self._passes_seen: dict[str, int] = {}
        self._transformed = Transformed(sharded, self.run, self.collectives.handle_of)
        for param in sharded.params:
            self.backward.watch(param)
        has_data_axes = any(param.outer and param.outer.data_axes for param in sharded.params)
        self._conversions = Conversions(sharded, self.backward) if has_data_axes else None
        self._own_collectives = OwnCollectives(sharded, self.collectives.number)
        if sharded.synchronizer is not None and sharded.topology.device.type == "cuda":
            keep_readable(self, self.collectives.order)
        self.buffers = BufferSync(sharded, self.collectives.number)
        self.collectives.find_buffers()
        sharded.scheduler = self

    def run(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        refuse_capture("a call")
        if method.casts_inputs and self.config.param_dtype is not None:
            args, kwargs = nested.cast_floats((args, kwargs), self.config.param_dtype)
        if self.sharded.summoned is not None:
            return self._run_summoned(self.sharded.summoned, method, args, kwargs)
        if self.sharded.is_parked:
            if torch.is_grad_enabled() and self.root.training:
                raise self.sharded.refuse_while_parked()
            return method.function(*args, **kwargs)  # on global tensors
        if self._is_other_thread() and not self._take_over():
            return method.function(*args, **kwargs)  # on global tensors
        parent = self._calls[-1] if self._calls else None
        if parent is not None and method.is_forward and parent.method.is_forward:
            is_open = parent.undo is not None and parent.method.unit is method.unit
            if is_open or method.module is parent.method.module:
                return method.function(*args, **kwargs)
        if is_transforming():
            return self._transformed.run(method, args, kwargs)
        is_recomputed = parent.is_recomputed if parent and not parent.method.is_step else is_backward_running()
        call = Call(method, parent, next(self._counter), is_recomputed, self.backward.provide)
        if is_recomputed:
            if method.is_wrappers and parent is None:  # as when a hook replays the model
                self.buffers.before_forward(self.backward.syncs)
            self.backward.start()
            return self._run_call(call, args, kwargs)
        if parent is None:
            SIGNALS.watch()
            with SIGNALS:
                return self._run_outermost(call, args, kwargs)
        if parent.method.is_step or parent.method.lists_at_rest:
            self._expect_shard_edits()
        return self._run_call(call, args, kwargs)

    def _is_other_thread(self) -> bool:
        return threading.get_ident() != self.thread and not is_backward_running()

    def _take_over(self) -> bool:
        """Whether the calling thread now runs the units. One that only evaluates would disturb the one that trains."""
        synchronizer = self.sharded.synchronizer
        if self._calls or self.backward.is_running:
            if self.config.exposes_shards:
                raise ShardingError("With parameters='local', only one thread at a time can run the model.")
            return False
        trains = torch.is_grad_enabled() and self.root.training
        is_taken = any(thread.ident == self.thread for thread in threading.enumerate())
        if synchronizer is not None and not self.config.exposes_shards:
            if is_taken and not trains:
                return False
            synchronizer.turns.trainer = threading.get_ident()
        self.thread = threading.get_ident()
        return True

    def _run_outermost(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method, order, records = call.method, self.collectives.order, torch.is_grad_enabled()
        if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
            raise ShardingError("A sharded model cannot be traced. Trace a plain one that has loaded its state_dict().")
        while self.sharded.on_first_call:
            self.sharded.on_first_call.pop()()
        self.sharded.settle()
        if method.is_wrappers:
            self.share_buffers()
        self._last_in_graph = self._last_unit = None
        is_training = self.root.training or not any(handle.is_trainable for handle in self.handles)
        key = (self.collectives.number, records, self.root.training)
        self._is_routine = method.is_routine and (records or is_training)
        found, held = Participants.UNKNOWN, participants.Held()
        if not order.is_open:
            held = tuple(handle.index for handle in self._resident if handle.is_fresh)
            found, held = participants.for_forward(self.sharded, method.label, key, held)
            if self.backward.needs_no_rank:
                found = Participants.ALONE
        for handle in self._resident:
            handle.is_stale = handle.index not in held
            if not handle.is_stale:
                handle.version = self.sharded.version
        order.open(call, method.label, (key, held), self._is_routine)
        order.note_participants(found)
        call.participants = order.participants
        if records:
            order.note_forward()
        if records or may_be_in_custom_function():
            self.collectives.note_inputs(method.label, (args, kwargs))
        try:
            if found is Participants.ALONE and not self.backward.needs_no_rank:
                with self._own_collectives.watching(method.label, key):
                    result = self._run_call(call, args, kwargs)
            else:
                result = self._run_call(call, args, kwargs)
        except BaseException as error:
            self.sharded.topology.watchdog.note_mishap(method.label, error)
            order.abandon(call)
            raise
        order.close(call, self.collectives)
        self.sharded.refuse_swapped()
        self.backward.follows_joint_forward |= (
            found is Participants.ALL and method.is_wrappers and call.is_in_graph and self.root.training
        )
        if not call.is_in_graph:
            self.backward.expect_unseen_backward()
            self.reshard_idle(keeping_awaited=True)
        return result

    def _run_summoned(self, summoned: Summoned, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        casts, summoned.casts = summoned.casts, summoned.casts or method.is_forward
        # Watching slows each operator, so it ends once a call has had no collective.
        is_watched = method.may_communicate and summoned.is_all_open and not (casts or self._is_other_thread())
        count = self._own_collectives.count
        try:
            cache_weights(method.module)
            with self._own_collectives.watching(method.label, ()) if is_watched else contextlib.nullcontext():
                result = method.function(*args, **kwargs)
        finally:
            summoned.casts = casts
        if is_watched:
            method.may_communicate = self._own_collectives.count > count
        return result

    def share_buffers(self) -> None:
        """As DDP does before each call of its wrapper."""
        if self.sharded.summoned is None and not self.collectives.order.is_open:
            with SIGNALS:
                self.buffers.before_forward(self.backward.syncs)

    def _run_call(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        method, unit = call.method, call.method.unit
        outputs = Outputs(self.backward, call, args, kwargs)
        if self._last_in_graph is None and call.parent is not None and not call.is_recomputed:
            outputs.link_inputs()
        self._calls.append(call)
        self._savings.append(Saving(call))
        try:
            if method.is_forward and not method.is_step:
                for handle, block in unit.blocks.items():
                    self._use(call, handle, block)
                self._prefetch_after(unit, call)
                call.undo = unit.open()
            result = method.function(*args, **kwargs)
            unit.check_tables()
            for handle, block in call.handles.items():
                handle.keep_edits(block)
            return outputs.finish(result)
        finally:
            self._calls.pop()
            self._savings.pop().close()
            call.close_unit()
            self._leave(call)

    @outside_modes
    def _use(self, call: Call, handle: Handle, block: slice = EVERY) -> None:
        params = handle.params[block]
        if handle.is_unsharded and not handle.outdated.issuperset(ShardedParam.edited_among(params)):
            handle.is_stale = True
        if self.config.exposes_shards and ShardedParam.are_edited_through_aliases(params):
            handle.is_stale = True
        if handle.has_aliases:
            handle.is_stale = True  # copying it again needs no other rank
        self.collectives.unshard(handle, in_backward=call.is_recomputed)
        self.collectives.wait_for(handle)
        handle.catch_up(params)
        handle.users.add(call)
        call.handles[handle] = block
        self._savings[-1].watch(handle)
        handle.sync_requires_grad(block)

    @outside_modes
    def _prefetch_after(self, unit: Unit, call: Call) -> None:
        if not call.is_recomputed and self.collectives.order.participants is not Participants.ALONE:
            last = self._last_unit
            has_fetched = last is not None and unit.group is not None and last.group == unit.group
            if last is not None:
                last.followers[self._is_routine] = unit
            self._last_unit, follower = unit, unit.followers.pop(self._is_routine, None)
            if call.parent and call.parent.method.is_step:
                return
            for ahead in () if has_fetched else self._units_to_fetch(unit, follower):
                for handle in ahead.handles:
                    # A running call would go on reading it while it arrives, or could still write to it.
                    if not handle.users and not handle.has_aliases:
                        self.collectives.unshard(handle)

    def _units_to_fetch(self, unit: Unit, follower: Unit | None) -> Iterator[Unit]:
        """The next one that is not of this one's group. Where the budget has room for it, those after it too."""
        seen, budgeted, left = set(), self.sharded.plan.budgeted, _FURTHEST_AHEAD
        while follower is not None and follower not in seen and left:
            seen.add(follower)
            if follower.group is None or follower.group != unit.group:
                if left < _FURTHEST_AHEAD and (follower.group or follower.name) not in budgeted:
                    return
                yield follower
                unit, left = follower, left - 1 if budgeted else 0
            follower = follower.followers.get(self._is_routine)

    @outside_modes
    def _leave(self, call: Call) -> None:
        call.is_running = False
        self.collectives.free_unused_buffers()
        stays = call.is_in_graph and call.method.unit.name in self.kept_units
        if call.is_in_graph and not call.is_recomputed:
            call.previous, self._last_in_graph = self._last_in_graph, call
            for handle in call.handles:
                self.backward.awaited.setdefault(handle, call.order)
        for handle, block in call.handles.items():
            handle.users.discard(call)
            handle.sync_requires_grad(block)
            if call.is_recomputed or (stays and handle.is_trainable):
                continue
            if handle.blocks and call.method.unit.has_later:
                self.collectives.linger(handle)
            else:
                self.collectives.reshard_if_idle(handle)
        if not call.is_recomputed and (call.parent is None or call.parent.method.is_step):
            self.collectives.streams.wait_for_uploads()

    def reshard_idle(self, keeping_awaited: bool = False, even_budgeted: bool = False) -> None:
        self.collectives.free_unused_buffers()
        for handle in self.handles:
            if not (keeping_awaited and handle in self.backward.awaited):
                self.collectives.reshard_if_idle(handle, even_budgeted)

    # What the state asks of its scheduler

    @property
    def is_busy(self) -> bool:  # type: ignore[override]
        return bool(self._calls) and not self._is_other_thread()

    def reshard_all(self) -> None:
        self.reshard_idle(even_budgeted=True)

    def look_up(self, param: ShardedParam) -> torch.Tensor:
        """Within the forward of its own unit, a module does not ask."""
        if self._is_other_thread():
            return param.shown
        if is_transforming():
            with outside_transforms():
                copy = self._transformed.copies.get(param)
                return self.look_up(param) if copy is None else copy
        call, handle = self._calls[-1] if self._calls else None, self.collectives.handle_of[param]
        if (call is None or call.method.is_step) and is_backward_running():
            self.backward.borrow(handle)
        elif call is None or (call.method.is_step and not self.config.exposes_shards):
            return param.shown
        elif handle not in call.handles or (self._may_write_shards() and handle.version != self.sharded.version):
            self._use(call, handle)
        else:
            call.handles[handle] = EVERY  # the weight may be that of another unit of the group
        handle.catch_up([param])
        self._may_have_edits = True
        param.sync_requires_grad()
        return handle.look_up(param)

    def lists_unsharded(self) -> bool:
        if self._is_other_thread():
            return False
        call = self._calls[-1] if self._calls else None
        if self._transformed.copies or (call is not None and not self._may_write_shards()):
            return True
        self._expect_shard_edits()
        return torch.is_grad_enabled() and is_backward_running()

    def _may_write_shards(self) -> bool:
        """Whether the running call is one to which `parameters()` gives what is there at rest."""
        return bool(self._calls) and (self._calls[-1].method.is_step or self._calls[-1].method.lists_at_rest)

    def _note_inner_backward(self) -> None:
        """The running methods call backward themselves, so from here on they are steps."""
        for call in reversed(self._calls):
            if not call.is_recomputed:
                call.method.is_step = call.method.is_routine = True
                call.close_unit()
                self._may_have_edits = True
                self._expect_shard_edits()

    def _expect_shard_edits(self, is_direct: bool = False) -> None:
        """A method has got hold of the parameters at rest. They need its edits so far."""
        if not self._may_write_shards():
            return
        if is_direct or self._calls[-1].method.is_step:  # what it has gathered goes stale
            self.sharded.version += 1
        self.collectives.streams.wait_for_uploads()
        if self._may_have_edits:
            self._may_have_edits = False
            for handle in (handle for call in self._calls for handle in call.handles):
                handle.keep_edits()

    def before_edit(self, param: ShardedParam) -> None:
        self.collectives.handle_of[param].expect_edit_of(param)
        self.collectives.streams.wait_for_uploads()
        self._expect_shard_edits()

    def before_direct_write(self, param: ShardedParam) -> None:
        self.collectives.handle_of[param].is_stale = True
        self.collectives.streams.wait_for_uploads()
        self._expect_shard_edits(is_direct=True)

    def before_step(self) -> None:
        for handle in self._resident:
            if any(read_grad(param.local) is not None for param in handle.params):
                handle.is_stale = True
        self.collectives.streams.wait_for_uploads()
        self._expect_shard_edits(is_direct=True)

    def before_piece_gradient(self) -> None:
        """An optimizer's step asks several times for each piece, and nearly always there is nothing to do."""
        if self.backward.may_owe_gradients:
            self.backward.complete_gradients(averages=True)
        if self._calls or self._resident or self.config.offload:
            self.before_step()

    def after_edit(self, param: ShardedParam) -> None:
        """A forward that is running may be about to compute with it. Any other catches up when it starts."""
        handle = self.collectives.handle_of[param]
        for call in self._calls if param in handle.outdated else ():
            if call.undo is not None and handle in call.handles and param in handle.params[call.handles[handle]]:
                self.collectives.wait_for(handle)
                handle.catch_up([param])

    def expect_writes(self) -> None:
        for handle in self._resident:
            handle.is_stale = True

    def note_step(self) -> None:
        self.collectives.order.note_step()

    def start_gradients(self) -> None:
        self.backward.start()

    def note_used(self, param: ShardedParam) -> None:
        self.collectives.usage.note_used(param)

    def divert_gradient(self, param: ShardedParam, gradient: torch.Tensor) -> torch.Tensor:
        return self.backward.divert_gradient(param, gradient)

    def unreduced_gradient(self, param: ShardedParam) -> torch.Tensor | None:
        pending = self.collectives.handle_of[param].pending
        return (
            None if pending is None else pending.narrow(0, param.slot.offset, param.slot.numel).view(param.slot.shape)
        )

    def finish_gradients(self, averages: bool = False) -> None:
        if averages or not self._is_other_thread():
            self.backward.complete_gradients(averages)

    def has_new_gradients(self, call: str) -> bool:
        seen, self._passes_seen[call] = self._passes_seen.get(call, self.backward.passes), self.backward.passes
        return seen != self.backward.passes

    def settle(self) -> None:
        if not is_backward_running():
            self.backward.recover()
        self.collectives.free_unused_buffers()
        self.collectives.streams.wait_for_uploads()
