"""Runs each call into the model with the weights that it needs gathered."""

from __future__ import annotations

import itertools
from types import FrameType
from typing import Any, Callable

import torch
from torch import nn

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.plan.cost import kept_units
from anyshard.plan.layout import Plan
from anyshard.runtime import nested
from anyshard.runtime.backward import Backward
from anyshard.runtime.bucket import Bucket
from anyshard.runtime.calls import Call, Entry
from anyshard.runtime.pieces import Weight, find_weight, read_grad, retire
from anyshard.runtime.results import Results, note_inner_result
from anyshard.runtime.scope import Scope
from anyshard.runtime.tables import Table, refuse_change
from anyshard.runtime.traffic import Traffic, outside_autograd
from anyshard.runtime.viewer import Viewer
from anyshard.topology import Topology
from anyshard.versions.autograd import is_backward_running


class Engine:
    def __init__(self, root: nn.Module, config: ShardConfig, plan: Plan, topology: Topology) -> None:
        self.root, self.config, self.plan, self.topology = root, config, plan, topology
        self.buckets: list[Bucket] = []
        self.weights: list[Weight] = []
        #: The dtypes that buffers had before `buffer_dtype` was applied, by name.
        self.buffer_dtypes: dict[str, torch.dtype] = {}
        self.traffic = Traffic(self.buckets, topology, config)
        self.backward = Backward(self)
        self.viewer: Viewer | None = None
        #: Decides what a reader of `piece.grad` gets, given the gradient and the reader's frame.
        self.present_gradient: Callable[[Weight, torch.Tensor | None, FrameType], torch.Tensor | None] | None = None
        self._kept_units = kept_units(plan, config)
        self._calls: list[Call] = []
        self._order = itertools.count()
        self._last_in_graph: Call | None = None
        self._last_scope: Scope | None = None
        self._is_routine = False
        self._modules: list[nn.Module] = []
        self._members = 0
        self._may_have_edits = False
        #: While a module runs loading code of its own, which may look at its weights' shapes.
        self.shows_shapes = False
        self._announced: dict[str, int] = {}

    def run(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if entry.casts_inputs and self.config.param_dtype is not None:
            args, kwargs = nested.cast_floats((args, kwargs), self.config.param_dtype)
        if self.viewer is not None:
            return self.viewer.run(entry, args, kwargs)
        if entry.is_initialiser:
            with Viewer(self, entry.label, writes_back=True):
                return entry.function(*args, **kwargs)
        parent = self._calls[-1] if self._calls else None
        if parent is not None and entry.is_forward and parent.entry.is_forward:
            if entry.module is parent.entry.module:
                return entry.function(*args, **kwargs)
            if parent.undo is not None and parent.entry.scope is entry.scope:
                return note_inner_result(parent, entry.function(*args, **kwargs))
        is_recomputed = parent.is_recomputed if parent and not parent.entry.is_step else is_backward_running()
        call = Call(entry, parent, next(self._order), is_recomputed)
        if is_recomputed:
            self.backward.start()
            return self._run_call(call, args, kwargs)
        if parent is None:
            return self._run_outermost(call, args, kwargs)
        self.expect_piece_edits()
        return self._run_call(call, args, kwargs)

    def _run_outermost(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entry, lockstep, records = call.entry, self.traffic.lockstep, torch.is_grad_enabled()
        self.settle()
        self.backward.unpin(spent_only=True)
        self._last_in_graph = self._last_scope = None
        is_training = self.root.training or not any(bucket.is_trainable for bucket in self.buckets)
        key = (self.traffic.number, records, self.root.training)
        self._is_routine = entry.is_routine and (records or is_training)
        lockstep.open(call, entry.label, key, self._is_routine)
        if records:
            lockstep.note_forward()
        try:
            result = self._run_call(call, args, kwargs)
        except BaseException:
            lockstep.abandon(call)
            raise
        lockstep.close(call, self.traffic)
        if not entry.is_routine:  # it may have kept what `parameters()` gave it
            for weight in (weight for bucket in call.buckets for weight in bucket.weights):
                retire(weight.whole)
        if not call.is_in_graph:
            self.free_idle(keeping_awaited=True)
        return result

    def _run_call(self, call: Call, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        entry, scope = call.entry, call.entry.scope
        results = Results(self.backward, call, args, kwargs)
        if self._last_in_graph is None and call.parent is not None and not call.is_recomputed:
            results.link_inputs()
        self._calls.append(call)
        try:
            if entry.is_forward and not entry.is_step:
                for bucket in scope.buckets:
                    self._use(call, bucket)
                self._prefetch_after(scope, call)
                call.undo = scope.open()
            result = entry.function(*args, **kwargs)
            scope.check_tables()
            with outside_autograd():
                for bucket in call.buckets:
                    bucket.editors.discard(call)
                    bucket.keep_edits()
            return results.finish(result)
        finally:
            self._calls.pop()
            call.close_scope()
            self._leave(call)

    def _use(self, call: Call, bucket: Bucket) -> None:
        if bucket.is_gathered and any(map(Weight.is_edited, bucket.weights)):
            bucket.expect_edit()
        self.traffic.gather(bucket, in_backward=call.is_recomputed)
        self.traffic.wait_for(bucket)
        bucket.users.add(call)
        call.buckets[bucket] = None
        if call.entry.scope.touches_data or not call.entry.is_forward or call.entry.is_step:
            bucket.add_editor(call)
        for weight in bucket.weights:
            weight.mirror()
            if type(weight.whole) is not nn.Parameter:
                weight.whole.__class__ = nn.Parameter

    def _prefetch_after(self, scope: Scope, call: Call) -> None:
        if not call.is_recomputed:
            if self._last_scope is not None:
                self._last_scope.followers[self._is_routine] = scope
            self._last_scope, follower = scope, scope.followers.pop(self._is_routine, None)
            if follower is not None and not (call.parent and call.parent.entry.is_step):
                for bucket in follower.buckets:
                    if not bucket.users:  # a running call would go on reading it while it arrives
                        self.traffic.gather(bucket)

    def _leave(self, call: Call) -> None:
        call.is_running, call.inner_nodes = False, []
        if torch.is_grad_enabled() and not call.is_in_graph and call.entry.scope.leaks is None:
            call.entry.scope.leaks = False
        stays = call.is_in_graph and call.entry.scope.name in self._kept_units
        if call.is_in_graph and not call.is_recomputed:
            call.previous, self._last_in_graph = self._last_in_graph, call
            for bucket in call.buckets:
                self.backward.awaited.setdefault(bucket, call.order)
        for bucket in call.buckets:
            bucket.users.discard(call)
            bucket.editors.discard(call)
            for weight in bucket.weights:
                weight.mirror()
            if not call.is_recomputed and not (stays and bucket.is_trainable):
                self.traffic.free_if_idle(bucket)
        if not call.is_recomputed and (call.parent is None or call.parent.entry.is_step):
            self.traffic.lanes.wait_for_uploads()

    def look_up(self, weight: Weight) -> torch.Tensor:
        """What `module.weight` is, outside the forward of its own unit."""
        if self.viewer is not None:
            return self.viewer.look_up(weight)
        if self.shows_shapes:
            return weight.stand_in(torch.empty(weight.shape, dtype=weight.range.dtype, device="meta"))
        call, bucket = self._calls[-1] if self._calls else None, weight.bucket
        if (call is None or call.entry.is_step) and is_backward_running():
            self.backward.borrow(bucket)
        elif call is None:
            return weight.piece  # type: ignore[no-any-return]
        elif bucket not in call.buckets or (call.entry.is_step and bucket.epoch != self.traffic.epoch):
            self._use(call, bucket)
        self._may_have_edits = True
        weight.mirror()
        return weight.whole

    def lists_wholes(self) -> bool:
        """Whether `parameters()` gives whole weights right now."""
        if self.viewer is not None:
            return True
        if self._calls and not self._calls[-1].entry.is_step:
            return True
        self.expect_piece_edits()
        return torch.is_grad_enabled() and is_backward_running()

    def note_inner_backward(self) -> None:
        """The running methods call backward themselves, so from here on they are steps."""
        for call in reversed(self._calls):
            if not call.is_recomputed:
                call.entry.is_step = call.entry.is_routine = True
                call.close_scope()
                self._may_have_edits = True
                self.expect_piece_edits()
                for bucket in call.buckets:
                    bucket.add_editor(call)

    def expect_piece_edits(self) -> None:
        """A step has got hold of pieces. They need its edits so far, and what it has gathered goes stale."""
        if self._calls and self._calls[-1].entry.is_step:
            self.traffic.epoch += 1
            self.traffic.lanes.wait_for_uploads()
            if self._may_have_edits:
                self._may_have_edits = False
                with outside_autograd():
                    for bucket in (bucket for call in self._calls for bucket in call.buckets):
                        bucket.keep_edits()

    def refuse_while_gathered(self, call: str) -> None:
        if self.viewer is not None:
            raise ShardingError(f"{call} works on the pieces, not on the copies of gathered(). Leave that block first.")

    def gradient_of(self, weight: Weight, reader: FrameType) -> torch.Tensor | None:
        self.backward.complete_gradients()
        self.expect_piece_edits()  # the reader may be an optimizer
        gradient = read_grad(weight.piece)
        return gradient if self.present_gradient is None else self.present_gradient(weight, gradient, reader)

    def announce(self, call: str) -> None:
        """Before a collective that training steps make. It is free once per backward, and calls the roll otherwise."""
        if self._announced.get(call, self.backward.passes) == self.backward.passes:
            self.topology.roll_call.meet(call)
        self._announced[call] = self.backward.passes

    def settle(self) -> None:
        """Take in whatever happened to the model since the last call."""
        if not is_backward_running():
            self.backward.recover()
        self.traffic.epoch += 1
        self.traffic.lanes.wait_for_uploads()
        if self._count_members() != self._members:
            self.take_stock()
        for weight in self.weights:
            if weight.piece.data_ptr() != weight.range.data_ptr() and weight.stop > weight.start:
                weight.assign(weight.piece)  # moved by `set_`, say

    def _count_members(self) -> int:
        return sum(len(module._modules) + len(module._parameters) for module in self._modules)

    def take_stock(self) -> None:
        for prefix, module in self.root.named_modules():
            if not isinstance(module._parameters, Table):
                for name, parameter in module.named_parameters(prefix, recurse=False):
                    if find_weight(parameter) is None or not self._calls:
                        raise refuse_change(name)
        self._modules = list(self.root.modules())
        self._members = self._count_members()

    def free_idle(self, keeping_awaited: bool = False) -> None:
        for bucket in self.buckets:
            if not (keeping_awaited and bucket in self.backward.awaited):
                self.traffic.free_if_idle(bucket)
