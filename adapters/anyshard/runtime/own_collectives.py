"""A forward may have collectives of its own, as under sequence, tensor or expert parallelism.

Where not all ranks are known to run it, each such collective first waits on the side channel for the ranks of its
group. So one that they never come to is an error, and cannot hang or pair up with another.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Hashable, Mapping
from typing import Any

from anyshard.errors import ShardingError, name_ranks
from anyshard.ranks.referee import Attendance, Urgency
from anyshard.ranks.rendezvous import Point
from anyshard.state.sharded import ShardedState
from anyshard.versions import counting
from anyshard.versions.collective_calls import before_each_collective

_NAME = "own collectives"
_SECONDS_BETWEEN_ASKING = 1.0


class OwnCollectives:
    def __init__(self, sharded: ShardedState, number: int) -> None:
        """`number` is the model's, among those of its ranks."""
        self._sharded, self._name = sharded, (_NAME, number)
        self._places = {rank: place for place, rank in enumerate(sharded.topology.everyone.ranks)}
        #: How many it has seen.
        self.count = 0
        if sharded.synchronizer is not None:
            sharded.synchronizer.responders[self._name] = self

    def watching(self, call: str, key: Hashable) -> contextlib.AbstractContextManager[object]:
        """Ranks pair up only within equal calls."""
        if self._sharded.synchronizer is None or len(self._places) == 1:
            return contextlib.nullcontext()
        return before_each_collective(lambda ranks: self._wait_for(ranks, call, key))

    def _wait_for(self, ranks: tuple[int, ...], call: str, key: Hashable) -> None:
        roll_call, synchronizer = self._sharded.topology.roll_call, self._sharded.synchronizer
        assert roll_call.rendezvous is not None
        assert synchronizer is not None
        others = [rank for rank in ranks if rank in self._places and self._places[rank] != roll_call.rank]
        if not others:
            return
        self.count += 1
        members = sum(1 << self._places[rank] for rank in ranks if rank in self._places)
        point, deadline = (
            Point(Urgency.AMONG_SOME, f"a collective in {call}", (members, key)),
            time.monotonic() + roll_call.timeout,
        )
        while (outcome := roll_call.rendezvous.meet_some(point, _SECONDS_BETWEEN_ASKING)) is not Attendance.TOGETHER:
            answers = synchronizer.ask(others, self._name, counting.read_named())
            if outcome is not Attendance.ABSENT or any(answers) or time.monotonic() > deadline:
                raise ShardingError(
                    f"{call} has a collective of its own, which needs {name_ranks(others)} too, so this rank cannot "
                    "run it alone. Call the model on every rank of that group."
                )

    def answer(self, counts: Mapping[str, int]) -> bool:
        """Whether this rank is waiting for one that has begun that many collectives on each group."""
        rendezvous: Any = self._sharded.topology.roll_call.rendezvous
        is_further = any(count > counts[name] for name, count in counting.read_named(counts).items())
        return is_further or ((point := rendezvous.point) is not None and point.urgency >= Urgency.REQUIRED)
