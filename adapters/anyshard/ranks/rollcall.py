"""Checks that every rank has made the same call, before a collective can hang on one that has not.

A roll call is a meeting that needs all ranks. If it fails, it names the missing ones, and leaves the group usable.
"""

from __future__ import annotations

import collections
import contextlib
import json
import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, Callable

from anyshard.errors import ShardingError
from anyshard.ranks.connection import Connection
from anyshard.ranks.referee import Marks, Urgency
from anyshard.ranks.rendezvous import Failure, Interrupted, Point, Rendezvous, Reports
from anyshard.ranks.signals import SIGNALS
from anyshard.ranks.tree import ranks_in


class RollCall:
    def __init__(self, connection: Connection, timeout: float, is_background: bool = False) -> None:
        self.connection, self.timeout = connection, timeout
        self.ranks, self.rank = connection.ranks, connection.rank
        #: None for a single rank.
        self.rendezvous: Rendezvous | None = connection.in_background if is_background else connection.rendezvous

    def for_background(self) -> RollCall:
        """One with meetings of its own, for use in another thread."""
        return RollCall(self.connection, self.timeout, is_background=True)

    def barrier(self, call: str, failure: BaseException | None = None, advice: str = "") -> None:
        """Wait for every rank. If one brings a `failure`, all raise it."""
        try:
            self._call_roll(call, None if failure is None else Failure(_describe(call, failure)), advice)
        except ShardingError as error:
            if isinstance(failure, ShardingError):
                raise failure from failure.__cause__
            raise error from failure

    def regroup(self, call: str, advice: str) -> None:
        """Within a forward or backward. Ranks that do not come have begun a collective that this one will not join."""
        self._meet(Point(Urgency.REQUIRED, call, advice=advice, is_midway=True), None)

    def exchange(self, call: str, value: Any) -> list[Any]:
        """Every rank's JSON value."""
        reports = self._call_roll(call, json.dumps(value))
        values = [json.loads(reports[0][0])] * len(self.ranks)
        for text, ranks in reports[1:]:
            other = json.loads(text)
            for rank in ranks_in(ranks):
                values[rank] = other
        return values

    def from_first(self, call: str, value: Any) -> Any:
        """The first rank's JSON value."""
        reports = self._call_roll(call, json.dumps(value if self.rank == 0 else None))
        return next(json.loads(text) for text, ranks in reports if ranks & 1)

    def maxima(self, call: str, values: Sequence[int]) -> list[int]:
        """Within a forward or backward: the highest value that any rank has in each position."""
        if self.rendezvous is None:
            return list(values)
        return self.rendezvous.maxima(call, values, self.connection.patience)

    @contextlib.contextmanager
    def sharing_errors(self, call: str) -> Iterator[None]:
        """Run local work. If it fails on any rank, it fails on all."""
        try:
            yield
        except Exception as error:
            self.barrier(call, error)
        else:
            self.barrier(call)

    def is_stuck_without(self, marks: Marks) -> bool:
        """Whether this rank needs one that has those marks before it can go on."""
        assert self.rendezvous is not None
        point, own = self.rendezvous.point, self.connection.watchdog.marks()
        is_further = any(own.get(name, 0) > count for name, count in marks.items())
        return is_further or (point is not None and point.urgency >= Urgency.REQUIRED)

    def first_does(self, call: str, work: Callable[[], object]) -> None:
        """The first rank works, and waits for no one. Another that makes the call in the same step waits for it."""
        self.one_does(call, self.connection.watchdog.digest, work if self.rank == 0 else None)

    def one_does(self, call: str, occasion: Hashable, work: Callable[[], object] | None) -> None:
        """Of the ranks that come on this occasion and can work, the earliest does. All that come get its outcome."""
        counts: collections.Counter[Hashable] = self.connection.shared("occasions", collections.Counter)
        counts[call, occasion] += 1
        claims, key = self.connection.claims, (call, occasion, counts[call, occasion])
        if claims is None:
            assert work is not None
            work()
            return
        answer = claims.claim(key, work is not None, self.timeout)
        if answer is None:
            raise ShardingError(
                f"{call} was called on rank {self.ranks[self.rank]}, and the rank that does the work has not done it "
                f"within {self.timeout:g} seconds. Call it on the first rank too."
            )
        if answer.failure is not None:
            raise ShardingError(answer.failure)
        if answer.is_mine and work is not None:
            try:
                work()
            except BaseException as error:
                claims.finish(key, _describe(call, error))
                raise
            claims.finish(key, None)

    def is_regular_save(self, call: str, request: object, progress: object) -> bool:
        """False if a signal has found the ranks at different moments. With no signal, all of them must come."""
        while self.rendezvous is not None:
            urgency = Urgency.READ if SIGNALS.is_recent else Urgency.REQUIRED
            # After a handler that has only set a flag, a rank that is late will still come.
            cost = 0 if SIGNALS.is_interrupting else math.inf
            point = Point(urgency, call, "after a signal?", cost, is_last_save=True)
            reports = self._meet(point, (SIGNALS.is_recent, request, (self.connection.watchdog.digest, progress)))
            if reports is None:
                return False
            signalled, requests, moments = zip(*(each for each, _ in reports))
            if not any(signalled) or len(set(requests)) == len(set(moments)) == 1:
                break
            if SIGNALS.is_recent or len(set(requests)) == 1:
                return False
            # This rank has met another's handler, and its own save is still to come.
        return True

    def _meet(self, point: Point, report: Any) -> Reports | None:
        assert self.rendezvous is not None
        while True:
            try:
                return self.rendezvous.meet(point, report, self.timeout)
            except Interrupted:
                SIGNALS.deliver()

    def _call_roll(self, call: str, report: Failure | str | None, advice: str = "") -> Reports:
        if self.rendezvous is None:
            if isinstance(report, Failure):
                raise ShardingError(report.message)
            return [(report, 1)]
        point = Point(Urgency.REQUIRED, call, "roll call")
        reports = self._meet(point._replace(advice=advice or point.advice), report)
        assert reports is not None
        failures = [(next(ranks_in(ranks)), each.message) for each, ranks in reports if isinstance(each, Failure)]
        if failures:
            rank, message = min(failures)
            raise ShardingError(f"On rank {self.ranks[rank]}: {message}")
        return reports


def _describe(call: str, failure: BaseException) -> str:
    return str(failure) if isinstance(failure, ShardingError) else f"{call} failed: {type(failure).__name__}: {failure}"
