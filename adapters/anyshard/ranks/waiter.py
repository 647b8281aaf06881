"""One wait at a meeting, on the caller's thread. As time passes, the rank amends what it has told the referee."""

from __future__ import annotations

import pickle
import time
from typing import Any

from anyshard.ranks.arrivals import Arrivals, Mailbox
from anyshard.ranks.channel import TICK, Channel
from anyshard.ranks.referee import Arrival, Urgency, Waiting, Wish
from anyshard.ranks.signals import SIGNALS
from anyshard.ranks.watchdog import Wait
from anyshard.versions import counting

_FIRST_PROBE = 2e-3
_SECONDS_BETWEEN_PROBES = 1.5
# Once the rank has asked to leave, the seconds in which the first must answer.
_FOR_THE_REFEREE = 10.0


class Waiter:
    def __init__(self, channel: Channel, arrivals: Arrivals, arrival: Arrival, moving_marks: set[str]) -> None:
        """`moving_marks` are of groups that another thread uses. A rank that is ahead there has not gone further."""
        self._channel, self._arrivals, self._moving_marks, self._box = channel, arrivals, moving_marks, Mailbox()
        self._arrival = self._without_moving_marks(arrival) if moving_marks else arrival

    def wait(
        self, was_alone: bool, wait: Wait, grace: float, patience: float, timeout: float
    ) -> tuple[int, Waiting] | None:
        """None if the first rank does not answer."""
        channel, start, urgency = self._channel, time.monotonic(), self._arrival.urgency
        is_pressing = was_alone or self._arrival.wish != Wish.STAY
        channel.call(self._arrivals.arrive, pickle.dumps(tuple(self._arrival)), self._box.put, is_pressing)
        # The others' marks come by themselves, but only after a few ticks, and only for groups of all ranks.
        next_probe = _FIRST_PROBE if was_alone else _SECONDS_BETWEEN_PROBES
        seconds = min(next_probe, TICK, timeout)
        while (verdict := channel.take(self._box, seconds)) is None:
            waited, wish = time.monotonic() - start, self._arrival.wish
            if SIGNALS.are_due():
                return self.withdraw(Wish.LEAVE)
            if waited >= timeout or (urgency >= Urgency.REQUIRED and wait.obstacle and wish != Wish.GRACE):
                return self.withdraw(Wish.GIVE_UP)
            if wish == Wish.GRACE and waited >= grace:
                self._amend(wish=int(Wish.STAY))
            elif wish == Wish.STAY and waited >= patience:
                self._amend(wish=int(Wish.TIRED))
            if urgency < Urgency.REQUIRED:
                self._drop_moving_marks()
            if waited >= next_probe:
                next_probe = waited + min(waited, _SECONDS_BETWEEN_PROBES)
                if urgency == Urgency.READ or (was_alone and urgency < Urgency.REQUIRED):
                    self._probe()
            seconds = min(next_probe - waited, TICK, timeout - waited)
        return verdict

    def withdraw(self, wish: Wish) -> tuple[int, Waiting] | None:
        self._amend(wish=int(wish))
        return self._channel.take(self._box, _FOR_THE_REFEREE)

    def _probe(self) -> None:
        self._amend(marks={**counting.read_named(), **self._arrival.marks})
        self._channel.call(self._arrivals.probe, list(self._arrival.marks))

    def _drop_moving_marks(self) -> None:
        """This thread is waiting, so another has begun those collectives."""
        marks = self._arrival.marks
        self._moving_marks.update(name for name, count in counting.read_named(marks).items() if count != marks[name])
        self._amend()

    def _without_moving_marks(self, arrival: Arrival) -> Arrival:
        marks = {name: count for name, count in arrival.marks.items() if name not in self._moving_marks}
        return arrival._replace(marks=marks)

    def _amend(self, **fields: Any) -> None:
        before, self._arrival = self._arrival, self._without_moving_marks(self._arrival._replace(**fields))
        if self._arrival.wish != before.wish or self._arrival.marks != before.marks:
            self._channel.call(self._arrivals.amend, pickle.dumps(tuple(self._arrival)))
