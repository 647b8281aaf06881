"""Decides, on the first rank, which of the waiting ranks go on.

If all are at one point, they go on together. Those that can manage alone are let go only on evidence that the others
are not coming: one waits for all at another point, or has gone further than they have, or all wait somewhere.
"""

from __future__ import annotations

import dataclasses
import enum
import pickle
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from anyshard.ranks.tree import count_of


class Urgency(enum.IntEnum):
    READ = 0
    EVALUATION = 1
    #: It waits as long as most ranks do.
    TRAINING = 2
    #: It needs some ranks, whose bits are the first item of its key.
    AMONG_SOME = 3
    REQUIRED = 4
    EXIT = 5


class Wish(enum.IntEnum):
    STAY = 0
    #: It has had a signal, and the others may be about to. Until they have, their being elsewhere proves nothing.
    GRACE = 1
    #: It has waited as long as acting alone would take.
    TIRED = 2
    #: Its time is up, and so is that of all at its point.
    GIVE_UP = 3
    #: It alone must leave, for a signal or an exception.
    LEAVE = 4


class Attendance(enum.IntEnum):
    #: All ranks are at one point.
    TOGETHER = 0
    #: Others are elsewhere, so this rank manages alone.
    APART = 1
    #: All ranks wait, at different points, and none can manage alone.
    DIFFER = 2
    #: The wait for the others has run out.
    ABSENT = 3
    LEFT = 4
    #: Those that need each other are at one point.
    ENOUGH = 5


#: How far a rank has come: the length of its trail, and the collectives that it has begun on each process group.
Marks = Mapping[str, int]


class Arrival(NamedTuple):
    """It is pickled as a plain tuple with plain ints, which is much quicker."""

    urgency: int
    call: str
    key: Any
    wish: int
    is_midway: bool
    marks: Marks
    #: The signals that its script handles.
    signals: tuple[int, ...]
    is_warned: bool
    trail: int
    report: Any


#: The ranks that have made each pickled arrival. In a usual step they are all equal.
Waiting = dict[bytes, int]


class Verdict(NamedTuple):
    ranks: int
    outcome: Attendance
    waiting: Waiting


@dataclasses.dataclass
class _Party:
    """The ranks at one point."""

    ranks: int = 0
    urgency: int = Urgency.EXIT
    wishes: set[int] = dataclasses.field(default_factory=set)
    marks: list[Marks] = dataclasses.field(default_factory=list)


def arrivals_in(waiting: Waiting) -> Iterator[tuple[Arrival, int]]:
    return ((Arrival(*pickle.loads(arrival)), ranks) for arrival, ranks in waiting.items())


class Referee:
    def __init__(self, size: int) -> None:
        self._size, self._everyone = size, (1 << size) - 1
        #: Those that a wait has run out for, and that have not come anywhere since.
        self._overdue = 0
        #: Marks that have differed between ranks at one point. gloo counts sends among the collectives.
        self._uneven: set[str] = set()

    def judge(self, waiting: Waiting, present: int, furthest: Marks) -> Verdict | None:
        """The next ranks to go on, if any."""
        self._overdue &= ~present
        is_full = present == self._everyone
        if is_full and len(waiting) == 1:
            return Verdict(present, Attendance.TOGETHER, waiting)
        by_point: dict[tuple[str, Any], _Party] = {}
        for arrival, ranks in arrivals_in(waiting):
            if arrival.wish == Wish.LEAVE:
                return Verdict(ranks, Attendance.LEFT, {})
            party = by_point.setdefault((arrival.call, arrival.key), _Party())
            party.ranks |= ranks
            party.urgency = min(party.urgency, arrival.urgency)
            party.wishes.add(arrival.wish)
            party.marks.append(arrival.marks)
        parties = list(by_point.values())
        if is_full and len(parties) == 1:
            first: dict[str, int] = {}
            counts = [each for marks in parties[0].marks for each in marks.items()]
            self._uneven |= {name for name, count in counts if first.setdefault(name, count) != count}
            return Verdict(present, Attendance.TOGETHER, waiting)
        for (_, key), party in by_point.items():
            if party.urgency == Urgency.AMONG_SOME and party.ranks == key[0]:
                return Verdict(party.ranks, Attendance.ENOUGH, {})
        for party in parties:
            if self._has_given_up(party):
                if party.urgency < Urgency.REQUIRED:
                    self._overdue = self._everyone & ~present
                return Verdict(party.ranks, Attendance.ABSENT, waiting)
        if lone := self._first_to_act_alone(parties, is_full, furthest):
            return Verdict(lone.ranks, Attendance.APART, {})
        if is_full and not any(Wish.GRACE in party.wishes for party in parties):
            stuck = sum(party.ranks for party in parties if party.urgency < Urgency.EXIT)
            return Verdict(stuck, Attendance.DIFFER, waiting)
        return None

    def _has_given_up(self, party: _Party) -> bool:
        are_most_training = party.urgency == Urgency.TRAINING and 2 * count_of(party.ranks) > self._size
        return Wish.GIVE_UP in party.wishes or (Wish.TIRED in party.wishes and not are_most_training)

    def _first_to_act_alone(self, parties: list[_Party], is_full: bool, furthest: Marks) -> _Party | None:
        has_grace = any(Wish.GRACE in party.wishes for party in parties)
        most_urgent = Urgency.READ if has_grace else Urgency.TRAINING
        able = [party for party in parties if party.urgency <= most_urgent and Wish.GRACE not in party.wishes]
        able.sort(key=lambda party: (party.urgency, count_of(party.ranks), party.ranks))
        is_one_stuck = any(party.urgency >= Urgency.AMONG_SOME or Wish.GRACE in party.wishes for party in parties)
        for party in able:
            if is_full or is_one_stuck or self._overdue or self._is_behind(party, furthest):
                return party
        return None

    def _is_behind(self, party: _Party, furthest: Marks) -> bool:
        return any(
            count < furthest.get(name, 0) and name not in self._uneven
            for marks in party.marks
            for name, count in marks.items()
        )
