"""What a rank has done that all ranks must do, and what it means if its neighbour's trail is another."""

from __future__ import annotations

import collections
from typing import NamedTuple

#: The seconds without progress after which a sign of deadlock counts.
STALL = 2.0
FAILS = "fail"

_REPAIR = (
    "All ranks must make the same forward passes, backward passes and optimizer steps. To skip a batch, agree on it "
    "with dist.all_reduce, and skip it on all. After an error inside the model on only some ranks, restart from the "
    "last save. If ranks run different units, pass find_unused_parameters=True."
)


class Event(NamedTuple):
    action: str
    #: How many collectives the process group had started before it. None if it is no collective itself.
    started: float | None


class Progress(NamedTuple):
    rank: int
    #: The collectives that it has started on the process group, the user's own included.
    started: float = 0
    #: The seconds since it last did anything that can be seen from here.
    idle: float = 0
    #: A call in which it waits for the others.
    call: str | None = None
    is_communicating: bool = False
    #: The number of events before the last error in a forward, and that error.
    mishap: tuple[int, str] = (-1, "")
    #: The error of a call that the others did not make, if it has done nothing since.
    refusal: str | None = None
    has_ended: bool = False


class Trails:
    """If each rank's trail is that of the rank before it, all are the same."""

    def __init__(self) -> None:
        #: What is left of each, after the start that they have in common.
        self.mine: collections.deque[Event] = collections.deque()
        self.theirs: collections.deque[Event] = collections.deque()
        self._common = 0

    def conflict(self, me: Progress, other: Progress) -> str | None:
        """Why the ranks can never be in step again."""
        while self.mine and self.theirs and self.mine[0].action == self.theirs[0].action:
            self.mine.popleft()
            self.theirs.popleft()
            self._common += 1
        if self.mine and self.theirs:
            return self._out_of_step(
                me, f"went on to {self.mine[0].action}", other, f"went on to {self.theirs[0].action}"
            )
        if self.mine and self.mine[0].action.startswith(FAILS) and other.is_communicating and other.idle >= STALL:
            return self._out_of_step(me, f"went on to {self.mine[0].action}", other, "did not")
        action, started = _first_collective(self.mine)
        if started is not None and other.refusal is not None:
            return f"Rank {me.rank} waits to {action}, and rank {other.rank} has failed with: {other.refusal}"
        if started is not None and other.has_ended:
            return out_of_step(f"the script has ended on rank {other.rank}, which rank {me.rank} needs to {action}.")
        if started is not None and other.started > started and other.idle >= STALL:
            return self._out_of_step(me, f"went on to {action}", other, "called torch.distributed")
        return None

    @property
    def is_ahead(self) -> bool:
        return _first_collective(self.mine).started is not None

    def obstacle(self, me: Progress, other: Progress) -> str:
        """Why the other rank will not come to the call in which this one waits, or nothing."""
        if me.idle < STALL:
            return ""
        action, started = _first_collective(self.theirs)
        if started is not None:
            return f" Rank {other.rank} went on to {action}.{self._mishaps(me, other)}"
        if other.started > me.started and other.idle >= STALL and other.call is None:
            return f" Rank {other.rank} is in a call of torch.distributed.{self._mishaps(me, other)}"
        return ""

    def _out_of_step(self, me: Progress, mine: str, other: Progress, theirs: str) -> str:
        (first, did), (second, done) = sorted([(me.rank, mine), (other.rank, theirs)])
        return out_of_step(f"rank {first} {did}, where rank {second} {done}.{self._mishaps(me, other)}")

    def _mishaps(self, *ranks: Progress) -> str:
        recent = (each for each in ranks if each.mishap[0] >= self._common)
        return "".join(f" Before that, rank {each.rank} had {each.mishap[1]}." for each in recent)


def out_of_step(cause: str) -> str:
    return f"The ranks are out of step: {cause} {_REPAIR}"


def _first_collective(events: collections.deque[Event]) -> Event:
    return next((event for event in events if event.started is not None), Event("", None))
