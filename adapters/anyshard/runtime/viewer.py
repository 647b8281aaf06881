"""Whole weights in their stored precision, for reading, editing and initialising them."""

from __future__ import annotations

import weakref
from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.runtime.calls import Entry
from anyshard.runtime.pieces import Weight, retire
from anyshard.runtime.tables import cache_weights
from anyshard.runtime.traffic import outside_autograd
from anyshard.topology import Topology
from anyshard.versions.autograd import watch_storage

if TYPE_CHECKING:
    from anyshard.runtime.engine import Engine

_MIN_OPEN_BYTES = 1 << 24


def collect(topology: Topology, weight: Weight, part: torch.Tensor) -> torch.Tensor:
    """The whole of a tensor that is split as `weight` is, from each rank's `part`."""
    with outside_autograd():
        if not weight.is_split:
            return part.detach().to(topology.device, copy=True).view(weight.shape)
        whole = torch.empty(weight.slot.numel, dtype=part.dtype, device=topology.device)
        whole[weight.start : weight.stop] = part.detach().reshape(-1)
        plan = weight.bucket.plan
        first, last = (end // plan.range_length for end in (weight.slot.offset, weight.slot.offset + len(whole) - 1))
        for rank in range(first, last + 1):
            topology.shard.broadcast(whole[slice(*plan.span(weight.slot, rank))], rank, topology.device)
        return whole.view(weight.shape)


def _refuse_gradient(gradient: torch.Tensor) -> None:
    raise ShardingError(
        "This loss was computed inside gathered(), whose weights are copies that do not train. Leave that block "
        "before the forward."
    )


class Viewer:
    """Gathers each weight when it is first touched. With `writes_back`, the first rank's edits are kept."""

    def __init__(self, engine: Engine, call: str, writes_back: bool, protected: Collection[Weight] = ()) -> None:
        self._engine, self._call, self._writes_back, self._protected = engine, call, writes_back, protected
        self._open: dict[Weight, nn.Parameter] = {}
        self._open_bytes, self._limit = 0, float(_MIN_OPEN_BYTES)
        self._casts = False
        self._has_met = False
        self._outer: Viewer | None = None

    def __enter__(self) -> Viewer:
        self._outer = self._engine.viewer
        if self._outer is not None:
            self._outer._writes_back |= self._writes_back
            return self._outer
        self._engine.settle()
        self._engine.viewer = self
        return self

    def __exit__(self, error: type[BaseException] | None, *details: object) -> None:
        if self._outer is None:
            self._engine.viewer = None
            if error is None and self._writes_back and self._has_met:
                self._engine.topology.roll_call.meet(f"The end of {self._call}")
                for weight in list(self._open):
                    self._write_back(weight)
            for weight, parameter in self._open.items():
                weight.piece.requires_grad_(parameter.requires_grad)
                retire(parameter)
            self._open.clear()
            self._engine.traffic.epoch += 1

    @property
    def writes_back(self) -> bool:
        return self._writes_back

    @property
    def is_all_open(self) -> bool:
        return self._limit == float("inf")

    def open_all(self) -> None:
        """After this no rank needs the others, until the block ends."""
        self._limit = float("inf")
        for weight in self._engine.weights:
            self.look_up(weight)

    def run(self, entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        casts, self._casts = self._casts, self._casts or entry.is_forward
        try:
            cache_weights(entry.module)
            return entry.function(*args, **kwargs)
        finally:
            self._casts = casts

    def look_up(self, weight: Weight) -> torch.Tensor:
        if weight not in self._open:
            if not self._has_met:
                self._engine.topology.roll_call.meet(self._call)
                self._has_met = True
            size = weight.slot.numel * weight.range.element_size()
            if self._open_bytes + size > self._limit:
                self._close_unreferenced()
            self._keep(weight, collect(self._engine.topology, weight, weight.range))
            self._open_bytes += size
        parameter = self._open[weight]
        return parameter.to(weight.bucket.plan.compute_dtype) if self._casts else parameter

    def assign(self, weight: Weight, value: torch.Tensor) -> None:
        self.look_up(weight)
        self._open[weight].detach().copy_(value.detach())

    def _keep(self, weight: Weight, data: torch.Tensor) -> None:
        with outside_autograd():
            parameter = self._open[weight] = weight.stand_in(data)
        if parameter.requires_grad:
            parameter.register_hook(_refuse_gradient)

    def _write_back(self, weight: Weight) -> None:
        parameter, topology = self._open[weight], self._engine.topology
        if parameter.shape != weight.shape:
            raise ShardingError(f"{self._call} changed the shape of {weight.name!r}. Resize it before wrapping.")
        weight.piece.requires_grad_(parameter.requires_grad)
        if self._writes_back and weight not in self._protected:
            with outside_autograd():
                data = parameter.data.to(weight.range.dtype)
                topology.everyone.broadcast(data, 0, topology.device)
                weight.range.copy_(data.reshape(-1)[weight.start : weight.stop])

    def _close_unreferenced(self) -> None:
        """Drop the weights that the code is done with, so that the whole model is never in memory."""
        weights, survivors = list(self._open), {}
        for weight in weights:
            self._write_back(weight)
            reference, revive = weakref.ref(self._open[weight]), watch_storage(self._open[weight].data)
            del self._open[weight]
            survivors[weight] = next((found for found in (reference(), revive()) if found is not None), None)
        # The first rank decides, since all must make the same collectives.
        stays = torch.tensor([survivors[weight] is not None for weight in weights], dtype=torch.uint8, device="cpu")
        self._engine.topology.everyone.broadcast(stays, 0, self._engine.topology.device)
        for weight in (weight for weight, flag in zip(weights, stays.tolist()) if flag):
            survivor = survivors[weight]
            if isinstance(survivor, nn.Parameter):
                self._open[weight] = survivor
            else:
                blank = torch.empty(weight.shape, dtype=weight.range.dtype, device=weight.bucket.device)
                self._keep(weight, blank if survivor is None else survivor)
        self._open_bytes = sum(weight.slot.numel * weight.range.element_size() for weight in self._open)
        self._limit = max(2 * self._open_bytes, _MIN_OPEN_BYTES)
