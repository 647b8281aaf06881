"""The elements of a global tensor, as one rank has them."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, Protocol

import torch

from anyshard.plan.layout import SlicedSpans, Spans, item_size
from anyshard.ranks.topology import Team, Topology
from anyshard.slicing import Read, Slicing
from anyshard.tensors.expressions import Expression, digest


@dataclasses.dataclass(frozen=True)
class Split:
    """Who holds which elements. Tensors with equal splits can be combined part by part."""

    numel: int
    spans: Spans | SlicedSpans
    #: This rank's.
    start: int = dataclasses.field(compare=False)
    stop: int = dataclasses.field(compare=False)
    topology: Topology = dataclasses.field(compare=False)
    #: Stands for the `team`.
    group_id: int

    @functools.cached_property
    def id(self) -> bytes:
        return digest((self.numel, self.spans))

    @property
    def team(self) -> Team:
        """The ranks that the spans count."""
        return self.topology.copy

    @functools.cached_property
    def order(self) -> Slicing | None:
        """Set if the spans count the elements in another order than the tensor's own."""
        is_permuted = isinstance(self.spans, SlicedSpans) and not self.spans.slicing.keeps_order
        return self.spans.slicing if is_permuted else None  # type: ignore[union-attr]

    def to_span_order(self, whole: torch.Tensor) -> torch.Tensor:
        return whole.reshape(-1) if self.order is None else self.order.to_slice_order(whole)

    def from_span_order(self, flat: torch.Tensor) -> torch.Tensor:
        return flat if self.order is None else self.order.from_slice_order(flat)

    def read(self, read: Read) -> torch.Tensor:
        """This rank's part of what `read` gives ranges of."""
        if self.order is None:
            return read(self.start, self.stop)
        return self.order.read_in_slice_order(read, self.start, self.stop)

    def cut(self, whole: torch.Tensor) -> torch.Tensor:
        flat = whole.reshape(-1)
        return self.read(lambda start, stop: flat[start:stop])

    def gather(self, part: torch.Tensor) -> torch.Tensor:
        """On all ranks."""
        whole = torch.empty(self.numel, dtype=part.dtype, device=part.device)
        whole[self.start : self.stop] = part
        for rank, start, stop in self.spans:
            self.team.broadcast(whole[start:stop], rank, self.topology.device)
        return self.from_span_order(whole)


class SharedMemory(Protocol):
    """Something else that has a storage's value, and must keep having it. See `shared_memory.py`."""

    def memory(self) -> torch.Tensor | None:
        """Its flat, plain tensor, while there is one."""

    def take_in(self) -> None:
        """Bring its edits to the storage."""

    def follow(self) -> None:
        """Bring the storage's edits to it."""

    def part_ways(self) -> torch.Tensor | None:
        """The tensor is being assigned other data, which is not to reach it. Returns what keeps the old values."""


class GlobalStorage:
    """One flat value, in one of three states:

    - *Shared:* each rank has a `part`, and `whole` is None. `expression` says how it follows from agreed values.
    - *Whole:* it has turned out to differ between the ranks, so each that has it stores it `whole`.
    - *Never split:* it is a parameter that every rank keeps `whole`, and has no `synchronizer`.
    """

    __slots__ = (
        *("__weakref__", "synchronizer", "split", "expression", "dtype", "device", "part", "whole", "name", "agreed"),
        *("label", "is_gradient", "before_write", "after_write", "on_death", "writes", "mirrors", "is_state"),
        "model",
        "is_exposed",
    )

    def __init__(self, synchronizer: Any, split: Split, part: torch.Tensor, expression: Expression) -> None:
        #: A `Synchronizer`, whose file imports this one.
        self.synchronizer = synchronizer
        self.split = split
        self.expression = expression
        self.dtype, self.device = part.dtype, part.device
        #: None for a gradient that is None.
        self.part: Any = part
        self.whole: torch.Tensor | None = None
        #: The same on all ranks, once they have found that all have it.
        self.name: int | None = None
        #: Its expression while it has the value that they have agreed on.
        self.agreed = expression
        #: What it is to the user, for a model's own weights and gradients. Those have to stay shared.
        self.label: str | None = None
        self.is_gradient = False
        #: For those, the number that this rank has for their model.
        self.model: int | None = None
        #: The user's code writes its part unseen, so no rank can read it alone.
        self.is_exposed = False
        #: It is an optimizer's, or a copy of that. It stays sharded when it is moved to another device.
        self.is_state = False
        self.before_write: Callable[[], None] | None = None
        self.after_write: Callable[[], None] | None = None
        self.on_death: Callable[[int], None] | None = None
        self.writes = 0
        self.mirrors: list[SharedMemory] = []

    @property
    def nbytes(self) -> int:
        return self.split.numel * item_size(self.dtype)

    @property
    def is_agreed(self) -> bool:
        """Whether it equals a tensor that the ranks have agreed on, whose name is then its expression's id."""
        return self.whole is None and isinstance(self.expression.id, int)

    @property
    def identity(self) -> tuple[Any, bytes]:
        """Ranks that have made tensors with equal identities can take them for one, and keep a part each."""
        return self.expression.id, self.split.id

    def announce_write(self) -> None:
        self.writes += 1
        if self.before_write is not None:
            self.before_write()

    def take_in_mirrors(self) -> None:
        for mirror in list(self.mirrors):
            mirror.take_in()

    def part_with_mirrors(self) -> list[torch.Tensor]:
        """Returns the memory that has the old values."""
        return [flat for mirror in list(self.mirrors) if (flat := mirror.part_ways()) is not None]

    def __del__(self) -> None:
        if self.on_death is not None and self.name is not None:
            self.on_death(self.name)
