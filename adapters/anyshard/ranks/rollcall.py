"""Check that every rank has made the same call, before a collective can hang on one that has not.

It runs over the process group's key-value store, so a failed roll call can name the missing ranks
and leaves the group usable. Each round has one verdict, which the first rank to know it sets.
"""

from __future__ import annotations

import collections
import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

from anyshard.errors import ShardingError, name_ranks
from anyshard.ranks.watchdog import MOST_ASKED, Wait, Watchdog
from anyshard.versions import groups
from anyshard.versions.store import claim, forget, peek

# How a verdict starts. The ranks' values follow `_PRESENT`, and a message follows the colons.
_PENDING, _PRESENT, _ABANDONED, _FAILED = "pending", "present", "abandoned:", "failed:"
_OTHER_TRAILS = _FAILED + "The ranks are out of step."

# Counted per set of ranks, not per model, so that ranks calling different models are told so.
_ROUNDS: collections.Counter[str] = collections.Counter()
_SECONDS_TO_NAME = 10


class _Offer(NamedTuple):
    text: str
    #: How many of the first ranks have one.
    ranks: int


class RollCall:
    def __init__(self, ranks: tuple[int, ...], rank: int, timeout: float, channel: str = "main") -> None:
        self.ranks, self.rank, self.timeout = ranks, rank, timeout
        team = hashlib.sha256(repr(ranks).encode()).hexdigest()[:12]
        # torchrun keeps its store when it restarts the ranks.
        self._prefix = f"anyshard/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{team}/{channel}"
        self._store = groups.default_store()
        #: From the first model of these ranks on.
        self.watchdog: Watchdog | None = None
        self._is_main = channel == "main"

    @property
    def rounds(self) -> int:
        """How many this rank has begun."""
        return _ROUNDS[self._prefix]

    def on_channel(self, channel: str) -> RollCall:
        """A roll call with rounds of its own, for use in another thread."""
        other = RollCall(self.ranks, self.rank, self.timeout, channel)
        other.watchdog = self.watchdog
        return other

    def barrier(self, call: str, failure: BaseException | None = None, advice: str = "") -> None:
        """Wait for every rank. If one brings a `failure`, all raise it."""
        self._call_roll(call, failure, None, advice)

    def exchange(self, call: str, value: Any) -> list[Any]:
        """Every rank's JSON value."""
        if len(self.ranks) == 1:
            return [value]
        distinct, places = json.loads(self._call_roll(call, None, _Offer(json.dumps(value), len(self.ranks)), ""))
        values = [json.loads(text) for text in distinct]
        if len(values) == 1:
            return values * len(self.ranks)
        return [values[place] for place in places]

    def from_first(self, call: str, value: Any) -> Any:
        """The first rank's JSON value."""
        if len(self.ranks) == 1:
            return value
        offer = _Offer(json.dumps(value if self.rank == 0 else None), 1)
        distinct, _ = json.loads(self._call_roll(call, None, offer, ""))
        return json.loads(distinct[0])

    def first_does(self, call: str, work: Callable[[], object]) -> None:
        """The first rank works, and waits for no one. Another that makes the call in the same step waits for it."""
        key = f"{self._prefix}/done/{self.watchdog.digest if self.watchdog else 0}"
        _ROUNDS[key] += 1
        key, deadline = f"{key}/{_ROUNDS[key]}", time.monotonic() + self.timeout
        if self.rank == 0:
            try:
                work()
            except Exception as error:
                claim(self._store, key, _FAILED + _describe(call, error))
                raise
            claim(self._store, key, _PRESENT)
        with self._needing_the_store():
            while (verdict := peek(self._store, key)) is None and time.monotonic() < deadline and not self._problem():
                time.sleep(0.02)
        if verdict != _PRESENT:
            missed = (
                f"{call} was called on rank {self.ranks[self.rank]} and not on the first, which alone does the work."
            )
            raise ShardingError(verdict.removeprefix(_FAILED) if verdict else self._problem() or missed)

    @contextlib.contextmanager
    def sharing_errors(self, call: str) -> Iterator[None]:
        """Run local work. If it fails on any rank, it fails on all."""
        try:
            yield
        except Exception as error:
            self.barrier(call, error)
        else:
            self.barrier(call)

    def _call_roll(self, call: str, failure: BaseException | None, offer: _Offer | None, advice: str) -> str:
        verdict = _PRESENT if failure is None else _FAILED + _describe(call, failure)
        watchdog = self.watchdog if self._is_main else None
        waiting = contextlib.nullcontext(Wait(call)) if watchdog is None else watchdog.waiting(call)
        with waiting as wait, self._needing_the_store():
            while len(self.ranks) > 1:
                _ROUNDS[self._prefix] += 1
                key = f"{self._prefix}/{_ROUNDS[self._prefix]}"
                # The others gave up on this round before we came, so they are at a later one.
                if not self._verdict(key).startswith(_ABANDONED):
                    if offer is not None and self.rank < offer.ranks:
                        self._store.set(f"{self._prefix}/value/{self.rank}", offer.text)
                    verdict = self._attend(key, wait, failure, offer, advice, watchdog.digest if watchdog else 0)
                    break
        if watchdog is not None and verdict == _OTHER_TRAILS:
            raise watchdog.refuse_other_trails(call)
        if watchdog is not None:
            watchdog.note_refusal(verdict.split(":", 1)[1] if verdict.startswith(_ABANDONED) else None)
        if not verdict.startswith(_PRESENT):
            if isinstance(failure, ShardingError):
                raise failure
            raise ShardingError(verdict.split(":", 1)[1]) from failure
        return verdict.removeprefix(_PRESENT)

    def _attend(
        self, key: str, wait: Wait, failure: BaseException | None, offer: _Offer | None, advice: str, trail: int
    ) -> str:
        store, me, call = self._store, self.ranks[self.rank], wait.call
        if problem := self._problem():
            return _ABANDONED + problem
        store.set(f"{self._prefix}/seen/{self.rank}", str(_ROUNDS[self._prefix]))
        arrival = claim(store, f"{key}/call", f"{me} {trail} {call}")
        first, first_trail, first_call = arrival.split(" ", 2)
        if first_trail != str(trail):
            claim(store, f"{key}/trails", _OTHER_TRAILS)
        elif first_call != call:
            problem = (
                f"Rank {first} called {first_call} while rank {me} called {call}. All ranks must make the same calls."
            )
        elif failure is not None:
            problem = f"On rank {me}: {_describe(call, failure)}"
        if problem:
            claim(store, f"{key}/problem", _FAILED + problem)
        if store.add(f"{key}/count", 1) == len(self.ranks):
            self._forget_previous_round()
            self._decide(key, peek(store, f"{key}/trails") or peek(store, f"{key}/problem") or self._joined(offer))
        deadline, pause = time.monotonic() + self.timeout, 3e-4
        # Polled: on old torch a store's own wait breaks the connection when it times out.
        while (verdict := self._verdict(key)) == _PENDING:
            if problem := self._problem():
                self._decide(key, _ABANDONED + problem)
            elif time.monotonic() > deadline or wait.obstacle:
                # One rank looks up who is missing. If that one dies meanwhile, the next takes over.
                turn = int(max(time.monotonic() - deadline, 0) / _SECONDS_TO_NAME)
                if store.add(f"{key}/naming/{turn}", 1) == 1:
                    self._decide(key, _ABANDONED + self._name_missing(wait, advice))
            time.sleep(pause)
            pause = min(pause * 1.3, 0.05)
        if verdict.startswith(_FAILED):
            self._wait_until_all_know(key)
        return verdict

    def _joined(self, offer: _Offer | None) -> str:
        """The last rank to come reads the values and puts them in the verdict, so each other rank reads just one."""
        if offer is None:
            return _PRESENT
        texts = [self._store.get(f"{self._prefix}/value/{rank}").decode() for rank in range(offer.ranks)]
        distinct = {text: place for place, text in enumerate(dict.fromkeys(texts))}
        places = [distinct[text] for text in texts] if len(distinct) > 1 else []
        return _PRESENT + json.dumps([list(distinct), places])

    def _problem(self) -> str | None:
        """Another thread's calls go on after the script's end."""
        return None if self.watchdog is None else self.watchdog.problem(counts_endings=self._is_main)

    def _forget_previous_round(self) -> None:
        """Every rank is past it. Without this the store would grow for as long as the run lasts."""
        with contextlib.suppress(RuntimeError):  # not every store can delete
            for name in ("call", "count", "trails", "problem", "verdict"):
                forget(self._store, f"{self._prefix}/{_ROUNDS[self._prefix] - 1}/{name}")

    def _wait_until_all_know(self, key: str) -> None:
        """A rank that raises may exit and take the store with it, so first let the others read why."""
        deadline, step, pause = time.monotonic() + 5, 1, 2e-4
        with contextlib.suppress(RuntimeError):
            while self._store.add(f"{key}/told", step) < len(self.ranks) and time.monotonic() < deadline:
                step, pause = 0, min(pause * 1.3, 0.05)
                time.sleep(pause)

    def _verdict(self, key: str) -> str:
        return peek(self._store, f"{key}/verdict") or _PENDING

    def _decide(self, key: str, verdict: str) -> None:
        claim(self._store, f"{key}/verdict", verdict)

    def _name_missing(self, wait: Wait, advice: str) -> str:
        missing = [
            rank
            for index, rank in enumerate(self.ranks)
            if self._store.add(f"{self._prefix}/seen/{index}", 0) != _ROUNDS[self._prefix]
        ]
        waited = "" if wait.obstacle else f" within {self.timeout:g} seconds"
        places = self.watchdog.whereabouts(missing[:MOST_ASKED]) if self.watchdog else ""
        if not advice:
            if_late = ", or raise the timeout option" if waited else ""
            advice = f"Move it out of any `if rank == 0`{if_late}."
        return (
            f"{wait.call} must be called on every rank, but {name_ranks(missing)} did not call it{waited}."
            f"{wait.obstacle}{places} {advice}"
        )

    @contextlib.contextmanager
    def _needing_the_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            cause = None if self.watchdog is None else self.watchdog.explanation()
            lost = ShardingError(cause or "Lost contact with the other ranks. One of them has exited: see its output.")
            raise lost from error


def _describe(call: str, failure: BaseException) -> str:
    return str(failure) if isinstance(failure, ShardingError) else f"{call} failed: {type(failure).__name__}: {failure}"
