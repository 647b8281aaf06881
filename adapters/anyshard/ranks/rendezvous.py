"""Finds out whether all ranks are at the same point, without requiring that they are. If so, each gets all reports."""

from __future__ import annotations

import collections
import math
import pickle
import threading
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyshard.errors import ShardingError, name_ranks
from anyshard.ranks.arrivals import Arrivals
from anyshard.ranks.channel import Channel
from anyshard.ranks.referee import Arrival, Attendance, Urgency, Waiting, Wish, arrivals_in
from anyshard.ranks.signals import SIGNALS
from anyshard.ranks.trail import out_of_step
from anyshard.ranks.tree import ranks_in
from anyshard.ranks.waiter import Waiter
from anyshard.ranks.watchdog import MOST_ASKED, Wait, Watchdog
from anyshard.tracing import LOG

#: With no sign of the others, a rank that could act alone waits this long, and then as long as that would take.
PATIENCE = 12.0
_BYTES_PER_SECOND = 1e8
#: How much later than on this rank a signal may take effect on another.
GRACE = 5.0
_ADVICE = "Move it out of any `if rank == 0`. If a rank skips a batch, all must skip it."
#: Each report that was made, with the ranks that made it as bits.
Reports = list[tuple[Any, int]]


class Point(NamedTuple):
    urgency: Urgency
    #: For messages.
    call: str
    key: Any = None
    #: The bytes that a rank would fetch if it acted alone.
    cost: float = 0
    #: For the error if it needs all ranks, and they do not come.
    advice: str = _ADVICE
    #: It lies within a forward or backward. Ranks that miss each other there can never be in step again.
    is_midway: bool = False
    #: It may follow a signal, which finds the ranks at different moments, and so with different trails.
    is_last_save: bool = False


class Interrupted(Exception):
    """The rank has stopped waiting for a signal. Call `SIGNALS.deliver()`, and try again."""


_END = Point(Urgency.EXIT, "the end of the script")


