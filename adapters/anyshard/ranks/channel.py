"""Messages between ranks that need no call on the other side: a thread on each rank listens, over a gloo group."""

from __future__ import annotations

import contextlib
import datetime
import functools
import os
import pickle
import queue
import threading
import time
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.versions import groups

THREAD_PREFIX = "anyshard-channel"
_FOR_EVER = datetime.timedelta(days=365)
# Most messages fit in one frame of this size, whose first eight bytes give their length.
_FRAME = 256
_FRAME_TAG, _REST_TAG, FIRST_FREE_TAG = 0, 1, 2
_SECONDS_BETWEEN_CHECKS = 0.1
_SENDS_PER_SWEEP = 64


class Channel:
    def __init__(self, group: Any, ranks: tuple[int, ...], rank: int) -> None:
        self._group, self.ranks, self.rank, self.size = group, ranks, rank, len(ranks)
        #: By kind of message. They run on the listening thread, and must not wait.
        self.handlers: dict[str, Callable[[int, Any], None]] = {"leaving": self._on_leaving}
        #: Why the ranks cannot go on, and whether this one has found that out by a broken connection.
        self.problem: str | None = None
        self.has_found_loss = False
        self._is_closed = self._has_sent_stop = False
        self._process = os.getpid()
        self._sending = threading.Lock()
        self._sends: list[Any] = []
        self._jobs: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._threads = [
            threading.Thread(target=target, name=f"{THREAD_PREFIX}-{name}", daemon=True)
            for name, target in (("listen", self._listen), ("work", self._work))
        ]

    def start(self) -> None:
        """Once all handlers are in place."""
        for thread in self._threads:
            thread.start()

    @property
    def is_listening(self) -> bool:
        return self._threads[0].is_alive()

    def listen_on(self, seconds: float) -> None:
        """Until another rank closes the channel, at most."""
        self._threads[0].join(seconds)

    def send(self, peer: int, kind: str, body: Any = None) -> None:
        if os.getpid() != self._process:
            raise ShardingError(
                "A forked process cannot read a sharded tensor. Give it a plain copy, torch.from_numpy(tensor.numpy())."
            )
        if peer == self.rank:
            self.handlers[kind](peer, body)
            return
        data = pickle.dumps((kind, body))
        framed = torch.frombuffer(bytearray(len(data).to_bytes(8, "little") + data).ljust(_FRAME), dtype=torch.uint8)
        with self._sending, self._noting_loss(peer):
            self._sends.append(self._group.send([framed[:_FRAME]], peer, _FRAME_TAG))
            if len(framed) > _FRAME:
                self._sends.append(self._group.send([framed[_FRAME:]], peer, _REST_TAG))
            if len(self._sends) > _SENDS_PER_SWEEP:
                self._sweep()

    def send_bytes(self, peer: int, tag: int, data: torch.Tensor) -> None:
        with self._noting_loss(peer):
            self._group.send([data], peer, tag).wait(_FOR_EVER)

    def start_receiving(self, peer: int, tag: int, data: torch.Tensor) -> Callable[[], None]:
        """Returns the function that waits for the bytes."""
        work = self._group.recv([data], peer, tag)

        def finish() -> None:
            with self._noting_loss(peer):
                work.wait(_FOR_EVER)
            self.check()

        return finish

    def in_background(self, job: Callable[[], object]) -> None:
        self._jobs.put(job)

    def wait(self, event: threading.Event, seconds: float, is_in_vain: Callable[[], object] = bool) -> bool:
        """Like `event.wait`, but a problem ends it with an error."""
        deadline = time.monotonic() + seconds
        while not event.wait(min(deadline - time.monotonic(), _SECONDS_BETWEEN_CHECKS)):
            self.check()
            if time.monotonic() >= deadline or is_in_vain():
                return False
        return True

    def check(self) -> None:
        if self.problem is not None:
            raise ShardingError(self.problem)
        if self._is_closed:
            raise ShardingError(
                "The other ranks have ended. Register exit handlers that use the model after anyshard.shard()."
            )

    def tell_others(self, kind: str, body: Any = None) -> None:
        for peer in range(self.size):
            if peer != self.rank:
                self.send(peer, kind, body)

    def close(self, farewell: Any) -> None:
        """A thread that wakes while Python shuts down would abort the process. Only a message ends a listener, so
        one goes round all ranks.
        """
        self._pass_on_stop(farewell)
        self._threads[0].join(5)
        self._stop_working(5)

    def abandon(self, problem: str) -> None:
        """After a failure, of which the launcher must hear at once."""
        self._has_sent_stop = True
        self.tell_others("leaving", problem)
        self._threads[0].join(1)
        self._stop_working(0)

    def _stop_working(self, seconds: float) -> None:
        with self._sending:
            self._sweep()
        self._is_closed = True
        self._jobs.put(None)
        self._threads[1].join(0 if self._threads[0].is_alive() else seconds)
        groups.close_connections(self._group)  # so that no send stays under way
        self._threads[1].join(5)

    def _pass_on_stop(self, farewell: Any) -> None:
        with self._sending:
            has_sent, self._has_sent_stop = self._has_sent_stop, True
        if not has_sent:
            self.send((self.rank + 1) % self.size, "stop", farewell)

    def _on_leaving(self, peer: int, problem: str) -> None:
        self.problem = self.problem or problem
        self.send(peer, "stop")

    def _sweep(self) -> None:
        sends, self._sends = self._sends, []
        self._jobs.put(functools.partial(_finish_sends, sends))

    @contextlib.contextmanager
    def _noting_loss(self, peer: int | None) -> Any:
        try:
            yield
        except RuntimeError:
            if self.problem is None and not self._has_sent_stop:
                rank = "Another rank" if peer is None else f"Rank {self.ranks[peer]}"
                self.has_found_loss, self.problem = True, f"{rank} has died. See that rank's output."

    def _listen(self) -> None:
        memory = bytearray(_FRAME)
        frame = torch.frombuffer(memory, dtype=torch.uint8)
        with self._noting_loss(None):
            while True:
                work = self._group.recv_anysource([frame], _FRAME_TAG)
                work.wait(_FOR_EVER)
                peer, rest = work._source_rank(), bytearray(max(int.from_bytes(memory[:8], "little") + 8 - _FRAME, 0))
                if rest:
                    self._group.recv([torch.frombuffer(rest, dtype=torch.uint8)], peer, _REST_TAG).wait(_FOR_EVER)
                kind, body = pickle.loads(memory[8:] + rest)
                self.handlers[kind](peer, body)
                if kind == "stop":
                    self._pass_on_stop(body)
                if kind in ("stop", "leaving"):
                    return

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # it may hold a tensor


def _finish_sends(sends: list[Any]) -> None:
    for send in sends:
        with contextlib.suppress(RuntimeError):  # whoever waits for that rank finds out
            send.wait(_FOR_EVER)
