"""Seventeen numbers for a tensor of any size, which tell how far it is from another.

The first is its sum of squares. The others are a count sketch: element `i` goes into sum `i % 16`, times a random
factor near 1 or -1 that only `i` decides. So the summaries of a tensor's parts add up to its own, however the ranks
have split it. Two sketches are about as far apart as their tensors, mostly within a factor of two.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

_SUMS, _BLOCK, _PERIOD = 16, 1024, 16381
#: Elements that are widened at once. They should fit the CPU's cache, and be worth a GPU's kernel.
_AT_ONCE = {"cpu": 1 << 16, "cuda": 1 << 20}


class Summary(NamedTuple):
    numel: int
    squares: float
    sketch: Sequence[float]

    @classmethod
    def of_parts(cls, numel: int, parts: Iterable[Sequence[float]]) -> Summary:
        squares, *sketch = map(sum, zip([0.0] * (1 + _SUMS), *parts))
        return cls(numel, squares, sketch)

    @property
    def size(self) -> float:
        """The root mean square."""
        return math.sqrt(self.squares / max(self.numel, 1))

    def distance(self, other: Summary) -> float:
        """The root mean square of the difference. Tensors that both have infinities or NaNs count as the same."""
        if self.numel != other.numel or math.isfinite(self.squares) != math.isfinite(other.squares):
            return math.inf
        if not math.isfinite(self.squares):
            return 0.0
        return max(math.dist(self.sketch, other.sketch) / math.sqrt(max(self.numel, 1)), abs(self.size - other.size))

    def minus(self, other: Summary) -> Summary:
        sketch = [ours - theirs for ours, theirs in zip(self.sketch, other.sketch)]
        return Summary(self.numel, sum(each * each for each in sketch), sketch)

    def times(self, factor: float) -> Summary:
        return Summary(self.numel, self.squares * factor * factor, [each * factor for each in self.sketch])

    def is_same(self, other: Summary) -> bool:
        """But for the order in which the sums were taken."""
        distance = self.distance(other)
        return not distance or distance <= 1e-12 * self.size < math.inf


@functools.cache
def _factors(device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
    """Of each place in a block, and of each block's sums."""
    generator, rows = torch.Generator().manual_seed(0), _BLOCK // _SUMS
    # Near 100 and not all of one size, or two swapped elements would cancel as often as not.
    drawn = torch.randint(-24, 26, (rows + _PERIOD, _SUMS), generator=generator, dtype=torch.int8, device="cpu")
    drawn += torch.where(drawn > 0, 87, -88).to(torch.int8)
    # Repeated, so that any run of blocks is a slice.
    of_blocks = torch.cat([drawn[rows:], drawn[rows:][: max(_AT_ONCE.values()) // _BLOCK + 1]])
    return drawn[:rows].to(device, torch.float64) / 100**2, of_blocks.to(device)


def summarise(part: torch.Tensor, start: int) -> torch.Tensor:
    """The numbers for the elements of a flattened tensor from `start` on, on their device."""
    if part.is_complex():
        part, start = torch.view_as_real(part), 2 * start
    of_places, of_blocks = _factors(part.device)
    total = of_places.new_zeros(1 + _SUMS)
    for elements in part.reshape(-1).split(_AT_ONCE.get(part.device.type, _AT_ONCE["cpu"])):
        first, before = divmod(start, _BLOCK)
        count = -(-(before + len(elements)) // _BLOCK)
        wide = of_places.new_zeros(count * _BLOCK)
        wide[before : before + len(elements)] = elements
        total[0] += wide.dot(wide)
        sums = wide.view(count, _BLOCK // _SUMS, _SUMS).mul_(of_places).sum(1)
        total[1:] += sums.mul_(of_blocks[first % _PERIOD :][:count]).sum(0)
        start += len(elements)
    return total
