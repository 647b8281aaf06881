"""Joins small units that lie side by side, so that one collective serves several and latency does not rule."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping

from torch import nn

# A group has at most this many bytes, or this many for each rank if that is more.
_MOST_BYTES, _MOST_BYTES_PER_RANK = 8 << 20, 128 << 10
# So that the model is never gathered all at once, and communication still overlaps computation.
_FEWEST_GROUPS = 4


def group_neighbours(root: nn.Module, sizes: Mapping[nn.Module, int], ranks: int) -> Iterator[list[nn.Module]]:
    """`sizes` has the bytes of the units that may be joined. A group is a run of children of one module."""
    left = {unit: size for unit, size in sizes.items() if sum(inner in sizes for inner in unit.modules()) == 1}
    for parent in root.modules():
        runs = [list(run) for is_unit, run in itertools.groupby(parent.children(), left.__contains__) if is_unit]
        for run in runs:
            bound = min(max(_MOST_BYTES, _MOST_BYTES_PER_RANK * ranks), sum(map(left.get, run)) // _FEWEST_GROUPS)  # type: ignore[arg-type]
            groups, room = list[list[nn.Module]](), 0
            for unit in run:
                if (size := left.pop(unit)) > room or not groups:
                    groups.append([])
                    room = bound
                groups[-1].append(unit)
                room -= size
            yield from (group for group in groups if len(group) > 1)
