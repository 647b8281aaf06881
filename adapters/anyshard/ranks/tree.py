"""The shape of the side channel: a tree in which no rank has more than a few neighbours.

Each subtree is a range of ranks, led by its first. So most edges stay within a host, and a message finds its way by
one comparison. A set of ranks is an int with a bit for each.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

CHILDREN = 4


class Node(NamedTuple):
    rank: int
    #: None for the first rank.
    parent: int | None
    subtree: range
    children: tuple[range, ...]

    def next_hop(self, target: int) -> int:
        for child in self.children:
            if target in child:
                return child.start
        assert self.parent is not None
        return self.parent


def node_of(rank: int, size: int) -> Node:
    parent, subtree = None, range(size)
    while subtree.start != rank:
        parent, subtree = subtree.start, next(child for child in _split(subtree) if rank in child)
    return Node(rank, parent, subtree, _split(subtree))


def _split(subtree: range) -> tuple[range, ...]:
    below = subtree[1:]
    count = min(CHILDREN, len(below))
    return tuple(below[index * len(below) // count : (index + 1) * len(below) // count] for index in range(count))


def bits_of(ranks: range) -> int:
    return (1 << ranks.stop) - (1 << ranks.start)


def ranks_in(bits: int) -> Iterator[int]:
    return (rank for rank, digit in enumerate(reversed(bin(bits))) if digit == "1")


def count_of(bits: int) -> int:
    return bin(bits).count("1")
