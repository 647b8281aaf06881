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

from anyshard.ranks.topology import Topology
from anyshard.ranks.watchdog import Watchdog
from anyshard.runtime.participants import Participants

#: The wish of a rank that needs nothing more. Lower wishes are served first.
_DONE = 1 << 62
_WISHES_PER_MEMBER = 1 << 24
_MAX_REMEMBERED = 100_000
_BACKWARD = "backward()"

_ON_EVERY_RANK = (
    "Every rank must call the model equally often. For uneven batches, or work on one rank, put all ranks inside "
    "`with model.gathered():`."
)


class Member(Protocol):
    topology: Topology
    number: int

    def join_collective(self, wish: int, is_mine: bool) -> None: ...

    def describe(self, wish: int) -> str: ...


class CollectiveOrder:
    def __init__(self, watchdog: Watchdog) -> None:
        self._watchdog, self._has_stepped = watchdog, False
        self._actions: dict[int, str] = {}
        self._members: weakref.WeakValueDictionary[int, Member] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()
        self._always_votes = False
        self._paths: dict[Any, Any] = {}
        self._remembered = 0
        # Held weakly, so that a backward pass that fails leaves nothing open.
        self._owners: weakref.WeakSet[Any] = weakref.WeakSet()
        self._call, self._is_routine, self._has_joined = "", False, False
        self._key: Any = None
        self.participants = Participants.UNKNOWN
        self._ways: dict[int, Any] | None = None
        #: The forwards that the next backward may belong to. Unlike what they used, all ranks agree on this.
        self._forwards: dict[Any, None] = {}

    def vote_always(self) -> None:
        self._always_votes = True

    def enrol(self, member: Member, always_votes: bool) -> int:
        number = next(self._numbers)
        self._members[number] = member
        self._always_votes |= always_votes
        return number

    def open(self, owner: object, call: str, key: Any, is_routine: bool) -> None:
        """Start a sequence. A routine one is part of a training step, and all ranks are trusted to make it."""
        if not self._owners:
            self._call, self._key, self._is_routine, self._has_joined = call, (call, key), is_routine, False
            self.participants = Participants.UNKNOWN
        self._owners.add(owner)

    @property
    def is_open(self) -> bool:
        return bool(self._owners)

    def note_participants(self, participants: Participants) -> None:
        if participants is not Participants.UNKNOWN:
            was_alone, self.participants = self.participants is Participants.ALONE, participants
            if participants is Participants.IRREGULAR or (was_alone and participants is Participants.ALL):
                self.participants, self._has_joined, self._ways = Participants.IRREGULAR, True, None

    def note_forward(self) -> None:
        if self.participants is not Participants.ALONE:
            self._forwards[self._key] = None

    def open_backward(self, owner: object, key: Any) -> None:
        self.open(owner, _BACKWARD, (key, *self._forwards), is_routine=True)
        self._forwards.clear()

    def abandon(self, owner: object) -> None:
        self._owners.discard(owner)

    def close(self, owner: object, member: Member) -> None:
        self._owners.discard(owner)
        is_expected = self._has_joined or self._is_routine or self.participants is Participants.ALL
        is_joint = not self._owners and is_expected and self.participants is not Participants.ALONE
        if is_joint:
            self._wait_for(_DONE, member)
        if self._has_stepped:
            self.note_step()

    def note_step(self) -> None:
        """A rank that skips an optimizer step leaves its shards behind. Within a sequence it has no fixed place."""
        self._has_stepped = self.is_open
        if not self._has_stepped:
            self._watchdog.record_once("step an optimizer")

    def take_turn(self, wish: int, member: Member) -> bool:
        """True if all ranks wish the same, and the caller runs it. False if it has been served among others."""
        return self._wait_for(member.number * _WISHES_PER_MEMBER + wish, member)

    def _wait_for(self, wish: int, member: Member) -> bool:
        topology = member.topology
        if topology.everyone.size == 1:
            return True
        watchdog = self._watchdog
        if watchdog.is_in_doubt:
            topology.roll_call.regroup(f"{self._call} after an error", "It is too late to join them.")
            watchdog.is_in_doubt = False
        if not self._has_joined:
            self._join(topology)
        ways = self._ways
        if ways is not None and len(ways) == 1:
            if wish in ways:
                self._ways = ways[wish]
                if wish != _DONE:
                    watchdog.record(self._describe(wish))
                    watchdog.check()
                return True
            topology.roll_call.regroup(
                f"a new path through {self._call}",
                f"Rank {topology.everyone.ranks[topology.everyone.rank]} was about to {self._describe(wish)}, where "
                f"earlier steps would {self._describe(next(iter(ways)))}.",
            )
        while True:
            lowest, is_agreed = self._vote(wish, member)
            if is_agreed:
                self._remember(wish)
                return True
            self._note_divergence(lowest)
            number, served = divmod(lowest, _WISHES_PER_MEMBER)
            self._members[number].join_collective(served, lowest == wish)
            if lowest == wish:
                return False

    def _join(self, topology: Topology) -> None:
        follows_paths = self._is_routine and not self._always_votes
        is_new = not self._is_routine or (follows_paths and self._key not in self._paths)
        if is_new and self.participants is Participants.UNKNOWN:
            topology.roll_call.barrier(self._call, advice=_ON_EVERY_RANK)
        self._has_joined = True
        self._ways = self._paths.setdefault(self._key, {}) if follows_paths else None

    def _vote(self, wish: int, member: Member) -> tuple[int, bool]:
        watchdog = self._watchdog
        watchdog.record("run backward" if self._call == _BACKWARD else "run forward")
        watchdog.check()
        highest, negated_lowest = member.topology.roll_call.maxima("a vote on the next collective", [wish, -wish])
        return -negated_lowest, -negated_lowest == highest

    def _remember(self, wish: int) -> None:
        if self._ways is not None and wish not in self._ways:
            self._remembered += 1
            self._ways[wish] = {}
        self._ways = None if self._ways is None else self._ways[wish]
        if self._remembered > _MAX_REMEMBERED:
            self._paths, self._remembered = {}, 0

    def _describe(self, wish: int) -> str:
        if wish not in self._actions:
            number, own = divmod(wish, _WISHES_PER_MEMBER)
            if (member := self._members.get(number)) is None:
                return "finish"
            self._actions[wish] = member.describe(own) + f" (model {number + 1})" * bool(number)
        return self._actions[wish]

    def _note_divergence(self, wish: int) -> None:
        self._ways = None
        if self._is_routine and not self._always_votes and self.participants is not Participants.IRREGULAR:
            self._always_votes = True
            warnings.warn(
                f"anyshard: in {self._call} only some ranks needed to {self._describe(wish)}. From now on the ranks "
                "agree on each collective, which is slower. Pass find_unused_parameters=True if this is meant.",
                stacklevel=2,
            )


def order_of(topology: Topology) -> CollectiveOrder:
    return topology.roll_call.connection.shared(CollectiveOrder, lambda: CollectiveOrder(topology.watchdog))
