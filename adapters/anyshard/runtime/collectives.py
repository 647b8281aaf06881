"""Has the backend gather, free and reduce each flat parameter, in step with the other ranks."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch

from anyshard import tracing
from anyshard.errors import ShardingError
from anyshard.runtime.handle import Handle, Residence
from anyshard.runtime.hooked import HookedHandle
from anyshard.runtime.order import order_of
from anyshard.runtime.participants import Participants
from anyshard.runtime.peers import GradientCheck, InputCheck
from anyshard.runtime.slice_check import SliceCheck
from anyshard.runtime.streams import CpuStreams, CudaStreams
from anyshard.runtime.unused import Usage
from anyshard.state.global_weight import weight_of
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.versions import gloo
from anyshard.versions.autograd import outside_autograd

_MOST_LINGERING = 3
# What a rank may wish of a flat parameter.
_GATHER, _REDUCE = _WISHES = range(2)


class Collectives:
    def __init__(self, sharded: ShardedState) -> None:
        topology, config = sharded.topology, sharded.config
        self._sharded, self.topology = sharded, topology
        self.handles = [
            (HookedHandle if group.layout.has_hooks else Handle)(sharded, index, group)
            for index, group in enumerate(sharded.groups)
        ]
        self.handle_of = {param: handle for handle in self.handles for param in handle.params}
        on_gpu = topology.device.type == "cuda"
        self.streams = (
            CudaStreams(topology.device, config.limit_all_gathers) if on_gpu else CpuStreams(self._communicating)
        )
        self.order = order_of(topology)
        self.number = self.order.enrol(self, always_votes=config.find_unused_parameters)
        self._lingering: dict[Handle, None] = {}
        #: Those of whose buffers other code may still have views.
        self._followed: dict[Handle, None] = {}
        self.usage = Usage()
        #: Whether reductions stay within the shard groups for now, and whether any has so far.
        self.stays_within = self.awaits_replicas = False
        has_peers = topology.data.size < topology.everyone.size
        is_trusted = config.trust_mesh or sharded.follows_fsdp2
        is_in_doubt = not is_trusted and any(param.is_sliced for param in sharded.params)
        self._gradient_check = GradientCheck() if has_peers else None
        self._input_check = InputCheck(sharded) if has_peers and is_in_doubt else None
        self._slice_check = SliceCheck(sharded) if is_in_doubt else None
        #: The wish that ends a backward pass.
        self._last_wish = 2 * len(_WISHES) * len(self.handles)

    def unshard(self, handle: Handle, in_backward: bool = False) -> None:
        """Forward needs the newest weights. Backward takes those that it finds."""
        is_alone = self.order.participants is Participants.ALONE and handle.is_spread
        is_usable = handle.is_unsharded and (is_alone or not handle.is_fetched)
        if is_usable and (in_backward or handle.suits_forward(self._sharded.version)):
            if handle.residence is Residence.IDLE:
                handle.resume()
            return
        if is_alone:
            self._unshard(handle, is_alone)
        elif handle.layout.shard_size == 1 or self.order.take_turn(self._wish(handle, in_backward, _GATHER), self):
            self._unshard(handle)

    def wait_for(self, handle: Handle) -> None:
        """Call before computing with an unsharded handle, and before freeing it."""
        if handle.ready is not None:
            try:
                with self._communicating("gather", handle):
                    self.streams.wait_for(handle)
            finally:
                handle.ready = None
        if handle.is_arriving:
            handle.arrive()

    def reshard_if_idle(self, handle: Handle, even_budgeted: bool = False) -> None:
        if handle.is_unsharded and not handle.users:
            self.wait_for(handle)
            self._lingering.pop(handle, None)
            stays = handle.is_resident and not (even_budgeted or handle.is_fetched)
            with outside_autograd():
                if stays:
                    self._suspend(handle)
                else:
                    self._reshard(handle)

    def free_unused_buffers(self) -> None:
        """Those that were held for views which have gone since."""
        for handle in list(self._followed) if self._followed else ():
            if not handle.is_followed or not handle.buffer.other_users():
                del self._followed[handle]
                with outside_autograd():
                    if handle.is_followed:
                        handle.forget_views()
                    self.streams.free_held(handle)

    def _suspend(self, handle: Handle) -> None:
        handle.suspend()
        if handle.is_followed:
            self._followed[handle] = None

    def linger(self, handle: Handle) -> None:
        """It stays for the rest of its group. That may never run, so only a few can wait."""
        self._lingering[handle] = self._lingering.pop(handle, None)
        if len(self._lingering) <= _MOST_LINGERING:
            return
        units = list(dict.fromkeys(each.unit for each in self._lingering))
        for oldest in [each for each in self._lingering if each.unit in units[:-_MOST_LINGERING]]:
            del self._lingering[oldest]
            self.reshard_if_idle(oldest)

    def find_buffers(self) -> None:
        """A rank that fetches weights alone must put them where the backend will, and one gather shows where."""
        for handle in self.handles:
            self._unshard(handle)
            self.reshard_if_idle(handle, even_budgeted=True)

    def reduce(self, handle: Handle) -> None:
        if self.order.participants is Participants.ALONE:
            raise ShardingError(f"Only this rank has gradients for {handle.label}. Call backward() on every rank.")
        if not handle.holder.reduces_ungathered or handle.is_fetched:
            self.unshard(handle, in_backward=True)
        self._lingering.pop(handle, None)
        if self.order.take_turn(self._wish(handle, True, _REDUCE), self):
            self._reduce(handle, is_mine=True)
        if handle.users:
            self.unshard(handle, in_backward=True)
            self.wait_for(handle)
        self.reshard_if_idle(handle)

    def drop_unused_gradients(self) -> None:
        """After the last reduction of a pass."""
        if self.usage.has_reductions and self.order.take_turn(self._last_wish, self):
            self._drop_unused_gradients()

    def note_inputs(self, method: str, inputs: object) -> None:
        """At the start of a call that backward may follow."""
        if self._slice_check is not None and any(handle.is_trainable for handle in self.handles):
            self._slice_check.note_inputs(inputs)
            if self._input_check is not None:
                self._input_check.note_inputs(method, inputs)

    def check_mesh(self) -> None:
        """On all ranks, after a backward that has averaged."""
        if self._slice_check is not None:
            self._slice_check.finish()
            if self._input_check is not None:
                self._input_check.finish(may_differ=self._slice_check.peers_have_parts)

    def _drop_unused_gradients(self) -> None:
        usage, self.usage = self.usage, Usage()
        unused = usage.find_unused(self.topology.roll_call)
        if unused:
            self.streams.wait_for_reductions()
        for param in unused:
            weight_of(param).write_gradient(None)

    def _unshard(self, handle: Handle, is_alone: bool = False) -> None:
        if self._sharded.is_parked:
            raise self._sharded.refuse_while_parked()
        with self._communicating("gather", handle):
            if handle.is_unsharded:
                self._keep_edits(handle)
                self._reshard(handle)
            has_views = handle.prepare_refill()
            with self._traced("gather", handle):
                if is_alone:
                    handle.fetch()
                else:
                    self.streams.unshard(handle)
        handle.version = self._sharded.version
        if has_views:
            self.wait_for(handle)

    def _reshard(self, handle: Handle) -> None:
        self._suspend(handle)
        with tracing.label("free", handle.label):
            if handle.is_fetched:
                handle.reshard()
            else:
                self.streams.reshard(handle)

    def _traced(self, action: str, handle: Handle) -> contextlib.AbstractContextManager[None]:
        layout = handle.layout
        tracing.LOG.debug("%s %s: %d elements in %d shards", action, handle.label, layout.length, layout.shard_size)
        return tracing.label(action, handle.label)

    def _reduce(self, handle: Handle, is_mine: bool) -> None:
        with self._communicating("reduce", handle), self._traced("reduce", handle):
            self._keep_edits(handle)
            gradients, used = handle.take_gradients(self.streams.gradient_buffer(handle), is_mine)
            if self._gradient_check is not None:
                self._gradient_check.before_reduction(handle, gradients[0])
            receivers = self._prepare_replicas(handle, used)
            if not handle.is_resident:
                self._suspend(handle)
                handle.move_to(Residence.SHARDED)  # the backend frees it
            self.streams.reduce(handle, gradients, receivers)

    def _prepare_replicas(self, handle: Handle, used: set[ShardedParam]) -> list[ShardedParam]:
        """Returns the parameters that get a gradient from this reduction."""
        replicas, holders = handle.holder.replicas, handle.params[0].topology.holders
        if replicas is not None and replicas.team.size > 1:
            replicas.waits = self.stays_within
            if self.stays_within:
                handle.used_within |= used
                self.awaits_replicas = True
                return []
            used, handle.used_within = used | handle.used_within, set()
        if handle.layout.shard_size < holders.size and self.topology.device.type == "cpu":
            # gloo's own all-reduce follows, which would pair up with any other.
            gloo.exchange(torch.zeros(1, device="cpu"), holders.group, f"line up {self.number} {handle.index}")
        return self.usage.note_reduction(handle, used)

    def _keep_edits(self, handle: Handle) -> None:
        self.wait_for(handle)
        if handle.users:  # a call that is still running
            handle.keep_edits()

    def join_collective(self, wish: int, is_mine: bool) -> None:
        """Join in a collective that some ranks need. Backends skip a gather that they have, so all start afresh."""
        if wish == self._last_wish:
            self._drop_unused_gradients()
            return
        handle, action = self._meaning(wish)
        stays = is_mine or handle.residence in (Residence.UNSHARDED, Residence.FETCHED)  # not an idle one
        self._unshard(handle)
        if action == _REDUCE:
            self._reduce(handle, is_mine)
            # This model's part of the pass may be over, while another's goes on.
            self.streams.wait_for_reductions()
            for param in handle.params:
                weight_of(param).take_in_gradient()
            self._unshard(handle)
        self.wait_for(handle)
        if not stays:
            self.reshard_if_idle(handle)

    # Wishes rise along a step, so that ranks that are behind go first and catch up.
    def _wish(self, handle: Handle, in_backward: bool, action: int) -> int:
        return len(_WISHES) * (2 * len(self.handles) - 1 - handle.index if in_backward else handle.index) + action

    def _meaning(self, wish: int) -> tuple[Handle, int]:
        position, action = divmod(wish, len(_WISHES))
        return self.handles[min(position, 2 * len(self.handles) - 1 - position)], action

    def describe(self, wish: int) -> str:
        if wish == self._last_wish:
            return "end the backward pass"
        handle, action = self._meaning(wish)
        if action == _REDUCE:
            return f"reduce the gradients of {handle.label}"
        return f"gather {handle.label} for {'forward' if wish < len(_WISHES) * len(self.handles) else 'backward'}"

    @contextlib.contextmanager
    def _communicating(self, action: str, handle: Handle) -> Iterator[None]:
        watchdog, token = self.topology.watchdog, gloo.purpose.set(f"{action} {self.number} {handle.index}")
        try:
            with outside_autograd(), watchdog.communicating:
                yield
        except BaseException as error:
            if isinstance(error, RuntimeError):
                self.topology.everyone.explain(error, f"{action} {handle.label}")
            if self.order.participants is not Participants.ALONE and not isinstance(error, ShardingError):
                watchdog.record_failure(f"the call to {action} {handle.label}", error)
            raise
        finally:
            gloo.purpose.reset(token)
