"""Messages between ranks that need no call on the other side.

One thread does all reading, relaying and writing, and never waits for a socket. A message has a *kind*, which picks the
handler that this thread runs on the receiving rank. Other threads only queue work for it, which takes no lock, and so
is safe in a signal handler. A second thread runs the jobs that take time.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import queue
import selectors
import socket
import struct
import threading
import time
import traceback
import weakref
from typing import Any, Callable, TypeVar

from anyshard.errors import ShardingError
from anyshard.ranks.tree import Node

THREAD_PREFIX = "anyshard-channel"
#: Seconds between the calls of `Channel.on_tick`, and between a waiting thread's looks for a problem.
TICK = 0.1
# The rank that a message is for, and the length of what follows.
_HEADER = struct.Struct("<IQ")
_BYTES_PER_READ = 1 << 20
_SECONDS_TO_CLOSE = 2.0
_ENDED = "The other ranks have ended. Register exit handlers that use the model after building it."
_Item = TypeVar("_Item")


class _Link:
    def __init__(self, peer: int, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.peer, self.socket = peer, connection
        self.received = bytearray()
        self.unsent: collections.deque[memoryview] = collections.deque()


class Channel:
    def __init__(self, connections: dict[int, socket.socket], ranks: tuple[int, ...], node: Node) -> None:
        self.ranks, self.node, self.rank, self.size = ranks, node, node.rank, len(ranks)
        #: By kind of message. They get its sender and its body, and must not wait.
        self.handlers: dict[str, Callable[[int, Any], None]] = {"problem": self._on_problem}
        self.on_tick: list[Callable[[], None]] = []
        self.on_close: list[Callable[[], object]] = []
        #: Why the ranks cannot go on.
        self.problem: str | None = None
        self.is_closed = False
        self._links = {peer: _Link(peer, connection) for peer, connection in connections.items()}
        self._calls: collections.deque[tuple[Callable[..., None], tuple[Any, ...]]] = collections.deque()
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._alarm, self._ear = socket.socketpair()
        self._alarm.setblocking(False)
        self._buffer = memoryview(bytearray(_BYTES_PER_READ))
        self._selector = selectors.PollSelector()  # a forked process would share an epoll
        self._selector.register(self._ear, selectors.EVENT_READ)
        for link in self._links.values():
            self._selector.register(link.socket, selectors.EVENT_READ, link)
        self._process = os.getpid()
        self._threads = [self.new_thread("relay", self._relay), self.new_thread("work", self._work)]
        _OPEN.add(self)

    def start(self) -> None:
        """Once the first handlers are in place."""
        for thread in self._threads:
            thread.start()

    def new_thread(self, name: str, target: Callable[[], None]) -> threading.Thread:
        return threading.Thread(target=self._guarded, args=(target,), name=f"{THREAD_PREFIX}-{name}", daemon=True)

    # From any thread

    def call(self, function: Callable[..., None], *args: Any) -> None:
        """Runs it on the channel's thread."""
        if os.getpid() != self._process:
            raise ShardingError(
                "A forked process cannot read a sharded tensor. Give it a plain copy, torch.from_numpy(tensor.numpy())."
            )
        self._calls.append((function, args))
        try:  # noqa: SIM105, since a step makes many of these
            self._alarm.send(b"!")
        except OSError:  # it is awake already, or has ended
            pass

    def send(self, peer: int, kind: str, body: Any = None) -> None:
        self.call(self.post, peer, kind, body)

    def in_background(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def fail(self, problem: str) -> None:
        """Tells all ranks, unless they know of another."""
        if self.problem is None:
            self.problem = problem
            self.call(self._spread_problem, self.rank)

    def take(self, box: queue.SimpleQueue[_Item], seconds: float) -> _Item | None:
        """Its next item, or None if that time passes first. A problem ends it with an error."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return box.get(timeout=min(max(deadline - time.monotonic(), 0), TICK))
            except queue.Empty:
                pass
            if (self.problem is not None or self.is_closed) and box.empty():
                self.check()
            if time.monotonic() >= deadline:
                return None

    def check(self) -> None:
        if self.problem is not None or self.is_closed:
            raise ShardingError(self.problem or _ENDED)

    def close(self) -> None:
        """What is queued is still sent."""
        self.call(setattr, self, "is_closed", True)

    def join(self, seconds: float) -> None:
        """A thread that is in torch's code while Python shuts down would abort the process."""
        deadline = time.monotonic() + seconds
        for thread in self._threads if threading.current_thread() not in self._threads else ():
            thread.join(max(deadline - time.monotonic(), 0))

    # On the channel's thread

    def post(self, peer: int, kind: str, body: Any = None) -> None:
        if peer == self.rank:
            self.handlers[kind](peer, body)
        else:
            data = pickle.dumps((kind, self.rank, body), pickle.HIGHEST_PROTOCOL)
            self._forward(peer, _HEADER.pack(peer, len(data)) + data)

    def _forward(self, target: int, frame: bytes | bytearray) -> None:
        link = self._links.get(target) or self._links.get(self.node.next_hop(target))
        if link is not None:
            link.unsent.append(memoryview(frame))
            if len(link.unsent) == 1 and not self._write(link):
                self._selector.modify(link.socket, selectors.EVENT_READ | selectors.EVENT_WRITE, link)

    def _write(self, link: _Link) -> bool:
        """Whether nothing is left to send."""
        try:
            while link.unsent:
                link.unsent[0] = link.unsent[0][link.socket.send(link.unsent[0]) :]
                if not link.unsent[0]:
                    link.unsent.popleft()
        except BlockingIOError:
            return False
        except OSError:  # reading will show the loss, after whatever that rank has said first
            link.unsent.clear()
        return True

    def _read(self, link: _Link) -> None:
        try:
            count = link.socket.recv_into(self._buffer)
        except BlockingIOError:
            return
        except OSError:
            count = 0
        if not count:
            self._lose(link)
            return
        link.received += self._buffer[:count]
        while len(link.received) >= _HEADER.size:
            target, length = _HEADER.unpack_from(link.received)
            if len(link.received) < _HEADER.size + length:
                return
            frame = link.received[: _HEADER.size + length]
            del link.received[: len(frame)]
            if target != self.rank:
                self._forward(target, frame)
            elif not self.is_closed:
                kind, sender, body = pickle.loads(memoryview(frame)[_HEADER.size :])
                self.handlers[kind](sender, body)

    def _lose(self, link: _Link) -> None:
        self._selector.unregister(link.socket)
        self._links.pop(link.peer).socket.close()
        if not self.is_closed:
            self._on_problem(link.peer, f"Rank {self.ranks[link.peer]} has died. See that rank's output.")

    def _on_problem(self, sender: int, problem: str) -> None:
        if self.problem is None:
            self.problem = problem
            self._spread_problem(sender)

    def _spread_problem(self, sender: int) -> None:
        for peer in self._links.keys() - {sender}:
            self.post(peer, "problem", self.problem)

    def _relay(self) -> None:
        next_tick = time.monotonic() + TICK
        while not self.is_closed:
            try:
                self._poll(next_tick - time.monotonic())
                while self._calls:
                    function, args = self._calls.popleft()
                    function(*args)
                if time.monotonic() >= next_tick:
                    next_tick = time.monotonic() + TICK
                    for ticker in self.on_tick:
                        ticker()
            except Exception:
                self._report_own_error()
        self._jobs.put(None)
        while self.on_close:
            self.on_close.pop()()
        self._hang_up()

    def _poll(self, seconds: float) -> None:
        for key, events in self._selector.select(seconds):
            link = key.data
            if link is None:
                self._ear.recv_into(self._buffer)
                continue
            if events & selectors.EVENT_WRITE and self._write(link):
                self._selector.modify(link.socket, selectors.EVENT_READ, link)
            if events & selectors.EVENT_READ:
                self._read(link)

    def _hang_up(self) -> None:
        """To close a socket that has unread data would discard what it has not sent yet."""
        deadline = time.monotonic() + _SECONDS_TO_CLOSE
        while self._links and time.monotonic() < deadline:
            for link in self._links.values():
                with contextlib.suppress(OSError):
                    if not link.unsent:
                        link.socket.shutdown(socket.SHUT_WR)
            self._poll(TICK)
        self._close_sockets()
        self.handlers.clear()  # they hold this rank's shards
        self.on_tick.clear()
        self._calls.clear()
        self._buffer = memoryview(b"")

    def _close_sockets(self) -> None:
        for each in self._alarm, self._ear, *(link.socket for link in self._links.values()):
            each.close()

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            self._guarded(job)
            del job  # it may hold a tensor

    def _guarded(self, function: Callable[[], object]) -> None:
        try:
            function()
        except Exception:
            self._report_own_error()

    def _report_own_error(self) -> None:
        self.fail(f"On rank {self.ranks[self.rank]}, a thread of anyshard has failed:\n{traceback.format_exc()}")


_OPEN: weakref.WeakSet[Channel] = weakref.WeakSet()


def _close_in_child() -> None:
    """Or a data loader's workers would keep the connections of a dead rank open."""
    for channel in _OPEN:
        channel._close_sockets()


os.register_at_fork(after_in_child=_close_in_child)
