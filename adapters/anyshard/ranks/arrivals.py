"""A rank's share of the rendezvous, on the channel's thread: arrivals go up the tree, and verdicts come down.

A parent reports once its whole subtree waits, with equal arrivals merged. So a meeting costs each rank one message to
and from each neighbour, however many ranks there are. A subtree that stays incomplete is reported a moment later.

Only a verdict takes a rank out of what its ancestors know. So none can have left when all are told to go on together.
"""

from __future__ import annotations

import collections
import queue
import time
from typing import Callable

from anyshard.ranks.channel import Channel
from anyshard.ranks.referee import Attendance, Marks, Referee, Waiting
from anyshard.ranks.tree import bits_of
from anyshard.versions import counting

_SECONDS_TO_COMPLETE = 0.25
_TICKS_AT_REST = 4
_SECONDS_BETWEEN_PROBES = 1e-3
#: Gets the outcome, and the arrivals that explain it.
Answer = Callable[[tuple[int, Waiting]], None]
Mailbox = queue.SimpleQueue[tuple[int, Waiting]]


class Arrivals:
    def __init__(self, channel: Channel, name: str, marks: Callable[[], Marks]) -> None:
        self._channel, self._node, self._marks = channel, channel.node, marks
        self._referee = Referee(channel.size) if channel.rank == 0 else None
        self._subtree, self._own_bit = bits_of(channel.node.subtree), 1 << channel.rank
        self._children = {child.start: bits_of(child) for child in channel.node.children}
        #: From this rank and from each child.
        self._waiting: dict[int, Waiting] = {}
        self._present = 0
        self._answer: Answer | None = None
        #: When something changed that the parent has not been told of.
        self._changed_at: float | None = None
        #: A report counts only if its sender had all the verdicts that were sent to it.
        self._verdicts_sent, self._verdicts_heard = dict.fromkeys(self._children, 0), 0
        self._furthest: dict[str, int] = {}
        self._last_marks: collections.deque[Marks] = collections.deque(maxlen=_TICKS_AT_REST)
        self._last_probe = 0.0
        self._report, self._verdict, self._mark, self._probe = (f"{name} {kind}" for kind in range(4))
        channel.handlers.update({self._report: self._on_report, self._verdict: self._on_verdict})
        channel.handlers.update({self._mark: self._on_marks, self._probe: self._on_probe})
        channel.on_tick.append(self._tick)

    def arrive(self, arrival: bytes, answer: Answer, is_pressing: bool) -> None:
        """Until it has its `answer`, a rank may `amend` its arrival."""
        self._answer = answer
        self._waiting[self._node.rank] = {arrival: self._own_bit}
        self._present |= self._own_bit
        self._note_change(is_pressing)

    def amend(self, arrival: bytes) -> None:
        if self._answer is not None:
            self.arrive(arrival, self._answer, is_pressing=True)

    def _on_report(self, child: int, report: tuple[int, Waiting, bool]) -> None:
        verdicts_heard, waiting, is_pressing = report
        if verdicts_heard == self._verdicts_sent[child]:
            self._waiting[child] = waiting
            self._present |= sum(waiting.values())
            self._note_change(is_pressing)

    def _note_change(self, is_pressing: bool) -> None:
        if is_pressing or self._present == self._subtree:
            self._pass_up(is_pressing)
        elif self._changed_at is None:
            self._changed_at = time.monotonic()

    def _merged(self) -> Waiting:
        merged: Waiting = {}
        for waiting in self._waiting.values():
            for arrival, ranks in waiting.items():
                merged[arrival] = merged.get(arrival, 0) | ranks
        return merged

    def _pass_up(self, is_pressing: bool) -> None:
        self._changed_at = None
        if self._referee is not None:
            while self._present and (verdict := self._referee.judge(self._merged(), self._present, self._furthest)):
                self._release(verdict.ranks, int(verdict.outcome), verdict.waiting)
        elif self._present and self._node.parent is not None:
            self._channel.post(self._node.parent, self._report, (self._verdicts_heard, self._merged(), is_pressing))

    def _on_verdict(self, parent: int, verdict: tuple[int, int, Waiting]) -> None:
        self._verdicts_heard += 1
        self._release(*verdict)
        if self._present:  # the parent may have had to discard the last report
            self._pass_up(is_pressing=True)

    def _release(self, ranks: int, outcome: int, details: Waiting) -> None:
        for child, subtree in self._children.items():
            if ranks & subtree:
                self._verdicts_sent[child] += 1
                self._channel.post(child, self._verdict, (ranks, outcome, details))
        self._present &= ~ranks
        if outcome == Attendance.TOGETHER:
            self._waiting.clear()
        for source, waiting in self._waiting.items():
            self._waiting[source] = {arrival: left for arrival, each in waiting.items() if (left := each & ~ranks)}
        if ranks & self._own_bit and self._answer is not None:  # last, or it would delay the others
            answer, self._answer = self._answer, None
            answer((outcome, details))

    # A rank that is in a collective of the user's cannot arrive anywhere. Its marks show that it has gone further.

    def _tick(self) -> None:
        if self._changed_at is not None and time.monotonic() - self._changed_at > _SECONDS_TO_COMPLETE:
            self._pass_up(is_pressing=False)
        if self._answer is None:
            # One that has only just moved may be moving on all ranks, by another thread.
            self._last_marks.append(marks := self._marks())
            oldest = self._last_marks[0] if len(self._last_marks) == _TICKS_AT_REST else {}
            self._on_marks(self._node.rank, {name: count for name, count in marks.items() if oldest.get(name) == count})

    def _on_marks(self, sender: int, marks: Marks) -> None:
        further = {name: count for name, count in marks.items() if count > self._furthest.get(name, 0)}
        self._furthest.update(further)
        if further and self._node.parent is not None:
            self._channel.post(self._node.parent, self._mark, further)
        elif further and self._changed_at is None:
            self._pass_up(is_pressing=False)

    def probe(self, names: list[str]) -> None:
        """Has all ranks give those marks now."""
        self._channel.post(0, self._probe, names)

    def _on_probe(self, sender: int, names: list[str]) -> None:
        if self._referee is None or time.monotonic() - self._last_probe > _SECONDS_BETWEEN_PROBES:
            self._last_probe = time.monotonic()
            for child in self._children:
                self._channel.post(child, self._probe, names)
            self._on_marks(self._node.rank, {**self._marks(), **counting.read_named(names)})
