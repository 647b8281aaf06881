"""Gradients that wait for a later reduction, as after `no_sync`, and what code sees of them meanwhile."""

from __future__ import annotations

import functools

from anyshard.runtime.collectives import Collectives
from anyshard.state import slices
from anyshard.state.global_weight import GlobalWeight, weight_of
from anyshard.state.sharded import ShardedState
from anyshard.versions.autograd import outside_autograd


class Accumulation:
    def __init__(self, sharded: ShardedState, collectives: Collectives) -> None:
        self._sharded, self._collectives, self._handles = sharded, collectives, collectives.handles
        self._weights = {param: weight_of(param) for param in sharded.params}
        #: Whether some handle has whole gradients of this rank's own.
        self.has_pending = False
        #: Those whose kept `.grad` must first get what waits.
        self._expecting: list[GlobalWeight] = []

    @property
    def owes_replicas(self) -> bool:
        """Whether a reader needs their mean first. In stock FSDP2 such gradients stay out of sight until a backward."""
        return self._collectives.awaits_replicas and not self._sharded.follows_fsdp2

    def hand_out(self, only_plain: bool = False) -> None:
        """What `no_sync` has left is this rank's own gradient, as under DDP."""
        self.stop_expecting()
        weights = {
            param: self._weights[param]
            for handle in self._handles
            for param in handle.params
            if param in handle.used and (not only_plain or self._weights[param].has_plain_gradient)
        }
        for param in (param for param in weights if param.is_sliced):
            raise slices.refuse(param, "So gradients cannot be used after no_sync(), until a backward outside it.")
        with outside_autograd():
            values = GlobalWeight.read_gradients(weights.values())
            for handle in self._handles:
                for param in handle.params:
                    if param in weights and handle.pending is not None:
                        own = handle.pending[param.slot.offset :][: param.slot.numel].view(param.shape)
                        copy = own.to(param.shard.device, param.shard.dtype, copy=True)
                        weights[param].add_own_gradient(copy, values)
                        handle.used.remove(param)
                        own.zero_()
                if not handle.used:
                    handle.pending = None
        self.has_pending = any(handle.pending is not None for handle in self._handles)

    def take_back(self) -> bool:
        """The next reduction averages those with the new ones. Returns whether there were any."""
        own = [param for param, weight in self._weights.items() if weight.has_own_gradient]
        if own:
            self.stop_expecting()
            with outside_autograd():
                for param in own:
                    handle = self._collectives.handle_of[param]
                    self._weights[param].take_own_gradient(functools.partial(handle.add_pending, param))
                    self.has_pending |= handle.pending is not None
            self._expect()
        return bool(own)

    def show(self) -> None:
        """After a pass, to those who have kept a gradient."""
        if (self.has_pending or self.owes_replicas) and not self._sharded.config.exposes_shards:
            self.hand_out(only_plain=True)  # nothing would tell when those are read
            self._expect()

    def _expect(self) -> None:
        waiting = (param for handle in self._handles for param in handle.used | handle.used_within)
        self._expecting = [self._weights[param] for param in waiting]
        for weight in self._expecting:
            weight.expect_own_gradient()

    def stop_expecting(self) -> None:
        while self._expecting:
            self._expecting.pop().stop_expecting_own_gradient()
