"""Tensors that are put together from others, without reading any."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Sequence

from anyshard.formats.contents import StoredTensor
from anyshard.formats.dtypes import same_width
from anyshard.formats.hints import Shape
from anyshard.formats.memory import memory_of

#: Where a part starts in each dimension, and the part.
Box = tuple[Shape, StoredTensor]


class Joined(StoredTensor):
    """The flattened `parts` end to end, from element `skip` on. What is left over is padding."""

    def __init__(self, shape: Sequence[int], parts: Sequence[StoredTensor], skip: int = 0) -> None:
        self._parts = [part for part in parts if part.numel] or parts[:1]
        self.shape, self.dtype_name = tuple(shape), self._parts[0].dtype_name
        self._skip = skip * self.width
        self._starts = [0, *itertools.accumulate(part.nbytes for part in self._parts)]
        if (
            any(part.dtype_name != self.dtype_name for part in self._parts)
            or self._skip + self.nbytes > self._starts[-1]
        ):
            raise ValueError("a tensor's pieces do not fit together")

    def fill(self, target: memoryview, start: int) -> None:
        start += self._skip
        index = bisect.bisect_right(self._starts, start) - 1
        while len(target):
            count = min(self._starts[index + 1] - start, len(target))
            self._parts[index].fill(target[:count], start - self._starts[index])
            target, start, index = target[count:], start + count, index + 1


class _Tiled(StoredTensor):
    """Cut along other dimensions than the first."""

    def __init__(self, shape: Shape, boxes: Sequence[Box]) -> None:
        self.shape, self.dtype_name, self._boxes = shape, boxes[0][1].dtype_name, boxes

    def fill(self, target: memoryview, start: int) -> None:
        import torch

        row, dtype = self.nbytes // self.shape[0], same_width(self.dtype_name)
        first, last = start // row, -(-(start + len(target)) // row)
        rows = torch.empty((last - first, *self.shape[1:]), dtype=dtype, device="cpu")
        for (top, *offsets), part in self._boxes:
            low, high = max(first, top), min(last, top + part.shape[0])
            if low < high:
                length = math.prod(part.shape[1:])
                others = (slice(offset, offset + size) for offset, size in zip(offsets, part.shape[1:]))
                data = torch.empty((high - low) * length, dtype=dtype, device="cpu")
                part.fill(memory_of(data), (low - top) * length * self.width)
                rows[(slice(low - first, high - first), *others)] = data.view(-1, *part.shape[1:])
        target[:] = memory_of(rows)[start % row :][: len(target)]


class Blank(StoredTensor):
    """A tensor without elements, for which a format may store nothing."""

    def __init__(self, shape: Shape, dtype_name: str) -> None:
        self.shape, self.dtype_name = shape, dtype_name

    def fill(self, target: memoryview, start: int) -> None:
        assert not len(target)


def from_boxes(shape: Shape, dtype_name: str, boxes: Sequence[Box]) -> StoredTensor | None:
    """None if the boxes leave a gap."""
    boxes = sorted((box for box in boxes if box[1].numel), key=lambda box: box[0])
    for offsets, part in boxes:
        fits = len(offsets) == len(part.shape) == len(shape) and part.dtype_name == dtype_name
        if not fits or any(offset + size > length for offset, size, length in zip(offsets, part.shape, shape)):
            raise ValueError("a piece does not fit its tensor")
    open_boxes: list[Box] = []
    for box in boxes:
        open_boxes = [other for other in open_boxes if not shape or other[0][0] + other[1].shape[0] > box[0][0]]
        if any(_overlap(box, other) for other in open_boxes):
            raise ValueError("a tensor's pieces overlap")
        open_boxes.append(box)
    if sum(part.numel for _, part in boxes) != math.prod(shape):
        return None
    if not boxes:
        return Blank(shape, dtype_name)
    is_by_rows = all(part.shape[1:] == shape[1:] for _, part in boxes)
    return Joined(shape, [part for _, part in boxes]) if is_by_rows else _Tiled(shape, boxes)


def _overlap(first: Box, second: Box) -> bool:
    spans = zip(first[0], first[1].shape, second[0], second[1].shape)
    return all(start < other + other_size and other < start + size for start, size, other, other_size in spans)
