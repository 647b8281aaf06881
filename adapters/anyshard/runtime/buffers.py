"""DDP's rule for buffers: a forward of the wrapper starts from the first rank's, if the one before it has trained."""

from __future__ import annotations

import collections
import dataclasses
import time
from collections.abc import Sequence

import torch

from anyshard.errors import ShardingError
from anyshard.plan.ignored import own_names
from anyshard.ranks.referee import Marks, Urgency
from anyshard.ranks.rendezvous import Point
from anyshard.state.sharded import ShardedState
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.subclasses import local_of, outside_modes

_CALL = "The broadcast of the buffers before forward()"
#: What the first rank keeps on the host for late ranks, at most.
_MOST_BYTES_KEPT = 1 << 28
_SECONDS_BETWEEN_ASKING = 0.02


@dataclasses.dataclass
class _Stretch:
    """This rank's forwards since all ranks were last required to meet."""

    start: int
    forwards: int = 0
    broadcasts: int = 0
    #: Its first forward needed no broadcast.
    skips_first: bool = False
    #: On the first rank, what it had at the broadcasts that the others missed. None once there is no more room.
    kept: dict[int, list[torch.Tensor] | None] = dataclasses.field(default_factory=dict)
    bytes_kept: int = 0


class BufferSync:
    """As under DDP, the ranks' broadcasts pair up by their count, however late a rank is.

    Unlike under DDP, a rank may also run the model alone. The first rank never waits for long: it keeps a copy for
    the others to fetch. Another waits for it, until that is seen to need all ranks for something else.
    """

    def __init__(self, sharded: ShardedState, number: int) -> None:
        """`number` is the model's, among those of its ranks."""
        self._sharded = sharded
        self._is_due = True
        self._name = ("buffers", number)
        if sharded.synchronizer is not None:
            sharded.synchronizer.responders[self._name] = self
            sharded.topology.roll_call.barrier("ShardedModel()")  # so that none asks before the first can answer
        self._stretch = _Stretch(-1)

    @outside_modes
    def before_forward(self, syncs_gradients: bool) -> None:
        synchronizer = self._sharded.synchronizer
        if not self._sharded.broadcasts_buffers or self._sharded.topology.data.size == 1:
            return
        buffers = self._buffers() if self._is_due else []
        with outside_autograd():
            if synchronizer is None:
                self._broadcast(buffers)
            else:
                self._follow_first_rank(buffers, synchronizer)
        self._is_due = torch.is_grad_enabled() and syncs_gradients

    def _buffers(self) -> list[torch.Tensor]:
        root = self._sharded.root
        tables = (module._buffers for module in self._sharded.modules if module._buffers)
        found = list(dict.fromkeys(each for table in tables for each in table.values() if each is not None))
        if names := own_names(root):
            own = {buffer for name, buffer in root.named_buffers() if name in names}
            found = [each for each in found if each not in own]
        return [each for each in found if isinstance(each, GlobalTensor) or each.layout == torch.strided]

    def _follow_first_rank(self, buffers: list[torch.Tensor], synchronizer: Synchronizer) -> None:
        if self._stretch.start != synchronizer.last_required_round:
            self._stretch = _Stretch(synchronizer.last_required_round, skips_first=not buffers)
        stretch, deadline = self._stretch, time.monotonic() + synchronizer.timeout
        # The least urgent, so that no forward gives up on a rank that is only fetching its buffers.
        urgency = Urgency.REQUIRED if self._sharded.config.exposes_shards else Urgency.READ
        while buffers and not self._try_sharing(buffers, synchronizer, urgency):
            urgency = Urgency.TRAINING  # the first rank has not come this far, and may have a forward to make alone
            if time.monotonic() > deadline:
                raise ShardingError(
                    f"{_CALL} has waited {synchronizer.timeout:g} seconds for the first rank. To run the "
                    "model without it, call model.module, or pass broadcast_buffers=False."
                )
            time.sleep(_SECONDS_BETWEEN_ASKING)
        stretch.forwards += 1
        stretch.broadcasts += bool(buffers)

    def _try_sharing(self, buffers: list[torch.Tensor], synchronizer: Synchronizer, urgency: Urgency) -> bool:
        layout = [(tuple(each.shape), str(each.dtype)) for each in _memory_of(buffers)]
        if synchronizer.meet(Point(urgency, _CALL, self._stretch.broadcasts), key=layout):
            if not synchronizer.keys_agree:
                raise _refuse_other_shapes()
            self._broadcast(buffers)
            return True
        if self._sharded.topology.data.rank == 0:
            self._keep(buffers)
            return True
        return self._try_fetching(buffers, synchronizer)

    def _broadcast(self, buffers: Sequence[torch.Tensor]) -> None:
        topology, by_dtype = self._sharded.topology, collections.defaultdict(list)
        for buffer in _memory_of(buffers):
            by_dtype[buffer.dtype].append(buffer)
        with topology.watchdog.communicating:
            for members in by_dtype.values():
                flat = torch.cat([each.reshape(-1).to(topology.device) for each in members])
                topology.data.broadcast(flat, 0, topology.device)
                if topology.data.rank > 0:
                    for buffer, part in zip(members, flat.split([each.numel() for each in members])):
                        buffer.copy_(part.view(buffer.shape))

    def _keep(self, buffers: list[torch.Tensor]) -> None:
        stretch = self._stretch
        has_room = stretch.bytes_kept < _MOST_BYTES_KEPT
        stretch.kept[stretch.broadcasts] = _on_host(buffers) if has_room else None
        stretch.bytes_kept += sum(each.numel() * each.element_size() for each in _memory_of(buffers))

    def _try_fetching(self, buffers: list[torch.Tensor], synchronizer: Synchronizer) -> bool:
        stretch, first_rank = self._stretch, self._sharded.topology.data.ranks[:1]
        question = (stretch.start, stretch.broadcasts, stretch.forwards == 0, self._sharded.topology.watchdog.marks())
        ((has_come, firsts),) = synchronizer.ask(first_rank, self._name, *question)
        if not has_come:
            return False
        if firsts is None:
            raise ShardingError(
                f"{_CALL} finds this rank too many forwards behind the first, which no longer has its buffers of "
                "then. Call dist.barrier() where a rank may be late, or pass broadcast_buffers=False."
            )
        buffers = _memory_of(buffers)
        if [each.shape for each in firsts] != [each.shape for each in buffers]:
            raise _refuse_other_shapes()
        for buffer, first in zip(buffers, firsts):
            buffer.copy_(first)
        return True

    def answer(
        self, start: int, broadcast: int, is_first_forward: bool, marks: Marks
    ) -> tuple[bool, list[torch.Tensor] | None]:
        """On the first rank: whether it has come to that broadcast or never will, and its buffers for it."""
        # Read first: if it is stuck now, it has kept all that it is going to.
        is_stuck = self._sharded.topology.roll_call.is_stuck_without(marks)
        stretch = self._stretch
        is_current = stretch.start == start
        if is_current and broadcast in stretch.kept:
            return True, stretch.kept[broadcast]
        if is_stuck or (is_current and is_first_forward and stretch.skips_first):
            return True, _on_host(self._buffers())
        return False, None


def _on_host(buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    return [each.to("cpu", copy=True) for each in _memory_of(buffers)]


def _memory_of(buffers: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Through `.data`, since an earlier forward may have saved them for backward. One that is sharded has one value."""
    found = []
    for buffer in buffers:
        if not isinstance(buffer, GlobalTensor):
            found.append(local_of(buffer).data)
        elif (storage := buffer._anyshard_view.cell.storage).whole is not None and storage.label is None:
            found.append(buffer._anyshard_view.of(storage.whole).data)
    return found


def _refuse_other_shapes() -> ShardingError:
    return ShardingError(
        "The ranks' buffers have different shapes or dtypes, so they cannot follow the first rank's, as under DDP. "
        "Pass broadcast_buffers=False, or list them in ignore or the module's _ddp_params_and_buffers_to_ignore."
    )
