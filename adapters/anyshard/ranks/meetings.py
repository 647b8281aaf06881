"""Finds out whether all ranks are at the same point, without requiring that they are.

Each rank tells the first where it is. If all are at one point, they go on together. Otherwise those that can manage
alone are let go, the least urgent first.
"""

from __future__ import annotations

import collections
import enum
import math
import pickle
import threading
import time
from typing import Any, NamedTuple

from anyshard.errors import ShardingError, name_ranks
from anyshard.ranks.channel import Channel
from anyshard.ranks.watchdog import MOST_ASKED, Wait, Watchdog
from anyshard.tracing import LOG

#: The longest that a rank waits for the others, where it could manage alone.
PATIENCE = 2.0
# After waiting in vain, it spends at most this share of its time on waiting again.
_SHARE_FOR_WAITING = 0.1
# Past the timeout, the seconds in which the first rank must answer.
_FOR_THE_REFEREE = 10.0


class Urgency(enum.IntEnum):
    READ = 0
    EVALUATION = 1
    #: It waits as long as most ranks do.
    TRAINING = 2
    REQUIRED = 3
    EXIT = 4


class Point(NamedTuple):
    urgency: int
    #: For messages.
    call: str
    key: Any = None


class _Attendance(enum.Enum):
    #: All ranks are at one point.
    TOGETHER = "together"
    #: Others are elsewhere, so this rank manages alone.
    APART = "apart"
    #: All ranks wait, at different points, and none can manage alone.
    DIFFER = "differ"
    #: The wait for the others has run out.
    ABSENT = "absent"


#: With `TOGETHER`, how many ranks gave each pickled report. With `DIFFER` and `ABSENT`, where the ranks are.
_Verdict = tuple[_Attendance, Any]


