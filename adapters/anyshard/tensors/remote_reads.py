"""Gives other ranks this rank's parts, as they were when all last met, and fetches theirs.

No rank can be past that meeting's round while another still reads, since the next meeting needs all of them.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import queue
import threading
import weakref
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Callable, Protocol

import torch

from anyshard.errors import ShardingError
from anyshard.ranks.channel import Channel
from anyshard.tensors.expressions import Agreed
from anyshard.tensors.storage import GlobalStorage, Split
from anyshard.versions.streams import unshared_stream

# Small enough that a parent passes one on while the next arrives.
_BYTES_PER_MESSAGE = 1 << 20
#: A function at the top of its module. It gets the rank's place among those asked, its parts, and any arguments.
Job = Callable[..., Any]


class Responder(Protocol):
    """Something of a rank's that is no part of a global tensor, and that other ranks may ask for."""

    def answer(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclasses.dataclass(frozen=True)
class _Request:
    tag: int
    round: int
    names: list[int]
    #: The job or a responder's name, the rank's place among those asked, and the arguments. None to fetch one part.
    order: tuple[Job | Hashable, int, Any] | None = None


class Server:
    def __init__(self, channel: Channel, device: torch.device) -> None:
        self._channel, self._lock = channel, threading.Lock()
        self.parts: dict[int, torch.Tensor | None] = {}
        self.responders: weakref.WeakValueDictionary[Hashable, Responder] = weakref.WeakValueDictionary()
        self.round = 0
        self._index_of = {rank: index for index, rank in enumerate(channel.ranks)}
        #: The last round whose parts are in place, and the names of those that are still being computed.
        self._ready = 0, set[int]()
        self._postponed: list[tuple[int, _Request]] = []
        self._boxes: dict[int, queue.SimpleQueue[Any]] = {}
        self._tags = itertools.count()
        # The computation may be waiting, in a collective, for the very rank that asks.
        self._stream = unshared_stream(device) if device.type == "cuda" else None
        if self._stream is not None:
            channel.in_background(functools.partial(torch.cuda.set_device, device))
        channel.handlers.update(request=self._on_request, reply=self._on_reply)

    def publish(self, withheld: set[int] | None = None) -> None:
        """This round's parts are in place, but for those that are `withheld`."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        self._ready = self.round, withheld or set()
        if self._postponed:
            self._channel.call(self._serve_postponed)

    def preserve(self, name: int) -> None:
        """Before this rank writes to a part that others may yet ask for."""
        with self._lock, self._on_own_stream():
            part = self.parts[name]
            self.parts[name] = None if part is None else part.clone()
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def replace(self, name: int, old: torch.Tensor | None, new: torch.Tensor | None) -> None:
        """With the same values elsewhere. Afterwards no other rank's request reads the old memory."""
        with self._lock:
            if self.parts.get(name) is old:
                self.parts[name] = new

    def keep_on_host(self, name: int) -> None:
        """A part that only other ranks may still need. It takes no lock, since a finaliser calls it."""
        if (part := self.parts.get(name)) is not None:
            self.parts[name] = part.cpu()

    # Asking

    def fetch(self, source: Agreed, split: Split, timeout: float) -> torch.Tensor:
        whole, shard = torch.empty(split.numel, dtype=source.dtype, device="cpu"), split.team
        unfilled = {
            self._index_of[shard.ranks[rank]]: whole[start:stop].view(torch.uint8)
            for rank, start, stop in split.spans
            if rank != shard.rank
        }
        with self._mailbox() as (tag, box):
            for peer in unfilled:
                self._channel.send(peer, "request", _Request(tag, self._ready[0], [source.id]))
            if split.stop > split.start:
                if (part := self._on_host(source.id, self._ready[0])) is None:
                    raise self._refuse_reading(self._channel.rank, "has gone on to newer values")
                whole[split.start : split.stop] = part
            while unfilled:
                if (reply := self._channel.take(box, timeout)) is None:
                    cause = ", as when its GPU waits in a collective" * (self._stream is not None)
                    raise self._refuse_reading(
                        min(unfilled), f"did not have it ready within {timeout:g} seconds{cause}"
                    )
                peer, data = reply
                if data is None:
                    raise self._refuse_reading(peer, "has gone on to newer values")
                rest = unfilled.pop(peer)
                rest[: len(data)] = torch.frombuffer(data, dtype=torch.uint8)
                if len(rest) > len(data):
                    unfilled[peer] = rest[len(data) :]
        return split.from_span_order(whole).to(source.device)

    def run_on(
        self, ranks: Sequence[int], job: Job | Hashable, storages: Sequence[GlobalStorage], args: Any, timeout: float
    ) -> list[Any]:
        """`job` may also be the name of a responder."""
        names, peers = [each.expression.id for each in storages], [self._index_of[rank] for rank in ranks]
        replies: dict[int, tuple[Any, str | None]] = {}
        with self._mailbox() as (tag, box):
            for index, peer in enumerate(peers):
                self._channel.send(peer, "request", _Request(tag, self._ready[0], names, (job, index, args)))
            while len(replies) < len(peers):
                if (reply := self._channel.take(box, timeout)) is None:
                    raise ShardingError(
                        f"Only {len(replies)} of {len(ranks)} ranks were done within {timeout:g} seconds."
                    )
                replies[reply[0]] = reply[1]
        for _, failure in replies.values():
            if failure is not None:
                raise ShardingError(failure)
        return [replies[peer][0] for peer in peers]

    @contextlib.contextmanager
    def _mailbox(self) -> Iterator[tuple[int, queue.SimpleQueue[Any]]]:
        tag = next(self._tags)
        box = self._boxes[tag] = queue.SimpleQueue()
        try:
            yield tag, box
        finally:
            del self._boxes[tag]

    def _on_reply(self, peer: int, reply: tuple[int, Any]) -> None:
        if (box := self._boxes.get(reply[0])) is not None:
            box.put((peer, reply[1]))

    def _refuse_reading(self, peer: int, problem: str) -> ShardingError:
        return ShardingError(
            f"This rank reads a sharded tensor alone, and rank {self._channel.ranks[peer]}, which holds a part of it, "
            f"{problem}. Read it between an optimizer step and the next backward, or on every rank."
        )

    # Answering

    def _on_request(self, peer: int, request: _Request) -> None:
        self._postponed.append((peer, request))  # first, so that a `publish` at this moment cannot miss it
        self._serve_postponed()

    def _serve_postponed(self) -> None:
        ready_round, withheld = self._ready
        for peer, request in list(self._postponed):
            if request.round <= ready_round and withheld.isdisjoint(request.names):
                self._postponed.remove((peer, request))
                answer = self._send_part if request.order is None else self._run_job
                self._channel.in_background(functools.partial(answer, peer, request))

    def _send_part(self, peer: int, request: _Request) -> None:
        part = self._on_host(request.names[0], request.round)
        if part is None:
            self._channel.send(peer, "reply", (request.tag, None))
            return
        for piece in part.view(torch.uint8).split(_BYTES_PER_MESSAGE):
            data = bytearray((ctypes.c_char * len(piece)).from_address(piece.data_ptr()))
            self._channel.send(peer, "reply", (request.tag, data))

    def _run_job(self, peer: int, request: _Request) -> None:
        assert request.order is not None
        (job, index, args), result, failure = request.order, None, None
        try:
            parts = [self._on_host(name, request.round) for name in request.names]
            with self._on_own_stream():
                result = job(index, parts, *args) if callable(job) else self.responders[job].answer(*args)
        except Exception as error:
            failure = f"On rank {self._channel.ranks[self._channel.rank]}: {type(error).__name__}: {error}"
        self._channel.send(peer, "reply", (request.tag, (result, failure)))

    @contextlib.contextmanager
    def _on_own_stream(self) -> Iterator[None]:
        if self._stream is None:
            yield
            return
        # Leaving a stream's block sets the stream of the device that was current, which makes a context there.
        with torch.cuda.device(self._stream.device), torch.cuda.stream(self._stream):
            yield

    def _on_host(self, name: int, wanted_round: int) -> Any:
        """None if the ranks have met since, which takes a reader that has interrupted its own rank's meeting."""
        with self._lock, self._on_own_stream():
            part = self.parts.get(name)
            copy = None if part is None else part.to("cpu", copy=True)
        return copy if wanted_round == self.round else None
