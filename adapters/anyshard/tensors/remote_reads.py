"""Gives other ranks this rank's parts, as they were when all last met, and fetches theirs.

No rank can be past that meeting's round while another still reads, since the next meeting needs all of them.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import threading
import time
import weakref
from collections.abc import Hashable, Sequence
from typing import Any, Callable, Protocol

import torch

from anyshard.errors import ShardingError, name_ranks
from anyshard.ranks.channel import FIRST_FREE_TAG, Channel
from anyshard.tensors.expressions import Agreed
from anyshard.tensors.storage import GlobalStorage, Split
from anyshard.versions.streams import unshared_stream

_TAGS = 1 << 30
#: A function at the top of its module. It gets the rank's place among those asked, its parts, and any arguments.
Job = Callable[..., Any]


class Responder(Protocol):
    """Something of a rank's that is no part of a global tensor, and that other ranks may ask for."""

    def answer(self, *args: Any, **kwargs: Any) -> Any: ...


@dataclasses.dataclass
class _Fetch:
    target: torch.Tensor
    answered: threading.Event = dataclasses.field(default_factory=threading.Event)
    #: Waits for the bytes. None if the other rank no longer has them.
    finish: Callable[[], object] | None = None


@dataclasses.dataclass
class _Outcomes:
    """Of a job that several ranks run."""

    count: int
    results: dict[int, Any] = dataclasses.field(default_factory=dict)
    failures: list[str] = dataclasses.field(default_factory=list)
    are_complete: threading.Event = dataclasses.field(default_factory=threading.Event)


