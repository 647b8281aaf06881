"""Joins the DTensors and ShardedTensors of per-rank files."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

from anyshard.formats.contents import StoredTensor
from anyshard.formats.equality import same_bits
from anyshard.formats.foreign.assembled import Box, from_boxes
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.views import StridedTensor
from anyshard.formats.hints import Shape


@dataclasses.dataclass
class RankPart:
    """What one file has of a distributed tensor."""

    shape: Shape
    dtype_name: str
    #: Replicas have the same. A DTensor's has one coordinate per dimension, from which its offsets follow.
    position: Shape
    boxes: Sequence[tuple[Shape | None, StridedTensor]]
    #: How many positions there are, if the file says.
    positions: int = 0
    frozen: bool = False


class Spread(StoredTensor):
    """A whole distributed tensor. The files `ranks` hold one copy of it, in that order."""

    def __init__(self, whole: StoredTensor, ranks: tuple[int, ...], frozen: bool, views: list[StridedTensor]) -> None:
        self.shape, self.dtype_name, self._whole = whole.shape, whole.dtype_name, whole
        self.ranks, self.frozen, self.views = ranks, frozen, views
        #: If it is replicated and not cut, each rank's copy.
        self.copies: dict[int, StridedTensor] = {}

    def fill(self, target: memoryview, start: int) -> None:
        self._whole.fill(target, start)


def join_pieces(trees: list[Any], files: RankFiles) -> None:
    """Put one `Spread` in place of the pieces that the ranks have under the same keys."""
    found: dict[tuple[Any, ...], dict[int, tuple[Any, RankPart]]] = {}

    def visit(parent: Any, path: tuple[Any, ...], rank: int) -> None:
        for key, value in parent.items() if isinstance(parent, dict) else enumerate(parent):
            if type(value) is tuple and _has_piece(value):
                value = parent[key] = list(value)
            if type(value) is RankPart:
                found.setdefault((*path, key), {})[rank] = parent, value
            elif isinstance(value, (dict, list)):
                visit(value, (*path, key), rank)

    for rank, tree in enumerate(trees):
        visit(tree if isinstance(tree, dict) else {}, (), rank)
    for path, places in found.items():
        whole = _join({rank: piece for rank, (_, piece) in places.items()}, ".".join(map(str, path)), files)
        for parent, _ in places.values():
            parent[path[-1]] = whole


def _has_piece(value: Any) -> bool:
    items = value.values() if isinstance(value, dict) else value if type(value) in (list, tuple) else ()
    return type(value) is RankPart or any(map(_has_piece, items))


def _join(pieces: dict[int, RankPart], name: str, files: RankFiles) -> Spread:
    first = next(iter(pieces.values()))
    holders: dict[Shape, int] = {}
    for rank, piece in pieces.items():
        if (piece.shape, piece.dtype_name, piece.positions) != (first.shape, first.dtype_name, first.positions):
            raise files.disagree(rank, f"the shape, dtype or rank count of {name!r}")
        holder = holders.setdefault(piece.position, rank)
        pairs = zip(piece.boxes, pieces[holder].boxes)
        # Replicas of a buffer may drift apart, but not those of a shard.
        if any(view.numel < math.prod(piece.shape) and not same_bits(view, twin) for (_, view), (_, twin) in pairs):
            raise files.disagree(rank, f"their copies of {name!r}", holder)
    ranks = tuple(rank for _, rank in sorted(holders.items()))
    copy = [pieces[rank] for rank in ranks]
    boxes = _placed(copy)
    whole = from_boxes(first.shape, first.dtype_name, boxes)
    if whole is None or len(ranks) < first.positions:
        raise files.incomplete(name, first.positions)
    spread = Spread(whole, ranks, first.frozen, [view for piece in copy for _, view in piece.boxes])
    spread.copies = {rank: view for rank, each in pieces.items() for _, view in each.boxes if view.shape == first.shape}
    return spread


def _placed(pieces: list[RankPart]) -> list[Box]:
    """A mesh's own shape is pickled differently by each release, so offsets come from the pieces' sizes."""
    boxes: list[Box] = [(offsets, view) for piece in pieces for offsets, view in piece.boxes if offsets is not None]
    loose = [(piece.position, view) for piece in pieces for at, view in piece.boxes if at is None and view.numel]
    starts = []
    for dimension in range(len(pieces[0].shape) if loose else 0):
        sizes = dict(sorted((position[dimension], view.shape[dimension]) for position, view in loose))
        starts.append(dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0))))
    return boxes + [(tuple(start[at] for start, at in zip(starts, position)), view) for position, view in loose]
