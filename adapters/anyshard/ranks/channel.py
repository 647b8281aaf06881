"""Messages between ranks that need no call on the other side: a thread on each rank listens, over a gloo group.

A rank whose script has ended keeps listening until the others end too, since they may still need what it holds.
"""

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
_SECONDS_BETWEEN_PINGS = 1.0
_SENDS_PER_SWEEP = 64


class Channel:
    def __init__(self, group: Any, ranks: tuple[int, ...], rank: int) -> None:
        self._group, self.ranks, self.rank, self.size = group, ranks, rank, len(ranks)
        #: By kind of message. They run on the listening thread, and must not wait.
        self.handlers: dict[str, Callable[[int, Any], None]] = {"ping": _ignore, "leaving": self._on_leaving}
        self._lost: str | None = None
        self._is_closed = False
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

    def wait(self, event: threading.Event, seconds: float) -> bool:
        """Like `event.wait`, but a rank that has died ends it with an error."""
        deadline = time.monotonic() + seconds
        while not event.wait(min(deadline - time.monotonic(), _SECONDS_BETWEEN_PINGS)):
            if time.monotonic() >= deadline:
                return False
            self.tell_others("ping")
            if not event.is_set():
                self.check()
        return True

    def check(self) -> None:
        if self._is_closed:
            raise ShardingError(
                "The other ranks have ended. Register exit handlers that use the model after anyshard.shard()."
            )
        if self._lost is not None:
            raise ShardingError(f"{self._lost} has died, and held a part of the model. See that rank's output.")

    def tell_others(self, kind: str) -> None:
        for peer in range(self.size):
            if peer != self.rank:
                self.send(peer, kind)

    def close(self, with_others: bool) -> None:
        """A thread that wakes while Python shuts down would abort the process. Only a message ends the listener."""
        if with_others:
            self.send((self.rank + 1) % self.size, "stop")
        else:
            self.tell_others("leaving")
        self._threads[0].join(5 if with_others else 1)
        with self._sending:
            self._sweep()
        self._is_closed = True
        self._jobs.put(None)
        if not with_others:  # so that no send stays under way
            groups.close_connections(self._group)
        self._threads[1].join(5)

    def _on_leaving(self, peer: int, _: None) -> None:
        self._lost = self._lost or f"Rank {self.ranks[peer]}"
        self.send(peer, "stop")

    def _sweep(self) -> None:
        sends, self._sends = self._sends, []
        self._jobs.put(functools.partial(_finish_sends, sends))

    @contextlib.contextmanager
    def _noting_loss(self, peer: int | None) -> Any:
        try:
            yield
        except RuntimeError:
            self._lost = self._lost or ("Another rank" if peer is None else f"Rank {self.ranks[peer]}")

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
                if kind in ("stop", "leaving"):
                    return

    def _work(self) -> None:
        while (job := self._jobs.get()) is not None:
            job()
            del job  # it may hold a tensor


def _ignore(peer: int, body: None) -> None:
    pass


def _finish_sends(sends: list[Any]) -> None:
    for send in sends:
        with contextlib.suppress(RuntimeError):  # whoever waits for that rank finds out
            send.wait(_FOR_EVER)
