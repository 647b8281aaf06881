"""Follows a backward pass: gathers each call's weights when the pass reaches it, and reduces when it has left.

Autograd, kept on one thread, runs later operations first. So when it reaches a call, it is done with every call that
started later.
"""

from __future__ import annotations

import functools
import warnings
import weakref
from typing import TYPE_CHECKING, Any

import torch

from anyshard.errors import ShardingError, some_of
from anyshard.runtime.bucket import Bucket
from anyshard.runtime.calls import Call
from anyshard.runtime.pieces import Weight, write_grad
from anyshard.runtime.traffic import outside_autograd
from anyshard.versions.autograd import after_backward, backward_fills_every_leaf, before_node, is_backward_running

if TYPE_CHECKING:
    from anyshard.runtime.engine import Engine

# Uses buckets on behalf of the graph that `create_graph=True` builds, which has none of our hooks.
_SECOND_ORDER = object()


class Backward:
    def __init__(self, engine: Engine) -> None:
        self._engine, self._traffic = engine, engine.traffic
        self.syncs = True
        self.passes = 0
        #: The first call since the last pass whose graph has each bucket.
        self.awaited: dict[Bucket, int] = {}
        self._active: list[Call] = []
        self._pinned: set[Bucket] = set()
        self._pins_are_spent = False
        self._finisher: weakref.ref[Any] | None = None
        self._is_full = True
        self._has_pending = False
        self._has_warned = False

    def watch(self, weight: Weight) -> None:
        hooks = {
            weight.whole: self._on_whole_gradient,
            weight.piece: functools.partial(self._on_piece_gradient, weight),
        }
        for tensor, hook in hooks.items():
            if tensor.is_floating_point() or tensor.is_complex():
                torch.Tensor.register_hook(tensor.requires_grad_(), hook)  # type: ignore[no-untyped-call]
                tensor.requires_grad_(weight.trainable)

    def link(self, call: Call, node: Any, is_inner: bool = False) -> None:
        call.is_in_graph = True
        before_node(node, lambda gradients: self._begin(call, is_inner))

    def link_input(self, call: Call, node: Any) -> None:
        """No earlier call will end the first one, and an embedding before it may need much memory."""
        before_node(node, lambda gradients: self._leave_first(call))

    def _leave_first(self, call: Call) -> None:
        if call in self._active:
            for other in [other for other in reversed(self._active) if other.order >= call.order]:
                self._end(other)
            self._traffic.lanes.release_buffer()

    def borrow(self, bucket: Bucket) -> None:
        """For code that reads a weight during backward, outside any forward."""
        self.start()
        self._traffic.gather(bucket, in_backward=True)
        self._traffic.wait_for(bucket)
        if not bucket.users:
            bucket.users.add(self)

    def start(self) -> None:
        if self._finisher is not None and self._finisher() is not None:
            return
        self.recover()
        finisher = functools.partial(Backward._finish, self)
        self._finisher = weakref.ref(finisher)  # it dies with a pass that fails
        after_backward(finisher)
        self._is_full = backward_fills_every_leaf()
        self._traffic.lockstep.open_backward(finisher, (self.syncs, self._is_full, self._has_pending))
        if self._is_full:
            self._engine.note_inner_backward()

    def recover(self) -> None:
        """Forget a pass that an exception cut short, such as running out of memory."""
        if self._finisher is not None:
            self._traffic.lockstep.abandon(self._finisher() or self)
            self._finisher = None
            self._traffic.lanes.wait_for_reductions()
            for bucket in self._engine.buckets:
                bucket.users -= {self, *self._active}
                for weight in bucket.weights:
                    write_grad(weight.whole, None)
            self._active.clear()

    def unpin(self, spent_only: bool = False) -> None:
        if self._pinned and (self._pins_are_spent or not spent_only):
            for bucket in self._pinned:
                bucket.users.discard(_SECOND_ORDER)
                self._traffic.free_if_idle(bucket)
            self._pinned.clear()

    def complete_gradients(self) -> None:
        """Reduce what `no_sync` has left, so that whoever reads a gradient gets all of it."""
        if not self._has_pending and self._finisher is None:
            return
        if is_backward_running():  # a hook reads what has been reduced so far
            self._traffic.lanes.wait_for_reductions()
            self._traffic.lanes.wait_for_uploads()
        else:
            self.recover()
            if self._has_pending:
                self._traffic.lockstep.open(self, "Reading gradients after no_sync()", (), is_routine=False)
                with outside_autograd():
                    self._flush(self, syncs=True)

    def _begin(self, call: Call, is_inner: bool = False) -> None:
        self.start()
        if call in self._active:
            return
        call.entry.scope.leaks = is_inner or bool(call.entry.scope.leaks)
        if call.parent is not None and not call.parent.is_running:
            self._begin(call.parent)
        elif call.parent is None and not call.is_recomputed:
            call.entry.is_routine = True
        prefetch = self._engine.config.prefetch
        left = [] if call.is_recomputed else [other for other in self._active if other.order > call.order]
        self._active.append(call)
        for bucket in call.buckets:
            bucket.users.add(call)
        if prefetch == "post":
            self._gather(call)
        for other in reversed(left):
            self._end(other)
        self._gather(call)
        for bucket in call.buckets:
            self._traffic.wait_for(bucket)
            for weight in bucket.weights:
                weight.mirror()
            if torch.is_grad_enabled():
                self._pinned.add(bucket)
                bucket.users.add(_SECOND_ORDER)
                self._pins_are_spent = False
        if call.is_recomputed:
            after_backward(functools.partial(self._end, call))
        elif prefetch == "pre" and call.previous is not None:
            self._gather(call.previous)

    def _gather(self, call: Call) -> None:
        for bucket in call.buckets:
            self._traffic.gather(bucket, in_backward=True)

    def _end(self, call: Call) -> None:
        if call not in self._active:
            return
        self._active.remove(call)
        for bucket in call.buckets:
            bucket.users.discard(call)
            if not bucket.users:
                # An earlier call will bring the missing gradients, and one reduction can serve both.
                expects_more = self.awaited.get(bucket, call.order) < call.order and not call.is_recomputed
                if bucket.has_gradients() and (not expects_more or bucket.has_every_gradient()):
                    self._collect(bucket, self.syncs)
                self._traffic.free_if_idle(bucket)

    def _collect(self, bucket: Bucket, syncs: bool) -> None:
        if syncs:
            self._traffic.reduce(bucket)
        else:
            with outside_autograd():
                bucket.set_aside()
            self._has_pending = True

    def _finish(self) -> None:
        for bucket in self._engine.buckets:
            bucket.users -= {self, *self._active}
        self._active.clear()
        finisher, self._finisher = self._finisher and self._finisher(), None
        if self._is_full:
            self._pins_are_spent = not torch.is_grad_enabled()
        self._flush(finisher or self, self.syncs)
        self.passes += 1
        self.awaited.clear()
        self._warn_of_zeros()

    def _flush(self, sequence: object, syncs: bool) -> None:
        try:
            for bucket in reversed(self._engine.buckets):
                if bucket.has_gradients() or (syncs and bucket.pending is not None):
                    self._collect(bucket, syncs)
                self._traffic.free_if_idle(bucket)
        except BaseException:
            self._traffic.lockstep.abandon(sequence)
            raise
        self._has_pending = self._has_pending and not syncs
        self._traffic.lockstep.close(sequence, self._traffic)
        self._traffic.lanes.wait_for_reductions()
        self._traffic.lanes.wait_for_uploads()

    def _warn_of_zeros(self) -> None:
        unused = self._traffic.zeroed - self._traffic.reached
        self._traffic.zeroed, self._traffic.reached = set(), set()
        if unused and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"anyshard: this rank did not use {some_of(sorted(weight.name for weight in unused))}. A weight "
                "that no rank uses may get a zero gradient in place of none, so weight decay and momentum move it. "
                "Freeze it, or pass find_unused_parameters=True.",
                stacklevel=2,
            )

    def _on_whole_gradient(self, gradient: torch.Tensor) -> None:
        self.start()

    def _on_piece_gradient(self, weight: Weight, gradient: torch.Tensor | None) -> torch.Tensor | None:
        """A loss used the parameter outside any call, as CLIP does with its temperature."""
        if gradient is None or not backward_fills_every_leaf():
            return None
        if weight.is_split:
            raise ShardingError(
                f"The loss used {weight.name!r} outside the model's methods, where it is only this rank's piece. Use "
                "it in a method of the model (name a child's method in the methods option), or list it in exclude."
            )
        self.start()
        with outside_autograd():
            weight.bucket.add_pending(weight, gradient)
        self._has_pending = True
        return torch.zeros_like(gradient)
