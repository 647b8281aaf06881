"""Scalars on a GPU that all ranks must share, and for whose values a step must not wait.

A clipping factor, a loss scale or a learning rate that differed between the ranks would make DDP's replicas drift
apart, and here would mix their values. Each is copied to the host in the background, and compared at a later meeting.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.tensors.expressions import checksum

#: The round in which it was used, how many came before it in that round, and the call.
Key = tuple[int, int, str]
Values = dict[Key, Any]
# Those that some rank never reports, since it did not make that call, are forgotten in the end.
_MOST_UNMATCHED = 4096


def is_gpu_scalar(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_cuda and not value.dim()


class AssumedEqual:
    def __init__(self) -> None:
        self._copies: collections.deque[tuple[Key, torch.Tensor, Any]] = collections.deque()
        self._round = self._count = -1
        self._last: tuple[weakref.ref[torch.Tensor], int] | None = None
        self._first_values: collections.OrderedDict[Key, Any] = collections.OrderedDict()

    def note(self, scalar: torch.Tensor, meeting_round: int, call: str) -> None:
        if self._last is not None and self._last[0]() is scalar and self._last[1] == scalar._version:
            return
        self._last = weakref.ref(scalar), scalar._version
        self._round, self._count = meeting_round, self._count + 1 if meeting_round == self._round else 0
        copy = torch.empty(scalar.shape, dtype=scalar.dtype, device="cpu", pin_memory=True)
        copy.copy_(scalar.detach(), non_blocking=True)
        arrived = torch.cuda.current_stream(scalar.device).record_event()
        self._copies.append(((meeting_round, self._count, call), copy, arrived))

    def wait(self) -> None:
        """So that the next meeting compares all of them."""
        for _, _, arrived in self._copies:
            if not arrived.query():
                arrived.synchronize()

    def arrived(self) -> Values:
        return {key: checksum(copy) for key, copy, arrived in self._copies if arrived.query()}

    def compare(self, own: Values, reports: Sequence[Values]) -> ShardingError | None:
        """All ranks have the same reports, and so find the same."""
        self._copies = collections.deque(each for each in self._copies if each[0] not in own)
        differing = [
            key
            for report in reports
            for key, value in report.items()
            if self._first_values.setdefault(key, value) != value
        ]
        while len(self._first_values) > _MOST_UNMATCHED:
            self._first_values.popitem(last=False)
        if not differing:
            return None
        return ShardingError(
            f"An earlier {min(differing)[2]} was given a scalar on the GPU that differs between the ranks, so the "
            "weights or gradients have been wrong since. Compute it from values that all ranks share, or all_reduce it."
        )
