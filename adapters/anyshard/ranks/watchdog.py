"""Notices within seconds that a rank has died, or that the ranks have fallen out of step, and ends the waits.

Twice a second a thread sends this rank's new trail to the next rank, and compares it with the previous rank's. A step
only appends to a queue. Silence proves nothing, so a rank that is slow or frozen is waited for.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import math
import os
import sys
import threading
import time
import weakref
import zlib
from collections.abc import Iterable, Iterator
from typing import Any, Callable, NamedTuple

from anyshard.errors import ShardingError, name_ranks, users_line
from anyshard.ranks import ending
from anyshard.ranks.channel import THREAD_PREFIX, Channel
from anyshard.ranks.trail import FAILS, STALL, Event, Progress, Trails, out_of_step
from anyshard.tracing import LOG
from anyshard.versions import groups

_TICK = 0.5
#: Seconds to wait for what another rank's threads say.
_ANSWER = 3.0
#: The missing ranks that each waiting one asks where they are.
MOST_ASKED = 16
_BY_GROUP: weakref.WeakKeyDictionary[Any, Watchdog] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(eq=False)
class Wait:
    call: str
    is_meeting: bool = False
    #: This rank will not go on until the others have come.
    needs_all: bool = True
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
    """One for all models on a process group. With no channel, trails are compared only where all ranks meet.

    It has three jobs:

    - The caller's thread records the trail and the call in which it waits, and asks for any `problem`.
    - Its own thread compares trails, declares a conflict, and then ends the waits.
    - At the end of the script it closes the channel, or tells the others that this rank has failed.
    """

    def __init__(self, group: Any, channel: Channel | None) -> None:
        self.channel = channel
        #: Of the whole trail.
        self.digest = 0
        #: This rank has failed in a way that the others cannot have missed, unless they have failed alike.
        self.is_in_doubt = False
        self.communicating = _Blocks()
        #: Keeps the channel open at the end of the script, and returns whether all ranks have ended.
        self.linger: Callable[[], bool] | None = None
        self._group, self._groups = weakref.ref(group), weakref.WeakSet([group])
        self._counts_collectives = groups.counts_collectives(group)
        self._count, self._last, self._mishap = 0, "", (-1, "")
        self._conflict: str | None = None
        self._wait: Wait | None = None
        self._refusal: _Refusal | None = None
        #: A rank whose script has ended, and the length of its trail.
        self._ended: tuple[int, int] | None = None
        self._new: collections.deque[Event] = collections.deque()
        self._inbox: collections.deque[tuple[list[Event], Progress]] = collections.deque()
        self._places: dict[int, str] = {}
        self._has_left = threading.Event()
        self._caller, self._process = threading.get_ident(), os.getpid()
        _BY_GROUP[group] = self
        if channel is not None:
            timeout = groups.timeout_of(group).total_seconds()
            self._patience = max(0.9 * timeout, timeout - 10)  # NCCL's own watchdog ends the job and says little
            channel.handlers.update(trail=self._on_trail, conflict=self._on_conflict, stop=self._on_stop)
            channel.handlers.update(where=self._on_where, here=self._places.__setitem__)
            self._thread = threading.Thread(
                target=self._watch, args=(channel,), name=f"{THREAD_PREFIX}-watchdog", daemon=True
            )
            channel.start()
            self._thread.start()
            ending.at_end(self._leave)
            # The channel holds the store, whose port the script may need for a new process group.
            weakref.finalize(group, self._leave_with_group).atexit = False

    def cover(self, group: Any) -> None:
        """Another group on which these ranks wait for each other."""
        self._groups.add(group)
        _BY_GROUP[group] = self

    # The trail

    def record(self, action: str, is_collective: bool = True) -> None:
        self.digest, self._last = zlib.crc32(action.encode(), self.digest), action
        self._count += 1
        if self.channel is not None and self._ended is None:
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
        group = self._group() if self._counts_collectives else None
        return default if group is None else groups.collectives_started(group)

    # Errors

    def problem(self, counts_endings: bool = True) -> str | None:
        """Why no call that needs all ranks can succeed any more."""
        channel = self.channel
        if self._conflict is not None or channel is None or self._has_left.is_set():
            return self._conflict
        if channel.problem is None and self._ended is not None and counts_endings:
            rank, count = self._ended
            if self._wait is not None or self._count > count:
                place = f"for {self._wait.call}" if self._wait else f"to {self._last}"
                return out_of_step(f"the script has ended on rank {rank}, which this rank needs {place}.")
        return channel.problem

    def check(self) -> None:
        if (problem := self.problem()) is not None:
            raise ShardingError(problem)

    def declare(self, conflict: str) -> None:
        """From now on every rank refuses to train or save."""
        if self._conflict is None:
            self._on_conflict(0, conflict)
            if self.channel is not None and not self._has_left.is_set():
                self.channel.tell_others("conflict", conflict)

    def explanation(self) -> str | None:
        """A wait has broken off. The reason may still be on its way."""
        if self.channel is None:
            return self.problem()
        deadline = time.monotonic() + _ANSWER
        while (problem := self.problem()) is None and time.monotonic() < deadline:
            time.sleep(0.02)
        return problem

    def refuse_other_trails(self, call: str) -> ShardingError:
        """The ranks have found that their digests differ."""
        self.record(f"call {call}", is_collective=False)  # so that no trail is only the start of another
        self.declare(self.explanation() or out_of_step(f"they did different things before {call}."))
        return ShardingError(self.problem())

    # Waiting

    @contextlib.contextmanager
    def waiting(self, call: str, is_meeting: bool = False, needs_all: bool = True) -> Iterator[Wait]:
        wait = self._wait = Wait(call, is_meeting, needs_all)
        try:
            yield wait
        finally:
            self._wait = None

    def note_refusal(self, message: str | None) -> None:
        """If this rank now stays behind, the others must hear why."""
        if message is None:
            self._refusal = None
        elif self._refusal is None or self._refusal.position != self._position():
            self._refusal = _Refusal(self._position(), time.monotonic(), message)

    def whereabouts(self, ranks: Iterable[int]) -> str:
        """A sentence on where those ranks of the world are, or nothing. It starts with a space."""
        channel, places = self.channel, collections.defaultdict(list)
        wanted = set(ranks)
        if not wanted or channel is None or self._ended is not None or self._has_left.is_set():
            return ""
        peers = [peer for peer, rank in enumerate(channel.ranks) if rank in wanted]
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

    def _on_conflict(self, peer: int, conflict: str) -> None:
        self._conflict = self._conflict or conflict
        if self.channel is not None:
            self.channel.problem = self._conflict

    def _on_stop(self, peer: int, ended: tuple[int, int] | None) -> None:
        self._ended = ended

    def _on_where(self, peer: int, _: None) -> None:
        frame, wait = sys._current_frames().get(self._caller), self._wait
        place = "at its end" if frame is None else "at {}:{}".format(*users_line(frame))
        if wait is not None:
            place += f", in {wait.call}"
        elif self.communicating.depth:
            place += f", waiting to {self._last}"
        if self.channel is not None:
            self.channel.send(peer, "here", place)

    def _position(self) -> _Position:
        return _Position(self._count, self._started(0))

    def _watch(self, channel: Channel) -> None:
        comparison, other = Trails(), Progress(channel.ranks[channel.rank - 1])
        state, since = None, time.monotonic()
        while not self._has_left.wait(_TICK) and channel.problem is None and self._ended is None:
            position, wait, refusal, now = self._position(), self._wait, self._refusal, time.monotonic()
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
                is_in_meeting=wait is not None and wait.is_meeting,
                needs_all=wait is not None and wait.needs_all,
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
                places = self.whereabouts(channel.ranks[:MOST_ASKED])
                self.declare(
                    f"Rank {me.rank} has waited {me.idle:.0f} seconds to {self._last}.{places}"
                    " If a rank is only slow, give the process group a longer timeout."
                )
            elif wait is not None:
                wait.obstacle = comparison.obstacle(me, other)
        self._end_waits(channel)

    def _end_waits(self, channel: Channel) -> None:
        if channel.has_found_loss and not self._has_left.is_set():
            channel.tell_others("conflict", channel.problem)
        while self.problem() is None and not self._has_left.wait(_TICK):
            pass
        # Not at once: the others should know the reason first, and what can still finish may do so.
        if not self._has_left.wait(STALL / 2) and (problem := self.problem()) is not None:
            LOG.error("anyshard: %s", problem)
            groups.interrupt(list(self._groups))

    def _leave_with_group(self) -> None:
        if self.linger is None:
            self._leave()

    def _leave(self) -> None:
        channel = self.channel
        if channel is None or os.getpid() != self._process:
            return
        has_failed = ending.has_failed() or channel.problem is not None
        if self.linger is not None and not has_failed:
            groups.hang_up()
            has_failed = not self.linger()
        self._has_left.set()
        if threading.current_thread() is not self._thread:
            self._thread.join(_ANSWER)
        me = channel.ranks[channel.rank]
        if not has_failed:
            channel.close((me, self._count))
        elif self._refusal is not None and self._refusal.position == self._position():
            channel.abandon(f"Rank {me} has failed with: {self._refusal.message}")
        else:
            channel.abandon(channel.problem or f"Rank {me} has died. See that rank's output.")
        self.channel = None


def watchdog_of(group: Any) -> Watchdog | None:
    return _BY_GROUP.get(group)