class Server:
    def __init__(self, channel: Channel, device: torch.device) -> None:
        self._channel, self._lock, self._listing = channel, threading.Lock(), threading.Lock()
        self.parts: dict[int, torch.Tensor | None] = {}
        self.responders: weakref.WeakValueDictionary[Hashable, Responder] = weakref.WeakValueDictionary()
        self.round = 0
        #: The round since which each part has been as it is. Infinite for those that any step may write.
        self.since: dict[int, float] = {}
        self._index_of = {rank: index for index, rank in enumerate(channel.ranks)}
        self.ready_round, self._withheld = 0, set[int]()
        self._postponed: list[tuple[int, Any]] = []
        self._fetches: dict[int, _Fetch] = {}
        self._tags = itertools.count()
        # The computation may be waiting, in a collective, for the very rank that asks.
        self._stream = unshared_stream(device) if device.type == "cuda" else None
        self._outcomes: dict[int, _Outcomes] = {}
        channel.handlers.update(fetch=self._on_request, part=self._on_answer, done=self._on_done)

    def publish(self, withheld: set[int] | None = None) -> None:
        """This round's parts are in place, but for those that are `withheld`, which are still being computed."""
        if self._stream is not None:
            self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with self._listing:
            self.ready_round, self._withheld = self.round, withheld or set()
            postponed, self._postponed = self._postponed, []
        for request in postponed:
            self._on_request(*request)

    def wait_for_publication(self) -> None:
        wanted, deadline = self.round, time.monotonic() + 60
        while self.ready_round < wanted and time.monotonic() < deadline:
            time.sleep(0.01)

    def preserve(self, name: int) -> None:
        """Before this rank writes to a part that others may yet ask for."""
        with self._lock, self._on_own_stream():
            part = self.parts[name]
            self.parts[name] = None if part is None else part.clone()
        if self._stream is not None:
            torch.cuda.current_stream(self._stream.device).wait_stream(self._stream)

    def fetch(self, source: Agreed, split: Split, wanted_round: int, timeout: float) -> torch.Tensor:
        whole, fetches = torch.empty(split.numel, dtype=source.dtype, device="cpu"), {}
        for rank, start, stop in split.spans:
            if rank != split.topology.shard.rank:
                peer, tag = self._index_of[split.topology.shard.ranks[rank]], FIRST_FREE_TAG + next(self._tags) % _TAGS
                fetches[peer] = self._fetches[tag] = _Fetch(whole[start:stop].view(torch.uint8))
                self._channel.send(peer, "fetch", (tag, wanted_round, source.id))
        if split.stop > split.start:
            if (part := self._on_host(source.id, wanted_round)) is None:
                raise ShardingError(_unanswered([self._channel.ranks[self._channel.rank]], True, timeout))
            whole[split.start : split.stop] = part
        for peer, fetch in fetches.items():
            if not self._channel.wait(fetch.answered, timeout) or fetch.finish is None:
                raise ShardingError(_unanswered([self._channel.ranks[peer]], fetch.answered.is_set(), timeout))
            fetch.finish()
        return whole.to(source.device)

    def run_on(
        self, ranks: Sequence[int], job: Job | Hashable, storages: Sequence[GlobalStorage], args: Any, timeout: float
    ) -> list[Any]:
        """`job` may also be the name of a responder."""
        tag, names = next(self._tags), [storage.expression.id for storage in storages]
        outcomes = self._outcomes[tag] = _Outcomes(len(ranks))
        for index, rank in enumerate(ranks):
            self._channel.send(self._index_of[rank], "fetch", (tag, self.ready_round, names, (job, index, args)))
        try:
            if not self._channel.wait(outcomes.are_complete, timeout):
                done = len(outcomes.results)
                raise ShardingError(f"Only {done} of {len(ranks)} ranks were done within {timeout:g} seconds.")
        finally:
            del self._outcomes[tag]
        if outcomes.failures:
            raise ShardingError(outcomes.failures[0])
        return [outcomes.results[index] for index in range(len(ranks))]

    def _run_job(self, peer: int, tag: int, wanted_round: int, names: list[int], order: Any) -> None:
        (job, index, args), result, failure = order, None, None
        try:
            parts = [self._on_host(name, wanted_round) for name in names]
            with self._on_own_stream():
                result = job(index, parts, *args) if callable(job) else self.responders[job].answer(*args)
        except Exception as error:
            failure = f"On rank {self._channel.ranks[self._channel.rank]}: {type(error).__name__}: {error}"
        self._channel.send(peer, "done", (tag, index, result, failure))

    def _on_done(self, peer: int, report: tuple[int, int, Any, str | None]) -> None:
        tag, index, result, failure = report
        if (outcomes := self._outcomes.get(tag)) is not None:
            if failure is not None:
                outcomes.failures.append(failure)
            outcomes.results[index] = result
            if len(outcomes.results) == outcomes.count:
                outcomes.are_complete.set()

    def _on_own_stream(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if self._stream is None else torch.cuda.stream(self._stream)

    def _on_host(self, name: int, wanted_round: int) -> Any:
        """None if it has changed since that round, which only a reader on another thread can ask for."""
        with self._lock, self._on_own_stream():
            part = self.parts.get(name)
            copy = None if part is None else part.to("cpu", copy=True)
        return copy if wanted_round == self.round or self.since.get(name, math.inf) <= wanted_round else None

    def _on_request(self, peer: int, request: tuple[Any, ...]) -> None:
        """For one part's bytes, or to run a job on several parts."""
        answer, names = (self._answer, request[2:]) if len(request) == 3 else (self._run_job, request[2])
        with self._listing:
            if request[1] > self.ready_round or not self._withheld.isdisjoint(names):
                self._postponed.append((peer, request))
                return
        self._channel.in_background(functools.partial(answer, peer, *request))

    def _answer(self, peer: int, tag: int, wanted_round: int, name: int) -> None:
        part = self._on_host(name, wanted_round)
        self._channel.send(peer, "part", (tag, part is not None))
        if part is not None:
            self._channel.send_bytes(peer, tag, part.view(torch.uint8))

    def _on_answer(self, peer: int, answer: tuple[int, bool]) -> None:
        tag, has_it = answer
        fetch = self._fetches.pop(tag)
        fetch.finish = self._channel.start_receiving(peer, tag, fetch.target) if has_it else None
        fetch.answered.set()


def _unanswered(ranks: Sequence[int], is_past: bool, timeout: float) -> str:
    problem = "has gone on to newer values" if is_past else f"did not have it ready within {timeout:g} seconds"
    return (
        f"This rank reads a sharded tensor alone, and {name_ranks(ranks)}, which holds a part of it, {problem}. Read "
        "it on the training thread between an optimizer step and the next backward, or on every rank."
    )
