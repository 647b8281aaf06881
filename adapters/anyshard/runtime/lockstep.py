"""Keeps the ranks' collectives in one order, at no cost while every step takes the same path.

All ranks remember the same paths: the sequences of collectives that earlier calls made. Where only
one way on is known, a rank that takes it just goes ahead. Anywhere else the ranks vote, and each
joins in the others' collectives until its own turn comes. A rank that leaves the only known way
cannot vote, since the others may have gone ahead, so it first calls the roll.
"""

from __future__ import annotations

import warnings
from typing import Any, Callable

import torch
import torch.distributed as dist

from anyshard.topology import Topology

#: The wish of a rank that needs nothing more. Lower wishes are served first.
DONE = 1 << 40
_MAX_REMEMBERED = 100_000

_ON_EVERY_RANK = (
    "Every rank must call the model equally often. For uneven batches, or work on one rank, put all ranks inside "
    "`with model.gathered():`."
)


class Lockstep:
    def __init__(
        self, topology: Topology, always_votes: bool, serve: Callable[[int, bool], None], describe: Callable[[int], str]
    ) -> None:
        self._topology, self._always_votes, self._serve, self._describe = topology, always_votes, serve, describe
        self._paths: dict[Any, Any] = {}
        self._remembered = 0
        self._depth = 0
        self._call, self._is_routine, self._has_joined = "", False, False
        self._key: Any = None
        self._ways: dict[int, Any] | None = None

    def open(self, call: str, key: Any, is_routine: bool) -> None:
        """Start a sequence. A routine one is part of a training step, and all ranks are trusted to make it."""
        self._depth += 1
        if self._depth == 1:
            self._call, self._key, self._is_routine, self._has_joined = call, (call, key), is_routine, False

    def close(self, is_abandoned: bool = False) -> None:
        self._depth -= 1
        if self._depth == 0 and not is_abandoned and (self._has_joined or self._is_routine):
            self.take_turn(DONE)

    def take_turn(self, wish: int) -> bool:
        """True if all ranks wish the same, and the caller runs it. False if it has been served among others."""
        if self._topology.everyone.size == 1:
            return True
        if not self._has_joined:
            self._join()
        ways = self._ways
        if ways is not None and len(ways) == 1:
            if wish in ways:
                self._ways = ways[wish]
                return True
            self._topology.roll_call.meet(
                f"A new path through {self._call}",
                advice=f"This rank was about to {self._describe(wish)}, where earlier steps would "
                f"{self._describe(next(iter(ways)))}. If ranks run different units, pass find_unused_parameters=True.",
            )
        while True:
            lowest, is_agreed = self._vote(wish)
            if is_agreed:
                self._remember(wish)
                return True
            self._note_divergence(lowest)
            self._serve(lowest, lowest == wish)
            if lowest == wish:
                return False

    def _join(self) -> None:
        if not self._is_routine or self._key not in self._paths:
            self._topology.roll_call.meet(self._call, advice=_ON_EVERY_RANK)
        self._has_joined = True
        ways = self._paths.setdefault(self._key, {}) if self._is_routine else None
        self._ways = None if self._always_votes else ways

    def _vote(self, wish: int) -> tuple[int, bool]:
        bounds = torch.tensor([wish, -wish], device=self._topology.device)
        lowest, negated_highest = self._topology.everyone.all_reduce(bounds, dist.ReduceOp.MIN).tolist()
        return lowest, lowest == -negated_highest

    def _remember(self, wish: int) -> None:
        if self._ways is not None and wish not in self._ways:
            self._remembered += 1
            self._ways[wish] = {}
        self._ways = None if self._ways is None else self._ways[wish]
        if self._remembered > _MAX_REMEMBERED:
            self._paths, self._remembered = {}, 0

    def _note_divergence(self, wish: int) -> None:
        self._ways = None
        if self._is_routine and not self._always_votes:
            self._always_votes = True
            warnings.warn(
                f"anyshard: in {self._call} only some ranks needed to {self._describe(wish)}. From now on the ranks "
                "agree on each collective, which is slower. Pass find_unused_parameters=True if this is meant.",
                stacklevel=2,
            )
