"""Parameters that are `DTensor`s when the model is wrapped. What is sharded of one is this rank's *outer slice*."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.errors import ShardingError
from anyshard.slicing import Runs, Slicing, chunks
from anyshard.versions import dtensors
from anyshard.versions.autograd import nodes_behind
from anyshard.versions.subclasses import outside_modes

#: Where a parameter that has been taken out of a `DTensor` keeps its `Outer`.
OUTER = "_anyshard_outer"


class Partition(NamedTuple):
    """The ranks by their slices. Parameters with equal ones can share a flat parameter."""

    #: The slice of each of the model's ranks.
    indices: tuple[int, ...]
    #: How many of the ranks that have one slice share a copy of it.
    shard_size: int


class Line(NamedTuple):
    """This rank and its neighbours along one axis that cuts a weight."""

    ranks: tuple[int, ...]
    #: Whether they get different batches.
    is_data: bool
    #: The ranks along all such axes of the weight, since one exchange may span several.
    within: frozenset[int]


class Outer:
    """How the user's code has laid out a tensor."""

    def __init__(self, spec: Any) -> None:
        self.mesh, self.placements, self.shape = spec.mesh, tuple(spec.placements), torch.Size(spec.shape)
        self.slicing, self.index = slicing_of(self.shape, (self.mesh, self.placements))
        self.is_sliced = len(self.slicing.slices) > 1
        #: The axes of its mesh whose ranks get different batches, and so have a loss each.
        self.data_axes: list[int] = []
        self._spec, self._specs = spec, dict[torch.dtype, Any]()

    @functools.cached_property
    def cut_lines(self) -> list[Line]:
        """One for each axis along which the ranks have different slices."""
        cut = [
            axis for axis, each in enumerate(self.placements) if self.mesh.size(axis) > 1 and not each.is_replicate()
        ]
        lines = []
        for axis in cut:
            is_data = axis in self.data_axes
            within = _ranks_along(self.mesh, *(other for other in cut if (other in self.data_axes) == is_data))
            lines.append(Line(tuple(_ranks_along(self.mesh, axis)), is_data, frozenset(within)))
        return lines

    def wrap(self, local: torch.Tensor) -> Any:
        if local.dtype not in self._specs:
            self._specs[local.dtype] = dtensors.spec_in(self._spec, local.dtype)
        return dtensors.build(local, self._specs[local.dtype])

    def around(self, leaf: torch.Tensor) -> torch.Tensor:
        """As `wrap`, within the graph."""
        return _Lend.apply(leaf, self)  # type: ignore[no-untyped-call, no-any-return]

    def unwrap(self, gradient: Any) -> torch.Tensor:
        """That of a replicated weight may still need its sum over the mesh. The reduction sums over data axes."""
        if tuple(gradient.placements) != self.placements:
            placements = list(self.placements)
            for axis in self.data_axes:
                if placements[axis].is_replicate() and dtensors.is_partial_sum(gradient.placements[axis]):
                    placements[axis] = gradient.placements[axis]
            gradient = gradient.redistribute(self.mesh, placements)
        local = dtensors.arrived(gradient.to_local() if gradient.requires_grad else gradient._local_tensor)
        copies = math.prod(self.mesh.size(axis) for axis in self.data_axes if gradient.placements[axis].is_replicate())
        return local if copies == 1 else local / copies


class _Lend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, outer: Outer) -> Any:
        ctx.anyshard_source = outer
        ctx.set_materialize_grads(False)
        return outer.wrap(torch.detach(leaf))

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> tuple[torch.Tensor | None, None]:
        return None if gradient is None else ctx.anyshard_source.unwrap(gradient), None


@outside_modes
def _ranks_along(mesh: Any, *axes: int) -> list[int]:
    place = tuple(slice(None) if axis in axes else index for axis, index in enumerate(mesh.get_coordinate()))
    return mesh.mesh[place].flatten().tolist()  # type: ignore[no-any-return]


@outside_modes  # a mesh keeps its ranks in a tensor, which the compiler would fake
def axes_within(mesh: Any, ranks: Collection[int]) -> list[int]:
    """Those along which this rank has neighbours, and all are among `ranks`."""
    axes = range(mesh.ndim if mesh.get_coordinate() is not None else 0)
    return [axis for axis in axes if mesh.size(axis) > 1 and set(_ranks_along(mesh, axis)).issubset(ranks)]


def slicing_of(shape: Sequence[int], *layouts: tuple[Any, Sequence[Any]]) -> tuple[Slicing, int]:
    """With the index of this rank's slice. Each mesh, with its placements, cuts what those before it have left."""
    parts: list[list[Runs]] = [[((0, length),)] for length in shape]
    own = [0] * len(shape)
    for mesh, placements in layouts:
        if (coordinate := mesh.get_coordinate()) is None:
            raise ShardingError(f"This rank is not on {mesh}. Build each DTensor on a mesh that has it.")
        for axis, placement in enumerate(placements):
            if (cut := dtensors.cut_of(placement)) is not None:
                (dim, packed), count = cut, mesh.size(axis)
                parts[dim] = [each for runs in parts[dim] for each in _cut_packed(runs, packed, count)]
                own[dim] = own[dim] * count + coordinate[axis]
    index = sum(part * math.prod(map(len, parts[dim + 1 :])) for dim, part in enumerate(own))
    return Slicing(tuple(shape), tuple(map(tuple, parts))), index


def _cut_packed(runs: Runs, packed: int, count: int) -> list[Runs]:
    """Each part has its chunk of each of the packed weights."""
    return [sum(pieces, ()) for pieces in zip(*(chunks(each, count) for each in chunks(runs, packed)))]


def outer_of(parameter: torch.Tensor) -> Outer | None:
    return vars(parameter).get(OUTER)


def sliced_outer_of(parameter: torch.Tensor) -> Outer | None:
    outer = outer_of(parameter)
    return outer if outer is not None and outer.is_sliced else None


def room_for(parameter: torch.Tensor) -> int:
    """The elements of its largest slice, so that all ranks plan alike."""
    outer = outer_of(parameter)
    return parameter.numel() if outer is None else outer.slicing.largest


def sources_of(tensor: torch.Tensor) -> Iterator[object]:
    """Where its graph begins to be one of `DTensor`s: at a weight's `Outer`, or at a model's conversion, or None."""
    return (node.anyshard_source for node in nodes_behind([tensor], _is_source) if _is_source(node))


def _is_source(node: Any) -> bool:
    return hasattr(node, "anyshard_source")
