"""Notices within seconds that a rank has died, or that the ranks have fallen out of step, and ends the waits.

Twice a second a thread sends this rank's new trail to the next rank, and compares it with the previous rank's. A step
only appends to a queue. Silence proves nothing, so a rank that is slow or frozen is waited for.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyshard.errors import ShardingError, name_ranks, users_line
from anyshard.ranks.channel import Channel
from anyshard.ranks.trail import FAILS, STALL, Event, Progress, Trails, out_of_step
from anyshard.tracing import LOG
from anyshard.versions import counting, groups

_TICK = 0.5
#: Seconds to wait for what another rank's threads say.
_ANSWER = 3.0
#: The missing ranks that each waiting one asks where they are.
MOST_ASKED = 16
_BY_GROUP: weakref.WeakKeyDictionary[Any, Watchdog] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class Wait:
    call: str
    #: Why it is in vain. It starts with a space.
    obstacle: str = ""


class _Position(NamedTuple):
    """While it stays the same, the rank has done nothing that the others could notice."""

    events: int
    collectives: float


class _Refusal(NamedTuple):
    """The error of a call that this rank made and the others did not."""

    position: _Position
    time: float
    message: str


class _Blocks:
    """Counts the `with` blocks that are running."""

    depth = 0

    def __enter__(self) -> None:
        self.depth += 1

    def __exit__(self, *error: object) -> None:
        self.depth -= 1


class Watchdog:
    """One for all models on a process group. A single rank has no channel, and nothing to watch.

    The caller's thread records the trail and the call in which it waits, and asks for any `problem`. The watchdog's own
    thread compares trails, declares a conflict, and then ends the waits.
    """

    def __init__(self, group: Any, ranks: tuple[int, ...], channel: Channel | None, patience: float) -> None:
        self._channel, self._patience = channel, patience
        #: Of the whole trail.
        self.digest = 0
        #: This rank has failed in a way that the others cannot have missed, unless they have failed alike.
        self.is_in_doubt = False
        self.communicating = _Blocks()
        self.wait: Wait | None = None
        self.refusal: _Refusal | None = None
        self.has_ended = False
        self._group, self._groups = weakref.ref(group), weakref.WeakSet[Any]()
        #: Models keep these connected, even once they are destroyed.
        self.gloo_groups: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counts = counting.Counts(ranks)
        self._is_count_exact = counting.is_exact(group)
        self._count, self._last, self._mishap = 0, "", (-1, "")
        self._new: collections.deque[Event] = collections.deque()
        self._inbox: collections.deque[tuple[list[Event], Progress]] = collections.deque()
        self._places: dict[int, str] = {}
        self._is_over = threading.Event()
        self._caller = threading.get_ident()
        self.cover(group)
        if channel is not None:
            channel.handlers.update(trail=self._on_trail, where=self._on_where, here=self._places.__setitem__)
            self._thread = channel.new_thread("watchdog", lambda: self._watch(channel))
            channel.on_close.append(self._is_over.set)

    def start(self) -> None:
        self._thread.start()

    def join(self) -> None:
        self._thread.join(_ANSWER)

    def cover(self, group: Any) -> None:
        """A group on which these ranks wait for each other."""
        self._groups.add(group)
        if groups.is_gloo(group):
            self.gloo_groups.add(group)
        _BY_GROUP[group] = self

    # The trail

    def record(self, action: str, is_collective: bool = True) -> None:
        self.digest, self._last = zlib.crc32(action.encode(), self.digest), action
        self._count += 1
        if self._channel is not None and self._channel.problem is None:
            self._new.append(Event(action, self._started(math.inf) if is_collective else None))

    def record_once(self, action: str) -> None:
        if action != self._last:
            self.record(action, is_collective=False)

    def record_failure(self, place: str, error: BaseException | None = None) -> None:
        if error is not None:
            self.note_mishap(place, error)
        self.record(f"{FAILS} in {place}", is_collective=False)
        self.is_in_doubt = True

    def note_mishap(self, place: str, error: BaseException) -> None:
        # Not its text: a loop that retries on "out of memory" would take our error for that one.
        self._mishap = (self._count, f"a {type(error).__name__} in {place}")

    def _started(self, default: float) -> float:
        group = self._group() if self._is_count_exact else None
        return default if group is None else groups.collectives_started(group)

    def marks(self) -> dict[str, int]:
        """They only grow, and are equal on ranks that are at the same point."""
        return {"trail": self._count, **self._counts.read()}

    # Errors

    def problem(self) -> str | None:
        """Why no call that needs all ranks can succeed any more."""
        return None if self._channel is None else self._channel.problem

    def check(self) -> None:
        if (problem := self.problem()) is not None:
            raise ShardingError(problem)

    def declare(self, conflict: str) -> None:
        """From now on every rank refuses to train or save."""
        if self._channel is not None:
            self._channel.fail(conflict)

    def explanation(self) -> str | None:
        """A wait has broken off. The reason may still be on its way."""
        deadline = time.monotonic() + _ANSWER
        while (problem := self.problem()) is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return problem

    def refuse_other_trails(self, call: str) -> ShardingError:
        """The ranks have found that their digests differ."""
        self.record(f"call {call}", is_collective=False)  # so that no trail is only the start of another
        self.declare(self.explanation() or out_of_step(f"they did different things before {call}."))
        return ShardingError(self.problem())

    def note_refusal(self, message: str) -> None:
        """If this rank now stays behind, the others must hear why."""
        if self.refusal is None or self.refusal.position != self._position():
            self.refusal = _Refusal(self._position(), time.monotonic(), message)

    def last_words(self) -> str:
        """For the others, when this rank ends before them."""
        assert self._channel is not None
        me = self._channel.ranks[self._channel.rank]
        if self.refusal is not None and self.refusal.position == self._position():
            return f"Rank {me} has failed with: {self.refusal.message}"
        return f"Rank {me} has died. See that rank's output."

    def whereabouts(self, peers: Sequence[int]) -> str:
        """A sentence on where those ranks are, or nothing. It starts with a space."""
        channel, places = self._channel, collections.defaultdict(list)
        if not peers or channel is None:
            return ""
        self._places.clear()
        for peer in peers:
            channel.send(peer, "where")
        deadline = time.monotonic() + _ANSWER
        while len(self._places) < len(peers) and time.monotonic() < deadline:
            time.sleep(0.01)
        for peer in peers:
            places[self._places.get(peer, "silent, so frozen or on a host that is down")].append(channel.ranks[peer])
        return f" Right now: {'; '.join(f'{name_ranks(at)} {place}' for place, at in places.items())}."

    # On the channel's threads

    def _on_trail(self, peer: int, report: tuple[list[Event], Progress]) -> None:
        self._inbox.append(report)

    def _on_where(self, peer: int, _: None) -> None:
        frame, wait = sys._current_frames().get(self._caller), self.wait
        place = "at its end" if frame is None else "at {}:{}".format(*users_line(frame))
        if wait is not None:
            place += f", in {wait.call}"
        elif self.communicating.depth:
            place += f", waiting to {self._last}"
        if self._channel is not None:
            self._channel.post(peer, "here", place)

    def _position(self) -> _Position:
        return _Position(self._count, self._started(0))

    def _watch(self, channel: Channel) -> None:
        comparison, other = Trails(), Progress(channel.ranks[channel.rank - 1])
        state, since = None, time.monotonic()
        while not self._is_over.wait(_TICK) and channel.problem is None:
            position, wait, refusal, now = self._position(), self.wait, self.refusal, time.monotonic()
            if state != (position, wait):
                state, since = (position, wait), now
            is_stranded = refusal is not None and refusal.position == position and now - refusal.time >= STALL
            me = Progress(
                rank=channel.ranks[channel.rank],
                started=position.collectives,
                idle=now - since,
                call=None if wait is None else wait.call,
                is_communicating=self.communicating.depth > 0,
                mishap=self._mishap,
                refusal=refusal.message if refusal and is_stranded else None,
                has_ended=self.has_ended,
            )
            events = [self._new.popleft() for _ in range(len(self._new))]
            channel.send((channel.rank + 1) % channel.size, "trail", (events, me))
            comparison.mine += events
            while self._inbox:
                events, other = self._inbox.popleft()
                comparison.theirs += events
            if conflict := comparison.conflict(me, other):
                self.declare(conflict)
            elif me.idle >= self._patience and (me.is_communicating or comparison.is_ahead):
                places = self.whereabouts(range(channel.size)[:MOST_ASKED])
                self.declare(
                    f"Rank {me.rank} has waited {me.idle:.0f} seconds to {self._last}.{places}"
                    " If a rank is only slow, give the process group a longer timeout."
                )
            elif wait is not None:
                wait.obstacle = comparison.obstacle(me, other)
        # Not at once: the others should know the reason first, and what can still finish may do so.
        if not self._is_over.wait(STALL / 2):
            LOG.error("anyshard: %s", channel.problem)
            groups.interrupt(list(self._groups))


def watchdog_of(group: Any) -> Watchdog | None:
    return _BY_GROUP.get(group)
