"""DDP's rule for buffers: a forward of the wrapper starts from the first rank's, if the one before it has trained."""

from __future__ import annotations

import collections
import threading
from collections.abc import Sequence

import torch

from anyshard.errors import ShardingError
from anyshard.plan.ignored import ignored_names
from anyshard.ranks.meetings import Point, Urgency
from anyshard.state.sharded import ShardedState
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions.autograd import outside_autograd

_CALL = "The broadcast of the buffers before forward()"
#: Between two meetings, the forwards for which the first rank keeps its buffers. Later ones find its newest.
_MOST_KEPT = 4


class BufferSync:
    """A rank that comes late, or alone, fetches what the first rank had at the start of the same forward."""

    def __init__(self, sharded: ShardedState, number: int) -> None:
        """`number` is the model's, among those of its ranks."""
        self._sharded, self.is_on = sharded, sharded.config.broadcast_buffers
        self._is_due = True
        self._name = ("buffers", number)
        if sharded.synchronizer is not None:
            sharded.synchronizer.responders[self._name] = self
        self._lock = threading.Lock()
        #: Since the meeting of that round: how many forwards were without the others, and what they started from.
        self._round, self._lone_forwards = -1, 0
        self._kept: list[list[torch.Tensor]] = []

    def before_forward(self, urgency: Urgency, syncs_gradients: bool) -> None:
        if not self.is_on or self._sharded.topology.everyone.size == 1:
            return
        if self._is_due and (buffers := self._buffers()):
            with outside_autograd():
                self._is_due = not self._share(buffers, urgency)
        else:
            self._is_due = False
        self._is_due |= torch.is_grad_enabled() and syncs_gradients

    def _buffers(self) -> list[torch.Tensor]:
        root = self._sharded.root
        if names := ignored_names(root):
            found = [buffer for name, buffer in root.named_buffers() if name not in names]
        else:  # which is quicker with no names
            tables = (module._buffers for module in self._sharded.modules if module._buffers)
            found = list(dict.fromkeys(each for table in tables for each in table.values() if each is not None))
        # Through `.data`, since an earlier forward may have saved them for backward.
        return [each.data for each in found if not isinstance(each, GlobalTensor) and each.layout == torch.strided]

    def _share(self, buffers: list[torch.Tensor], urgency: Urgency) -> bool:
        """Whether all ranks took part."""
        synchronizer = self._sharded.synchronizer
        if synchronizer is not None:
            layout = [(tuple(each.shape), str(each.dtype)) for each in buffers]
            if not synchronizer.meet(Point(urgency, _CALL), key=layout):
                self._share_alone(buffers, synchronizer)
                return False
            if not synchronizer.keys_agree:
                raise _refuse_other_shapes()
        self._broadcast(buffers)
        return True

    def _broadcast(self, buffers: Sequence[torch.Tensor]) -> None:
        topology, by_dtype = self._sharded.topology, collections.defaultdict(list)
        for buffer in buffers:
            by_dtype[buffer.dtype].append(buffer)
        with topology.watchdog.communicating:
            for members in by_dtype.values():
                flat = torch.cat([each.reshape(-1).to(topology.device) for each in members])
                topology.everyone.broadcast(flat, 0, topology.device)
                if topology.everyone.rank > 0:
                    for buffer, part in zip(members, flat.split([each.numel() for each in members])):
                        buffer.copy_(part.view(buffer.shape))

    def _share_alone(self, buffers: list[torch.Tensor], synchronizer: Synchronizer) -> None:
        team = self._sharded.topology.everyone
        with self._lock:
            if self._round != synchronizer.round:
                self._round, self._lone_forwards, self._kept = synchronizer.round, 0, []
            position, self._lone_forwards = self._lone_forwards, self._lone_forwards + 1
            if team.rank == 0 and position < _MOST_KEPT:
                self._kept.append(_on_host(buffers))
        if team.rank > 0:
            (firsts,) = synchronizer.ask(team.ranks[:1], self._name, self._round, position)
            if [each.shape for each in firsts] != [each.shape for each in buffers]:
                raise _refuse_other_shapes()
            for buffer, first in zip(buffers, firsts):
                buffer.copy_(first)

    def answer(self, wanted_round: int, position: int) -> list[torch.Tensor]:
        """On the first rank: its buffers at the start of that forward."""
        with self._lock:
            if self._round == wanted_round and position < len(self._kept):
                return self._kept[position]
            return _on_host(self._buffers())


def _on_host(buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [each.to("cpu", copy=True) for each in buffers]


def _refuse_other_shapes() -> ShardingError:
    return ShardingError(
        "The ranks' buffers have different shapes or dtypes, so they cannot follow the first rank's, as under DDP. "
        "Pass broadcast_buffers=False, or list them in the module's _ddp_params_and_buffers_to_ignore."
    )
