"""How tensor or expert parallelism cuts a tensor into slices.

In *slice order* the flattened slices follow each other. A rank holds one range of its slice, and so one range of that.
"""

from __future__ import annotations

import bisect
import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Callable

if TYPE_CHECKING:
    import torch

#: Indices along one dimension, as starts and stops. There are several where weights are packed side by side.
Runs = tuple[tuple[int, int], ...]
#: Gives the elements of a flat tensor from a start to a stop.
Read = Callable[[int, int], "torch.Tensor"]


def length_of(runs: Runs) -> int:
    return sum(stop - start for start, stop in runs)


def placed(runs: Runs) -> Iterator[tuple[int, int, int]]:
    """Each run, and then where it starts within the slice."""
    at = 0
    for start, stop in runs:
        yield start, stop, at
        at += stop - start


def within(runs: Runs, first: int, last: int) -> Runs:
    """Those from the slice's own index `first` up to `last`."""
    cut = ((start + max(first - at, 0), min(stop, start + last - at)) for start, stop, at in placed(runs))
    return tuple((start, stop) for start, stop in cut if start < stop)


def chunks(runs: Runs, count: int) -> list[Runs]:
    """As `torch.chunk` cuts, with empty ones at the end if need be."""
    size = math.ceil(length_of(runs) / count)
    return [within(runs, index * size, (index + 1) * size) for index in range(count)]


@dataclasses.dataclass(frozen=True)
class Slicing:
    shape: tuple[int, ...]
    #: For each dimension, its parts. A slice has one of each, and the slices are numbered as a grid's cells are.
    parts: tuple[tuple[Runs, ...], ...]

    @functools.cached_property
    def slices(self) -> list[tuple[Runs, ...]]:
        return list(itertools.product(*self.parts))

    def shape_of(self, index: int) -> tuple[int, ...]:
        return tuple(map(length_of, self.slices[index]))

    @functools.cached_property
    def starts(self) -> list[int]:
        """Of each slice in slice order, and then the end."""
        return [0, *itertools.accumulate(math.prod(self.shape_of(index)) for index in range(len(self.slices)))]

    @functools.cached_property
    def largest(self) -> int:
        return max(stop - start for start, stop in zip(self.starts, self.starts[1:]))

    @functools.cached_property
    def keeps_order(self) -> bool:
        """Whether slice order is the tensor's own, as when only the first dimension is cut."""
        rows = [run for runs in self.parts[0] for run in runs]
        return not self.starts[-1] or (all(len(parts) == 1 for parts in self.parts[1:]) and rows == sorted(rows))

    def take(self, whole: torch.Tensor, index: int) -> torch.Tensor:
        return _take(whole.reshape(self.shape), self.slices[index])

    def put(self, whole: torch.Tensor, index: int, values: torch.Tensor) -> None:
        _put(whole, self.slices[index], values)

    def to_slice_order(self, whole: torch.Tensor) -> torch.Tensor:
        import torch

        return torch.cat([self.take(whole, index).reshape(-1) for index in range(len(self.slices))])

    def from_slice_order(self, flat: torch.Tensor) -> torch.Tensor:
        return self.read_in_own_order(lambda start, stop: flat[start:stop], 0, len(flat))

    def read_in_slice_order(self, read: Read, start: int, stop: int) -> torch.Tensor:
        """A range within one slice. `read` gives the tensor in its own order, and is asked for whole rows."""
        import torch

        if start == stop:
            return read(0, 0)
        index = bisect.bisect_right(self.starts, start) - 1
        (rows, *others), row = self.slices[index], math.prod(self.shape[1:])
        start, stop, width = start - self.starts[index], stop - self.starts[index], math.prod(map(length_of, others))
        blocks = [
            _take(read(low * row, high * row).view(-1, *self.shape[1:]), [((0, high - low),), *others]).reshape(-1)
            for low, high in within(rows, start // width, math.ceil(stop / width))
        ]
        return torch.cat(blocks)[start % width :][: stop - start]

    def read_in_own_order(self, read: Read, start: int, stop: int) -> torch.Tensor:
        """The other way round: `read` gives it in slice order."""
        if start == stop:
            return read(0, 0)
        row = math.prod(self.shape[1:])
        first, last = start // row, math.ceil(stop / row)
        block = read(0, 0).new_empty((last - first, *self.shape[1:]))
        for (rows, *others), offset in zip(self.slices, self.starts):
            inner = tuple(map(length_of, others))
            for low, high, at in placed(rows):
                skipped, count = max(first - low, 0), min(high, last) - max(low, first)
                if count > 0:
                    begin = offset + (at + skipped) * math.prod(inner)
                    values = read(begin, begin + count * math.prod(inner)).view(count, *inner)
                    _put(block[low + skipped - first :][:count], [((0, count),), *others], values)
        return block.view(-1)[start - first * row : stop - first * row]


def _take(tensor: torch.Tensor, runs_by_dimension: Sequence[Runs]) -> torch.Tensor:
    import torch

    for dim, runs in enumerate(runs_by_dimension):
        pieces = [tensor.narrow(dim, start, stop - start) for start, stop in runs or [(0, 0)]]
        tensor = pieces[0] if len(pieces) == 1 else torch.cat(pieces, dim)
    return tensor


def _put(tensor: torch.Tensor, runs_by_dimension: Sequence[Runs], values: torch.Tensor) -> None:
    for box in itertools.product(*map(placed, runs_by_dimension)):
        source = values[tuple(slice(at, at + stop - start) for start, stop, at in box)]
        tensor[tuple(slice(start, stop) for start, stop, _ in box)] = source
