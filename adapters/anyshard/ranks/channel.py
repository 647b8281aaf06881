"""Messages between ranks that need no call on the other side: threads on each rank listen, and relay.

A message has a *kind*, which picks its handler on the receiving rank. Meetings, the watchdog and remote reads each add
their own. The channel itself knows three: "bytes" carries a tensor that is relayed, "stop" ends the listeners after a
good run, and "leaving" ends them after a failure.
"""

from __future__ import annotations

import contextlib
import ctypes
import datetime
import functools
import os
import pickle
import queue
import threading
import time
from collections.abc import Iterator
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.ranks.tree import Link, next_hop
from anyshard.versions import groups

THREAD_PREFIX = "anyshard-channel"
_FOR_EVER = datetime.timedelta(days=365)
# Most messages fit in one frame of this size, whose first eight bytes give their length.
_FRAME = 256
_FRAME_TAG, _REST_TAG, FIRST_FREE_TAG = 0, 1, 2
_SECONDS_BETWEEN_CHECKS = 0.1
_SENDS_PER_SWEEP = 64


class Channel:
    def __init__(self, links: list[Link], ranks: tuple[int, ...], rank: int) -> None:
        self._links, self.ranks, self.rank, self.size = links, ranks, rank, len(ranks)
        #: By kind of message. They run on a listening thread, and must not wait.
        self.handlers: dict[str, Callable[[int, Any], None]] = {"leaving": self._on_leaving, "bytes": self._on_bytes}
        #: Why the ranks cannot go on, and whether this one has found that out by a broken connection.
        self.problem: str | None = None
        self.has_found_loss = False
        self._is_closed = self._has_sent_stop = False
        self._process = os.getpid()
        self._sending = threading.Lock()
        self._sends: list[Any] = []
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._kinds_spread: set[str] = set()
        self._expected: dict[int, tuple[torch.Tensor, threading.Event]] = {}
        self._listeners = [_thread("listen", self._listen, link) for link in links]
        self._worker = _thread("work", self._work)

    def start(self) -> None:
        """Once all handlers are in place."""
        for thread in (*self._listeners, self._worker):
            thread.start()

    def send(self, peer: int, kind: str, body: Any = None) -> None:
        if os.getpid() != self._process:
            raise ShardingError(
                "A forked process cannot read a sharded tensor. Give it a plain copy, torch.from_numpy(tensor.numpy())."
            )
        if peer == self.rank:
            self.handlers[kind](peer, body)
        else:
            self._post(*next_hop(self._links, self.rank, peer), pickle.dumps((kind, body, self.rank, peer)))

    def _post(self, link: Link, neighbour: int, data: bytes | bytearray) -> None:
        framed = torch.frombuffer(bytearray(len(data).to_bytes(8, "little") + data).ljust(_FRAME), dtype=torch.uint8)
        place = link.members.index(neighbour)
        with self._sending, self._noting_loss(neighbour):
            self._sends.append(link.group.send([framed[:_FRAME]], place, _FRAME_TAG))
            if len(framed) > _FRAME:
                self._sends.append(link.group.send([framed[_FRAME:]], place, _REST_TAG))
            if len(self._sends) > _SENDS_PER_SWEEP:
                self._sweep()

    def send_bytes(self, peer: int, tag: int, data: torch.Tensor) -> None:
        link, neighbour = next_hop(self._links, self.rank, peer)
        if neighbour != peer:
            self.send(peer, "bytes", (tag, bytearray((ctypes.c_char * len(data)).from_address(data.data_ptr()))))
            return
        with self._noting_loss(peer):
            link.group.send([data], link.members.index(peer), tag).wait(_FOR_EVER)

    def start_receiving(self, peer: int, tag: int, data: torch.Tensor) -> Callable[[], object]:
        """Returns the function that waits for the bytes."""
        link, neighbour = next_hop(self._links, self.rank, peer)
        if neighbour != peer:
            arrived = threading.Event()
            self._expected[tag] = data, arrived
            return functools.partial(self.wait, arrived, _FOR_EVER.total_seconds())
        work = link.group.recv([data], link.members.index(peer), tag)

        def finish() -> None:
            with self._noting_loss(peer):
                work.wait(_FOR_EVER)
            self.check()

        return finish

    def _on_bytes(self, peer: int, message: tuple[int, bytearray]) -> None:
        data, arrived = self._expected.pop(message[0])
        data.copy_(torch.frombuffer(message[1], dtype=torch.uint8))
        arrived.set()

    def in_background(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def wait(self, event: threading.Event, seconds: float, is_in_vain: Callable[[], object] | None = None) -> bool:
        """Like `event.wait`, but a problem ends it with an error."""
        deadline = time.monotonic() + seconds
        while not event.wait(min(deadline - time.monotonic(), _SECONDS_BETWEEN_CHECKS)):
            self.check()
            if time.monotonic() >= deadline or (is_in_vain is not None and is_in_vain()):
                return False
        return True

    def check(self) -> None:
        if self.problem is not None:
            raise ShardingError(self.problem)
        if self._is_closed:
            raise ShardingError(
                "The other ranks have ended. Register exit handlers that use the model after building it."
            )

    def tell_others(self, kind: str, body: Any = None) -> None:
        """Each rank passes on only the first message of a kind, so it costs little if all tell the same."""
        self._kinds_spread.add(kind)
        self._spread(self._links, pickle.dumps((kind, body, self.rank, None)))

    def _spread(self, links: list[Link], data: bytes | bytearray) -> None:
        for link in links:
            for neighbour in link.members:
                if neighbour != self.rank:
                    self._post(link, neighbour, data)

    def close(self, farewell: Any) -> None:
        """A thread that wakes while Python shuts down would abort the process. Only a message ends a listener, so
        one goes round the ranks of each link.
        """
        self._pass_on_stop(farewell)
        self._stop_working(seconds_to_listen=5, seconds_to_work=5)

    def abandon(self, problem: str) -> None:
        """After a failure, of which the launcher must hear at once."""
        self._has_sent_stop = True
        self.tell_others("leaving", problem)
        self._stop_working(seconds_to_listen=1, seconds_to_work=0)

    def _stop_working(self, seconds_to_listen: float, seconds_to_work: float) -> None:
        for listener in self._listeners:
            listener.join(seconds_to_listen)
        with self._sending:
            self._sweep()
        self._is_closed = True
        self._jobs.put(None)
        self._worker.join(0 if any(each.is_alive() for each in self._listeners) else seconds_to_work)
        for link in self._links:
            groups.close_connections(link.group)  # so that no send stays under way
        self._worker.join(5)

    def _pass_on_stop(self, farewell: Any) -> None:
        with self._sending:
            has_sent, self._has_sent_stop = self._has_sent_stop, True
        if has_sent:
            return
        for link in self._links:
            next_place = (link.members.index(self.rank) + 1) % len(link.members)
            self.send(link.members[next_place], "stop", farewell)

    def _on_leaving(self, peer: int, problem: str) -> None:
        self.problem = self.problem or problem

    def _sweep(self) -> None:
        sends, self._sends = self._sends, []
        self._jobs.put(functools.partial(_finish_sends, sends))

    @contextlib.contextmanager
    def _noting_loss(self, peer: int | None) -> Iterator[None]:
        try:
            yield
        except RuntimeError:
            if self.problem is None and not self._has_sent_stop:
                rank = "Another rank" if peer is None else f"Rank {self.ranks[peer]}"
                self.has_found_loss, self.problem = True, f"{rank} has died. See that rank's output."

    def _listen(self, link: Link) -> None:
        memory = bytearray(_FRAME)
        frame = torch.frombuffer(memory, dtype=torch.uint8)
        with self._noting_loss(None):
            while True:
                work = link.group.recv_anysource([frame], _FRAME_TAG)
                work.wait(_FOR_EVER)
                place = work._source_rank()
                length = int.from_bytes(memory[:8], "little")
                rest = bytearray(max(8 + length - _FRAME, 0))
                if rest:
                    link.group.recv([torch.frombuffer(rest, dtype=torch.uint8)], place, _REST_TAG).wait(_FOR_EVER)
                if self._handle(link, link.members[place], memory[8:] + rest) in ("stop", "leaving"):
                    return

    def _handle(self, link: Link, neighbour: int, data: bytearray) -> str:
        """Relays the message, or runs its handler. Returns its kind."""
        kind, body, origin, target = pickle.loads(data)
        if target not in (None, self.rank):
            self._post(*next_hop(self._links, self.rank, target), data)
        elif kind != "stop" or self.problem is None:
            self.handlers[kind](origin, body)
        if target is None and kind not in self._kinds_spread:
            self._kinds_spread.add(kind)
            self._spread([other for other in self._links if other is not link], data)
        if kind == "stop":
            self._pass_on_stop(body)
        elif kind == "leaving":
            self.send(neighbour, "stop")
        return kind  # type: ignore[no-any-return]

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # it may hold a tensor


def _thread(name: str, target: Callable[..., None], *args: Any) -> threading.Thread:
    return threading.Thread(target=target, args=args, name=f"{THREAD_PREFIX}-{name}", daemon=True)


def _finish_sends(sends: list[Any]) -> None:
    for send in sends:
        with contextlib.suppress(RuntimeError):  # whoever waits for that rank finds out
            send.wait(_FOR_EVER)