class _Referee:
    """On the first rank. It hears where each rank waits, and sends the verdicts."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._lock = channel, threading.RLock()
        self._waiting: dict[int, tuple[Point, bytes]] = {}
        self._at: dict[Point, list[int]] = collections.defaultdict(list)
        channel.handlers.update(arrive=self._arrive, withdraw=self._withdraw)

    def _arrive(self, rank: int, arrival: tuple[Point, bytes]) -> None:
        with self._lock:
            self._waiting[rank] = arrival
            self._at[arrival[0]].append(rank)
            is_full = len(self._waiting) == self._channel.size
            optional = [point for point in self._at if point.urgency < Urgency.REQUIRED]
            if is_full and len(self._at) == 1:
                counts = dict(collections.Counter(report for _, report in self._waiting.values()))
                self._release(arrival[0], (_Attendance.TOGETHER, counts))
            elif optional and len(optional) < len(self._at):  # some rank will not move until all have come
                for point in optional:
                    self._release(point, (_Attendance.APART, None))
            elif is_full and optional:
                least = min(optional, key=lambda point: (point.urgency, len(self._at[point]), min(self._at[point])))
                self._release(least, (_Attendance.APART, None))
            elif is_full:
                verdict = (_Attendance.DIFFER, self._whereabouts())
                for point in [point for point in self._at if point.urgency < Urgency.EXIT]:
                    self._release(point, verdict)

    def _withdraw(self, rank: int, insists: bool) -> None:
        with self._lock:
            if rank not in self._waiting:  # its verdict is on the way
                return
            point = self._waiting[rank][0]
            are_most_training = point.urgency == Urgency.TRAINING and 2 * len(self._at[point]) > self._channel.size
            if insists or not are_most_training:
                self._release(point, (_Attendance.ABSENT, self._whereabouts()))

    def _release(self, point: Point, verdict: _Verdict) -> None:
        outcome, details = verdict
        for rank in sorted(self._at.pop(point), reverse=True):  # itself last, or it would delay the others
            del self._waiting[rank]
            self._channel.send(rank, "verdict", (outcome.value, details))  # a pickled enum is much longer

    def _whereabouts(self) -> tuple[str, list[int]]:
        """Where the ranks wait, and a few of those that do not."""
        ranks = self._channel.ranks
        places = [f"{name_ranks(ranks[each] for each in at)} at {point.call}" for point, at in self._at.items()]
        missing = [rank for index, rank in enumerate(ranks) if index not in self._waiting]
        if missing:
            places.append(f"{name_ranks(missing)} elsewhere")
        return "; ".join(places), missing[:MOST_ASKED]


class Meetings:
    def __init__(self, watchdog: Watchdog, channel: Channel, timeout: float) -> None:
        self._watchdog, self._channel, self.timeout = watchdog, channel, timeout
        self._referee = _Referee(channel) if channel.rank == 0 else None
        self._answered = threading.Event()
        self._verdict: _Verdict = (_Attendance.APART, None)
        self._last_in_vain = -math.inf
        channel.handlers["verdict"] = self._hear
        channel.handlers["stop"] = self._on_stop

    def _on_stop(self, peer: int, _: object) -> None:
        """All have met at the end of the script. This message may overtake the verdict that says so."""
        self._hear(peer, (_Attendance.TOGETHER.value, {pickle.dumps((0, None)): 1}))

    def _hear(self, peer: int, verdict: tuple[str, Any]) -> None:
        outcome, details = verdict
        self._verdict = _Attendance(outcome), details
        self._answered.set()

    def meet(self, point: Point, report: Any = None) -> list[Any] | None:
        """The ranks' reports in no order, or only one if they are equal. None if this rank must manage alone."""
        with self._watchdog.waiting(point.call, is_meeting=True, needs_all=point.urgency >= Urgency.REQUIRED) as wait:
            outcome, details = self._attend(point, (self._watchdog.digest, report), wait)
        LOG.debug("meeting at %s: %s", point.call, outcome.value)
        if outcome is _Attendance.TOGETHER:
            digests, reports = zip(*map(pickle.loads, details))
            if len(set(digests)) > 1:
                raise self._watchdog.refuse_other_trails(point.call)
            self._watchdog.note_refusal(None)
            counts = details.values() if len(details) > 1 else [1]
            return [report for report, count in zip(reports, counts) for _ in range(count)]
        if outcome is _Attendance.ABSENT:
            self._last_in_vain = time.monotonic()
        if point.urgency >= Urgency.REQUIRED:
            places, missing = details
            waited = f" within {self.timeout:g} seconds" if outcome is _Attendance.ABSENT and not wait.obstacle else ""
            message = (
                f"{point.call} must be called on every rank, and was not{waited}: {places}.{wait.obstacle}"
                f"{self._watchdog.whereabouts(missing)} Move it out of any `if rank == 0`. If a rank skips a batch, "
                "all must skip it."
            )
            self._watchdog.note_refusal(message)
            raise ShardingError(message)
        return None

    def _attend(self, point: Point, report: Any, wait: Wait) -> _Verdict:
        """A rank that tires of waiting asks to withdraw, and then insists. Only the referee can let it go."""
        channel = self._channel
        channel.check()
        self._answered.clear()
        channel.send(0, "arrive", (point, pickle.dumps(report)))
        if channel.wait(self._answered, self._patience_at(point), lambda: wait.obstacle):
            return self._verdict
        channel.send(0, "withdraw", False)
        seconds = 0 if point.urgency >= Urgency.REQUIRED else self.timeout
        if channel.wait(self._answered, seconds, lambda: wait.obstacle):
            return self._verdict
        channel.send(0, "withdraw", True)
        if not channel.wait(self._answered, _FOR_THE_REFEREE):
            first = self._watchdog.whereabouts(channel.ranks[:1])
            self._watchdog.declare(f"{point.call} has waited {self.timeout:g} seconds in vain.{first}")
            channel.check()
        return self._verdict

    def _patience_at(self, point: Point) -> float:
        if point.urgency >= Urgency.REQUIRED:
            return self.timeout
        if point.urgency == Urgency.TRAINING:
            return PATIENCE
        return min(PATIENCE, _SHARE_FOR_WAITING * (time.monotonic() - self._last_in_vain))

    def linger(self, timeout: float) -> bool:
        """At the end of the script, since the others may still need what this rank holds."""
        self.timeout = max(self.timeout, timeout)
        try:
            return self.meet(Point(Urgency.EXIT, "the end of the script")) is not None
        except ShardingError:
            return False
