"""Work that one rank does for all that ask, when they cannot be sure to meet. The first rank keeps the list."""

from __future__ import annotations

import collections
import queue
from collections.abc import Hashable
from typing import NamedTuple

from anyshard.ranks.channel import Channel

_MOST_REMEMBERED = 64


class Answer(NamedTuple):
    #: This rank is to do the work, and to call `finish`. Otherwise another has done it.
    is_mine: bool
    failure: str | None = None


class Claims:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._boxes: dict[Hashable, queue.SimpleQueue[Answer]] = {}
        self._taken: set[Hashable] = set()
        self._askers: dict[Hashable, list[int]] = collections.defaultdict(list)
        self._done: collections.OrderedDict[Hashable, Answer] = collections.OrderedDict()
        channel.handlers.update(claim=self._on_claim, finish=self._on_finish, claimed=self._on_answer)

    def claim(self, key: Hashable, can_work: bool, timeout: float) -> Answer | None:
        box = self._boxes[key] = queue.SimpleQueue()
        self._channel.send(0, "claim", (key, can_work))
        try:
            return self._channel.take(box, timeout)
        finally:
            del self._boxes[key]

    def finish(self, key: Hashable, failure: str | None) -> None:
        self._channel.send(0, "finish", (key, failure))

    def _on_claim(self, rank: int, claim: tuple[Hashable, bool]) -> None:
        key, can_work = claim
        if key in self._done:
            self._channel.post(rank, "claimed", (key, self._done[key]))
        elif can_work and key not in self._taken:
            self._taken.add(key)
            self._channel.post(rank, "claimed", (key, Answer(is_mine=True)))
        else:
            self._askers[key].append(rank)

    def _on_finish(self, worker: int, outcome: tuple[Hashable, str | None]) -> None:
        key, failure = outcome
        self._taken.remove(key)
        self._done[key] = Answer(is_mine=False, failure=failure)
        if len(self._done) > _MOST_REMEMBERED:
            self._done.popitem(last=False)
        for rank in self._askers.pop(key, ()):
            self._channel.post(rank, "claimed", (key, self._done[key]))

    def _on_answer(self, first: int, answer: tuple[Hashable, Answer]) -> None:
        if (box := self._boxes.get(answer[0])) is not None:
            box.put(answer[1])
