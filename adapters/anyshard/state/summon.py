"""Whole weights in their stored precision, for reading, editing and initialising them."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any, Callable

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.ranks.topology import Topology
from anyshard.state.param import ShardedParam
from anyshard.state.retired import retire
from anyshard.tensors.expressions import checksum
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.storages import watch_storage

_MIN_OPEN_BYTES = 1 << 24


def _refuse_gradient(param: ShardedParam, gradient: torch.Tensor) -> None:
    raise ShardingError(
        "This loss was computed inside gathered(), whose weights are copies that do not train. Leave that block "
        "before the forward."
    )


class Summoned:
    """Gathers each weight when it is first touched."""

    def __init__(
        self,
        topology: Topology,
        params: Sequence[ShardedParam],
        call: str,
        writes_back: bool,
        protected: Collection[ShardedParam] = (),
    ) -> None:
        self._topology, self._params, self._call, self._protected = topology, params, call, protected
        self.writes_back = writes_back
        #: Whether the modules get their weights in the dtype that they compute in.
        self.casts = False
        #: Hears of each gradient that a copy gets.
        self.on_gradient: Callable[[ShardedParam, torch.Tensor], Any] = _refuse_gradient
        self._open: dict[ShardedParam, nn.Parameter] = {}
        self._open_bytes, self._limit = 0, float(_MIN_OPEN_BYTES)
        self._has_met = False
        #: Of the shards as they were copied. A reference from outside the block can still edit them.
        self._checksums: dict[ShardedParam, str | None] = {}
        self._stored: set[ShardedParam] = set()
        self._edited_twice: list[str] = []

    def write_back(self) -> None:
        if self.writes_back and self._has_met:
            self._topology.roll_call.barrier(f"The end of {self._call}")
            for param in list(self._open):
                self._write_back(param)
            with self._topology.roll_call.sharing_errors(f"The end of {self._call}"):
                if self._edited_twice:
                    raise ShardingError(
                        f"In {self._call}, {self._edited_twice[0]!r} was edited both through its module and through a "
                        "reference from outside the block, and one edit would be lost. Edit it through the module only."
                    )

    def close(self) -> None:
        for param, parameter in self._open.items():
            param.parameter.requires_grad_(parameter.requires_grad)
            retire(parameter)
        self._open.clear()

    @property
    def is_all_open(self) -> bool:
        return self._limit == float("inf")

    def open_all(self) -> None:
        """After this no rank needs the others, until the block ends."""
        self._limit = float("inf")
        for param in self._params:
            self.look_up(param)

    def look_up(self, param: ShardedParam) -> torch.Tensor:
        if param not in self._open:
            if not self._has_met:
                self._topology.roll_call.barrier(self._call)
                self._has_met = True
            size = param.shape.numel() * param.shard.element_size()
            if self._open_bytes + size > self._limit:
                self._close_unreferenced()
            self._keep(param, param.gather())
            if self.writes_back:
                self._checksums[param] = checksum(param.shard)
            self._open_bytes += size
        parameter = self._open[param]
        if not self.casts:
            return parameter
        cast = parameter.to(param.layout.compute_dtype)
        return param.in_own_class(param.own_slice(cast).contiguous() if param.is_sliced else cast)

    def assign(self, param: ShardedParam, value: torch.Tensor) -> None:
        self.look_up(param)
        self._open[param].detach().copy_(value.detach())

    def _keep(self, param: ShardedParam, data: torch.Tensor) -> None:
        with outside_autograd():
            parameter = self._open[param] = param.stand_in(data)
        if parameter.requires_grad:
            parameter.register_hook(functools.partial(self.on_gradient, param))

    def _write_back(self, param: ShardedParam) -> None:
        parameter, topology = self._open[param], self._topology
        if parameter.shape != param.shape:
            raise ShardingError(f"{self._call} changed the shape of {param.name!r}. Resize it before wrapping.")
        param.parameter.requires_grad_(parameter.requires_grad)
        if self.writes_back and param not in self._protected:
            with outside_autograd():
                data = parameter.data.to(param.shard.dtype)
                topology.everyone.broadcast(data, 0, topology.device)
                self._store(param, param.cut(data))

    def _store(self, param: ShardedParam, part: torch.Tensor) -> None:
        before = self._checksums.get(param)
        if before is None or before == checksum(param.shard):
            param.shard.copy_(part)
            self._stored.add(param)
        elif before != checksum(part):
            self._edited_twice.append(param.name)

    def _close_unreferenced(self) -> None:
        """Drop the weights that the code is done with, so that the whole model is never in memory."""
        params, survivors = list(self._open), {}
        for param in params:
            self._write_back(param)
            reference, revive = weakref.ref(self._open[param]), watch_storage(self._open[param].data)
            del self._open[param]
            survivors[param] = next((found for found in (reference(), revive()) if found is not None), None)
        # The first rank decides, since all must make the same collectives.
        stays = torch.tensor([survivors[param] is not None for param in params], dtype=torch.uint8, device="cpu")
        self._topology.everyone.broadcast(stays, 0, self._topology.device)
        for param in (param for param, flag in zip(params, stays.tolist()) if flag):
            survivor = survivors[param]
            if param in self._stored:
                self._checksums[param] = checksum(param.shard)
            if isinstance(survivor, nn.Parameter):
                self._open[param] = survivor
            else:
                blank = torch.empty(param.shape, dtype=param.shard.dtype, device=self._topology.device)
                self._keep(param, blank if survivor is None else survivor)
        self._stored.clear()
        self._open_bytes = sum(param.shape.numel() * param.shard.element_size() for param in self._open)
        self._limit = max(2 * self._open_bytes, _MIN_OPEN_BYTES)
