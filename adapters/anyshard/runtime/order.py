"""Keeps the ranks' collectives in one order, at no cost while every step takes the same path.

All ranks remember the same paths: the sequences of collectives that earlier calls made. Where only
one way on is known, a rank that takes it just goes ahead. Anywhere else the ranks vote, and each
joins in the others' collectives until its own turn comes. A rank that leaves the only known way
cannot vote, since the others may have gone ahead, so it first calls the roll.

Models on one process group share one order, since one backward can run through several of them.
"""

from __future__ import annotations

import itertools
import warnings
import weakref
from typing import Any, Protocol

from anyshard.errors import ShardingError
from anyshard.ranks.ballot import Ballot
from anyshard.ranks.topology import Topology
from anyshard.runtime.company import Company
from anyshard.versions import groups

#: The wish of a rank that needs nothing more. Lower wishes are served first.
_DONE = 1 << 62
_WISHES_PER_MEMBER = 1 << 24
_MAX_REMEMBERED = 100_000

_ON_EVERY_RANK = (
    "Every rank must call the model equally often. For uneven batches, or work on one rank, put all ranks inside "
    "`with model.gathered():`."
)


class Member(Protocol):
    topology: Topology
    ballot: Ballot
    number: int

    def serve(self, wish: int, is_mine: bool) -> None: ...

    def describe(self, wish: int) -> str: ...


class CollectiveOrder:
    def __init__(self) -> None:
        self._members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._always_votes = False
        self._paths: dict[Any, Any] = {}
        self._remembered = 0
        # Held weakly, so that a backward pass that fails leaves nothing open.
        self._owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._call, self._is_routine, self._has_joined = "", False, False
        self._key: Any = None
        self.company = Company.UNKNOWN
        self._ways: dict[int, Any] | None = None
        #: The forwards that the next backward may belong to. Unlike what they used, all ranks agree on this.
        self._forwards: dict[Any, None] = {}

    def enrol(self, member: Member, always_votes: bool) -> int:
        number = next(self._numbers)
        self._members[number] = member
        self._always_votes |= always_votes
        return number

    def open(self, owner: object, call: str, key: Any, is_routine: bool) -> None:
        """Start a sequence. A routine one is part of a training step, and all ranks are trusted to make it."""
        if not self._owners:
            self._call, self._key, self._is_routine, self._has_joined = call, (call, key), is_routine, False
            self.company = Company.UNKNOWN
        self._owners.add(owner)

    @property
    def is_open(self) -> bool:
        return bool(self._owners)

    def note_company(self, company: Company) -> None:
        if company is not Company.UNKNOWN:
            was_alone, self.company = self.company is Company.ALONE, company
            if company is Company.IRREGULAR or (was_alone and company is Company.ALL):
                self.company, self._has_joined, self._ways = Company.IRREGULAR, True, None

    def note_forward(self) -> None:
        if self.company is not Company.ALONE:
            self._forwards[self._key] = None

    def open_backward(self, owner: object, key: Any) -> None:
        self.open(owner, "backward()", (key, *self._forwards), is_routine=True)
        self._forwards.clear()

    def abandon(self, owner: object) -> None:
        self._owners.discard(owner)

    def close(self, owner: object, member: Member) -> None:
        self._owners.discard(owner)
        is_expected = self._has_joined or self._is_routine or self.company is Company.ALL
        if not self._owners and is_expected and self.company is not Company.ALONE:
            self._wait_for(_DONE, member)

    def take_turn(self, wish: int, member: Member) -> bool:
        """True if all ranks wish the same, and the caller runs it. False if it has been served among others."""
        return self._wait_for(member.number * _WISHES_PER_MEMBER + wish, member)

    def _wait_for(self, wish: int, member: Member) -> bool:
        topology = member.topology
        if topology.everyone.size == 1:
            return True
        if not self._has_joined:
            self._join(topology)
        ways = self._ways
        if ways is not None and len(ways) == 1:
            if wish in ways:
                self._ways = ways[wish]
                return True
            topology.roll_call.meet(
                f"A new path through {self._call}",
                advice=f"This rank was about to {self._describe(wish)}, where earlier steps would "
                f"{self._describe(next(iter(ways)))}. If ranks run different units, pass find_unused_parameters=True.",
            )
        while True:
            lowest, is_agreed = self._vote(wish, member.ballot)
            if is_agreed:
                self._remember(wish)
                return True
            self._note_divergence(lowest)
            number, served = divmod(lowest, _WISHES_PER_MEMBER)
            self._members[number].serve(served, lowest == wish)
            if lowest == wish:
                return False

    def _join(self, topology: Topology) -> None:
        follows_paths = self._is_routine and not self._always_votes
        is_new = not self._is_routine or (follows_paths and self._key not in self._paths)
        if is_new and self.company is Company.UNKNOWN:
            topology.roll_call.meet(self._call, advice=_ON_EVERY_RANK)
        self._has_joined = True
        self._ways = self._paths.setdefault(self._key, {}) if follows_paths else None

    def _vote(self, wish: int, ballot: Ballot) -> tuple[int, bool]:
        try:
            highest, negated_lowest = ballot.maxima([wish, -wish])
        except RuntimeError as error:
            if not groups.means_lost_peer(error):
                raise
            raise ShardingError(
                f"Another rank left {self._call} when this one was about to {self._describe(wish)}: see that rank's "
                f"output. {_ON_EVERY_RANK} The transport said: {error}"
            ) from error
        return -negated_lowest, -negated_lowest == highest

    def _remember(self, wish: int) -> None:
        if self._ways is not None and wish not in self._ways:
            self._remembered += 1
            self._ways[wish] = {}
        self._ways = None if self._ways is None else self._ways[wish]
        if self._remembered > _MAX_REMEMBERED:
            self._paths, self._remembered = {}, 0

    def _describe(self, wish: int) -> str:
        member = self._members.get(wish // _WISHES_PER_MEMBER)
        return "finish" if member is None else member.describe(wish % _WISHES_PER_MEMBER)

    def _note_divergence(self, wish: int) -> None:
        self._ways = None
        if self._is_routine and not self._always_votes and self.company is not Company.IRREGULAR:
            self._always_votes = True
            warnings.warn(
                f"anyshard: in {self._call} only some ranks needed to {self._describe(wish)}. From now on the ranks "
                "agree on each collective, which is slower. Pass find_unused_parameters=True if this is meant.",
                stacklevel=2,
            )


_BY_GROUP: weakref.WeakKeyDictionary[Any, CollectiveOrder] = weakref.WeakKeyDictionary()


def order_of(topology: Topology) -> CollectiveOrder:
    return _BY_GROUP.setdefault(topology.everyone.group, CollectiveOrder())
