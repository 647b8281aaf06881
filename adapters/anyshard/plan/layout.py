"""The plan: where each parameter lies, in which flat buffer of which unit."""

from __future__ import annotations

import dataclasses
import functools
import io
import random
from collections.abc import Iterator

import torch

from anyshard.config import dtype_name
from anyshard.slicing import Slicing


@functools.cache
def item_size(dtype: torch.dtype) -> int:
    return torch.empty(0, dtype=dtype).element_size()


@dataclasses.dataclass(frozen=True)
class Slot:
    """One parameter, or this rank's outer slice of one. It has several names if it is tied."""

    names: tuple[str, ...]
    shape: torch.Size
    offset: int
    #: For the payload of a packed weight, how many weights it stands for.
    packs: int | None = None
    #: How the whole parameter is cut, if this is a slice.
    slicing: Slicing | None = None

    @property
    def whole_shape(self) -> torch.Size:
        return self.shape if self.slicing is None else torch.Size(self.slicing.shape)

    @property
    def count(self) -> int:
        return self.numel if self.packs is None else self.packs

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def numel(self) -> int:
        return self.shape.numel()


@dataclasses.dataclass(frozen=True)
class Spans:
    """Each rank of the shard group that holds some of a parameter, with the start and stop of its elements.

    They are not listed, since at thousands of ranks the lists would outweigh the shards.
    """

    numel: int
    first_rank: int
    first_length: int
    later_length: int

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        rank, start, stop = self.first_rank, 0, self.first_length
        while start < self.numel:
            yield rank, start, stop
            rank, start, stop = rank + 1, stop, min(stop + self.later_length, self.numel)


@dataclasses.dataclass(frozen=True)
class SlicedSpans:
    """The same for all slices of a parameter. The ranks are those of a whole copy, and the elements in slice order."""

    slicing: Slicing
    #: For each slice: its own, and the ranks of its shard group.
    spans: tuple[Spans, ...]
    rows: tuple[tuple[int, ...], ...]

    def __iter__(self) -> Iterator[tuple[int, int, int]]:
        for spans, row, offset in zip(self.spans, self.rows, self.slicing.starts):
            yield from ((row[rank], offset + start, offset + stop) for rank, start, stop in spans)


@dataclasses.dataclass(frozen=True)
class BucketPlan:
    """A unit's parameters that are treated alike, in one flat buffer of `shard_size` equal ranges."""

    slots: tuple[Slot, ...]
    length: int
    dtype: torch.dtype
    compute_dtype: torch.dtype
    trainable: bool
    shard_size: int
    #: Why these stay whole while other parameters are sharded.
    whole_because: str | None
    #: It is one weight with FSDP2's gather hooks, and each range is whole rows.
    has_hooks: bool = False
    #: If it has outer slices, which one each of the model's ranks has.
    slice_indices: tuple[int, ...] = ()

    @property
    def range_length(self) -> int:
        return self.length // self.shard_size

    def span(self, slot: Slot, rank: int) -> tuple[int, int]:
        """The elements of the flattened parameter that a rank of the shard group holds."""
        first = (rank % self.shard_size) * self.range_length - slot.offset
        return min(max(first, 0), slot.numel), min(max(first + self.range_length, 0), slot.numel)

    def spans(self, slot: Slot) -> Spans:
        return self._spans(slot.offset, slot.numel)

    def sliced_spans(self, slot: Slot, rows: tuple[tuple[int, ...], ...]) -> SlicedSpans:
        assert slot.slicing is not None
        starts = slot.slicing.starts
        spans = tuple(self._spans(slot.offset, stop - start) for start, stop in zip(starts, starts[1:]))
        return SlicedSpans(slot.slicing, spans, rows)

    def _spans(self, offset: int, numel: int) -> Spans:
        rank, before = divmod(offset, self.range_length)
        first = min(self.range_length - before, numel)
        return Spans(numel, rank, first, min(self.range_length, numel - first))


@dataclasses.dataclass(frozen=True)
class UnitPlan:
    name: str
    class_name: str
    is_root: bool
    buckets: tuple[BucketPlan, ...]
    #: The units that share flat buffers, if this is one of them. The first has the buckets.
    group: tuple[str, ...] = ()
    #: It is an embedding by itself, whose gradient needs no weights.
    is_lookup: bool = False
    #: It has small weights of the units within it.
    serves_inner: bool = False

    @property
    def label(self) -> str:
        return f"{self.group[0]} to {self.group[-1]}" if self.group else self.name


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """Prints as a table. The model's own unit comes first, under the name ''."""

    backend: str
    strategy: str
    world_size: int
    shard_size: int
    units: tuple[UnitPlan, ...]
    notes: tuple[str, ...]
    #: The units that `memory_budget` keeps gathered.
    budgeted: frozenset[str] = frozenset()
    #: What each rank keeps whole of packed weights: their scales, and those that cannot be taken apart.
    scale_bytes: int = 0

    def buckets(self) -> Iterator[BucketPlan]:
        return (bucket for unit in self.units for bucket in unit.buckets)

    @property
    def ties(self) -> list[tuple[str, ...]]:
        return [slot.names for bucket in self.buckets() for slot in bucket.slots if len(slot.names) > 1]

    def __repr__(self) -> str:
        # Importing rich draws from Python's generator, and so would change the script's data.
        generator = random.getstate()
        from rich import box
        from rich.console import Console
        from rich.table import Table
        from rich.text import Text

        random.setstate(generator)
        table = Table("unit", "class", "parameters", "stored", "computed", "held", "bytes per rank", box=box.MARKDOWN)
        table.columns[2].justify = table.columns[6].justify = "right"
        for unit in self.units:
            for bucket in unit.buckets:
                held = "sharded" if bucket.shard_size > 1 else f"whole ({bucket.whole_because or 'not sharded'})"
                held = "packed, " * (bucket.slots[0].packs is not None) + held + ", by its hooks" * bucket.has_hooks
                if bucket.slice_indices:
                    held = f"one of {max(bucket.slice_indices) + 1} slices, {held}"
                held += ", kept gathered" * (unit.name in self.budgeted and bucket.shard_size > 1)
                cells = (
                    unit.label or "(root)",
                    unit.class_name,
                    f"{sum(slot.count for slot in bucket.slots):,}",
                    dtype_name(bucket.dtype),
                    dtype_name(bucket.compute_dtype),
                    held if bucket.trainable else f"frozen, {held}",
                    f"{bucket.range_length * item_size(bucket.dtype):,}",
                )
                table.add_row(*map(Text, cells))  # Text: a name is never read as markup
        page = io.StringIO()
        Console(file=page, width=400, force_jupyter=False, color_system=None).print(table)
        lines = [
            f"{self.backend}, strategy {self.strategy}: {self.world_size} rank(s) in shard groups of {self.shard_size}",
            *(line.rstrip() for line in page.getvalue().splitlines() if line.strip()),
            *(f"Tied: {' = '.join(names)}" for names in self.ties),
            *[f"Scales of packed weights, whole on each rank: {self.scale_bytes:,} bytes"] * bool(self.scale_bytes),
            *(f"Note: {note}" for note in self.notes),
        ]
        return "\n".join(lines)