class Rendezvous:
    """For one thread at a time. Only the main one of a process group compares trails."""

    def __init__(self, channel: Channel, watchdog: Watchdog, name: str, is_main: bool) -> None:
        self._channel, self._watchdog, self._is_main = channel, watchdog, is_main
        self._arrivals = Arrivals(channel, name, watchdog.marks if is_main else dict)
        self._turn = threading.RLock()
        #: How often all ranks have met.
        self.count = 0
        #: Where this rank waits right now.
        self.point: Point | None = None
        #: The calls in which this rank was alone last time, and so will probably be again.
        self._lone_calls: set[str] = set()
        self._moving_marks: set[str] = set()
        self._has_warned = self._is_leaving = False

    def meet(self, point: Point, report: Any, timeout: float) -> Reports | None:
        """None if this rank must manage alone. Where it cannot, that is an error."""
        watchdog, needs_all = self._watchdog, point.urgency >= Urgency.REQUIRED
        with SIGNALS, self._turn:
            SIGNALS.watch()
            if point.is_midway:
                SIGNALS.note_joint()
            if self.point is not None or self._is_leaving:
                self._refuse_meeting(point)
                return None
            wish = Wish.GRACE if SIGNALS.is_recent and (needs_all or point.is_last_save) else Wish.STAY
            arrival = self._arrival_at(point, wish, report)
            wait, self.point = Wait(point.call), point
            if self._is_main:
                watchdog.wait = wait
            try:
                outcome, waiting = self._attend(point, arrival, wait, timeout)
            finally:
                self.point = None
                if self._is_main:
                    watchdog.wait = None
            LOG.debug("meeting at %s: %s", point.call, "together" if outcome == Attendance.TOGETHER else "apart")
            if outcome != Attendance.TOGETHER:
                self._go_without(point, Attendance(outcome), waiting, wait, timeout)
                return None
            if not point.is_last_save:  # which only finds out what is to follow
                SIGNALS.note_joint()
            self.count += 1
            self._lone_calls.discard(point.call)
            if self._is_main:
                watchdog.refusal = None
            if len(waiting) == 1:
                return [(report, sum(waiting.values()))]
            return self._compare(point, list(arrivals_in(waiting)))

    def meet_some(self, point: Point, patience: float) -> Attendance:
        """For `Urgency.AMONG_SOME`. The other ranks need not hear of it."""
        with SIGNALS, self._turn:
            self._channel.check()
            waiter = Waiter(self._channel, self._arrivals, self._arrival_at(point, Wish.STAY, None), self._moving_marks)
            verdict = waiter.wait(True, Wait(point.call), GRACE, patience, math.inf)
        outcome = Attendance.DIFFER if verdict is None else Attendance(verdict[0])
        if outcome is Attendance.LEFT:
            SIGNALS.deliver()
        return {Attendance.ENOUGH: Attendance.TOGETHER, Attendance.LEFT: Attendance.ABSENT}.get(outcome, outcome)

    def maxima(self, call: str, values: Sequence[int], timeout: float) -> list[int]:
        """Within a stretch that all ranks have begun: the highest value that any has in each position."""
        reports = self.meet(Point(Urgency.REQUIRED, call, advice="", is_midway=True), list(values), timeout) or []
        return list(map(max, zip(*(report for report, _ in reports))))

    def _arrival_at(self, point: Point, wish: Wish, report: Any) -> Arrival:
        marks, trail = (self._watchdog.marks(), self._watchdog.digest) if self._is_main else ({}, 0)
        where = int(point.urgency), point.call, point.key
        return Arrival(*where, int(wish), point.is_midway, marks, SIGNALS.handled, SIGNALS.has_warned, trail, report)

    def _compare(self, point: Point, arrivals: list[tuple[Arrival, int]]) -> Reports:
        if not point.is_last_save and len({arrival.trail for arrival, _ in arrivals}) > 1:
            raise self._watchdog.refuse_other_trails(point.call)
        handled = {number for arrival, _ in arrivals for number in arrival.signals}
        SIGNALS.delay_death(handled.difference(SIGNALS.handled))
        SIGNALS.has_warned |= any(arrival.is_warned for arrival, _ in arrivals)
        reports: dict[bytes, tuple[Any, int]] = {}
        for arrival, ranks in arrivals:
            pickled = pickle.dumps(arrival.report)
            reports[pickled] = arrival.report, ranks | reports.get(pickled, (None, 0))[1]
        return list(reports.values())

    def _attend(self, point: Point, arrival: Arrival, wait: Wait, timeout: float) -> tuple[int, Waiting]:
        self._channel.check()
        waiter = Waiter(self._channel, self._arrivals, arrival, self._moving_marks)
        patience = math.inf if point.urgency >= Urgency.REQUIRED else PATIENCE + point.cost / _BYTES_PER_SECOND
        try:
            verdict = waiter.wait(point.call in self._lone_calls, wait, GRACE, patience, timeout)
        except ShardingError:
            raise
        except BaseException:  # from a signal that could not be held
            if (verdict := waiter.withdraw(Wish.LEAVE)) and verdict[0] == Attendance.TOGETHER:
                self._watchdog.record_failure(point.call)
            raise
        if verdict is None:
            self._channel.fail(f"{point.call} has waited in vain.{self._watchdog.whereabouts([0])}")
            raise ShardingError(self._channel.problem)
        return verdict

    # Without the others

    def _go_without(self, point: Point, outcome: Attendance, waiting: Waiting, wait: Wait, timeout: float) -> None:
        if point.urgency > Urgency.READ and (outcome is Attendance.LEFT or SIGNALS.are_due()):
            raise Interrupted
        if point.urgency >= Urgency.REQUIRED and outcome is not Attendance.APART:
            self._refuse_if_midway(point, waiting, wait)
            waited = f" within {timeout:g} seconds" if outcome is Attendance.ABSENT and not wait.obstacle else ""
            message = (
                f"{point.call} must be called on every rank, and was not{waited}: "
                f"{self._whereabouts(waiting, wait.obstacle)} {point.advice}"
            )
            if self._is_main:
                self._watchdog.note_refusal(message)
            raise ShardingError(message)
        self._lone_calls.add(point.call)
        if outcome is Attendance.ABSENT and not self._has_warned:
            self._has_warned = True
            LOG.warning(
                "anyshard: %s goes on without the other ranks, which is right but slow: %s",
                *(point.call, self._whereabouts(waiting, "")),
            )

    def _refuse_if_midway(self, point: Point, waiting: Waiting, wait: Wait) -> None:
        if point.is_midway:
            cause = f"{self._whereabouts(waiting, wait.obstacle)} {point.advice}"
            self._watchdog.declare(out_of_step(cause.rstrip()))
        if any(arrival.is_midway for arrival, _ in arrivals_in(waiting)) and (problem := self._watchdog.explanation()):
            raise ShardingError(problem)

    def _whereabouts(self, waiting: Waiting, obstacle: str) -> str:
        ranks, failures = self._channel.ranks, []
        at: dict[str, int] = collections.defaultdict(int)
        for arrival, bits in sorted(arrivals_in(waiting), key=lambda each: next(ranks_in(each[1]))):
            at[arrival.call] |= bits
            if isinstance(arrival.report, Failure):
                failures.append(f" On rank {ranks[next(ranks_in(bits))]}: {arrival.report.message}")
        places = [f"{name_ranks(ranks[each] for each in ranks_in(bits))} at {call}" for call, bits in at.items()]
        missing = list(ranks_in(((1 << len(ranks)) - 1) & ~sum(at.values())))
        if missing:
            places.append(f"{name_ranks(ranks[each] for each in missing)} elsewhere")
        return (
            f"{'; '.join(places)}.{''.join(failures[:1])}{obstacle}{self._watchdog.whereabouts(missing[:MOST_ASKED])}"
        )

    def _refuse_meeting(self, point: Point) -> None:
        if point.urgency >= Urgency.REQUIRED:
            self._channel.check()
            other = self.point or _END
            raise ShardingError(f"{point.call} needs all ranks, and this one is still waiting at {other.call}.")

    # The end

    def leave(self) -> None:
        """This rank needs the others no more. It answers them until all have said so, and then the channel closes."""
        if not self._is_leaving:
            self._is_leaving, self.point = True, _END
            self._watchdog.has_ended = True
            self._channel.call(self._arrive_at_end, Wish.GRACE if SIGNALS.is_recent else Wish.STAY)

    def _arrive_at_end(self, wish: Wish) -> None:
        channel, since = self._channel, time.monotonic()
        arrival = self._arrival_at(_END, wish, None)._replace(marks={}, trail=0)

        def end_grace() -> None:
            if time.monotonic() - since > GRACE:
                channel.on_tick.remove(end_grace)
                self._arrivals.amend(pickle.dumps(tuple(arrival._replace(wish=int(Wish.STAY)))))

        if wish == Wish.GRACE:
            channel.on_tick.append(end_grace)
        self._arrivals.arrive(pickle.dumps(tuple(arrival)), lambda _: setattr(channel, "is_closed", True), False)


class Failure(NamedTuple):
    """The report of a rank whose own work has failed."""

    message: str
