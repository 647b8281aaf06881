"""One call of `fully_shard`, as a wrap of the tree."""

from __future__ import annotations

import functools
import types
import warnings
import weakref
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard import nested
from anyshard.config import ShardConfig
from anyshard.dropin.hollow import hollow
from anyshard.dropin.pytorch import as_dtensor
from anyshard.dropin.pytorch.wraps import TorchWrap
from anyshard.dropin.sharding import Convert, Sharding
from anyshard.errors import ShardingError, some_of
from anyshard.state import (
    FOLLOWS_FSDP2,
    ShardedParam,
    ShardedState,
    find_param,
    mark_uninitialised,
    parameters_of,
    unwrap_blanks,
    weight_of,
)
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions import composable, fsdp2
from anyshard.versions.transforms import outside_compiler


class FullyShardCall(TorchWrap):
    def __init__(self, module: nn.Module, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self.policy, self.reshards, self.mesh = given["mp_policy"], given["reshard_after_forward"], given["mesh"]
        if self.reshards is not False and fsdp2.keeps_root_gathered():
            self.reshards = None
        self.offload_policy = given["offload_policy"]
        asked = {name: given[name] for name in given.keys() - {"ignored_params", "reshard_after_forward"}}
        asked["mp_policy"] = types.SimpleNamespace(**{**vars(self.policy), "output_dtype": None})
        config = ShardConfig.from_fsdp2(**asked, parameters="global")
        replicated = (each for each in module.modules() if composable.is_applied("replicate", each))
        ignored = {*(given.get("ignored_params") or ()), *(p for each in replicated for p in each.parameters())}
        super().__init__(module, config, options, ignored)
        self.syncs, self.divisor = True, None
        #: Those of one call with a list, which share their settings.
        self.group = [self]
        self._scalings: list[Any] = []
        self._was_meta, self._has_run = False, False
        self.zeroes_unused = False
        #: The number of backward passes when it was last left unsharded.
        self._unsharded_at: int | None = None

    def params(self) -> list[ShardedParam]:
        return list(filter(None, map(find_param, self.parameters())))

    def stays_gathered(self) -> bool:
        return self.outer is None if self.reshards is None else self.reshards is False

    @property
    def is_unsharded(self) -> bool:
        """Whether torch would show its weights as plain tensors between calls."""
        return self._unsharded_at is not None and self._unsharded_at == self.sharding().model._backward_passes

    def set_unsharded(self, is_on: bool) -> None:
        """Until the next backward has ended."""
        for wrap in self.group:
            wrap._unsharded_at = wrap.sharding().model._backward_passes if is_on else None

    def shard(self, convert: Convert | None = None) -> Sharding:
        """Parameters from the meta device get memory, and NaN. Buffers stay there, for the script to fill."""
        buffers: Any = [(each._buffers, *pair) for each in self.module.modules() for pair in each._buffers.items()]
        blank = [(table, name, buffer) for table, name, buffer in buffers if buffer is not None and buffer.is_meta]
        for table, name, buffer in blank:
            table[name] = mark_uninitialised(torch.empty_like(buffer, device=self.device))
        unwrap_blanks(self.module)
        for each in (each for wrap in self.family() for each in wrap.parameters()):
            as_dtensor.forget_waiting(each)
            if each.is_meta:
                placed = nn.Parameter(hollow(each.shape, each.dtype, self.device), each.requires_grad)
                torch._C._swap_tensor_impl(each, placed)
                self._was_meta = True
        family: list[Any] = list(self.family())
        for wrap in family:
            wrap._unsharded_at = None
        vars(self.module)[FOLLOWS_FSDP2] = True
        sharding = super().shard(convert)
        for table, name, buffer in blank:
            table[name] = buffer
        as_dtensor.register(sharding.sharded.topology, self.mesh)
        for wrap in family:
            condition = functools.partial(_is_unsharded, weakref.ref(wrap))
            as_dtensor.set_unsharded((each for each in wrap.parameters() if isinstance(each, GlobalTensor)), condition)
        return sharding

    def configure(self) -> None:
        super().configure()
        if self.is_sharded:
            family: list[Any] = list(self.root.family())
            self.sharding().model._is_syncing = any(wrap.syncs for wrap in family)
            for wrap in family:
                wrap._scale_gradients()
                if not wrap.zeroes_unused and (zeroed := self.sharding().sharded.zeros_if_unused):
                    zeroed.difference_update(wrap.params())

    def _scale_gradients(self) -> None:
        while self._scalings:
            self._scalings.pop().remove()
        if self.divisor is not None:
            scale = functools.partial(torch.mul, other=self.team.size / self.divisor)
            for each in (each for each in self.parameters() if each.is_floating_point()):
                trains = each.requires_grad  # a frozen one may train later
                self._scalings.append(each.requires_grad_().register_hook(scale))  # type: ignore[no-untyped-call]
                each.requires_grad_(trains)

    def convert(self, convert: Convert) -> None:
        super().convert(convert)
        for each in parameters_of(self.holder).values():
            if each.is_meta:  # an ignored one
                torch._C._swap_tensor_impl(each, nn.Parameter(convert(each), each.requires_grad))

    @outside_compiler
    def start_forward(self, inputs: Any) -> Any:
        root: Any = self.root
        if not root._has_run:
            for name in (name for name, each in parameters_of(root.module).items() if each.is_meta):
                raise ShardingError(f"{name!r} is on the meta device. Call to_empty() on the model, and initialise it.")
            sharded, root._has_run = self.sharding().sharded, True
            if any(wrap._was_meta for wrap in root.family()):
                _zero_what_is_unset(sharded)
        self.set_unsharded(self.stays_gathered())
        if self.zeroes_unused:  # as in torch, only those of modules that have run
            self.sharding().sharded.zeros_if_unused.update(self.params())
        return self.prepare_inputs(inputs)

    @outside_compiler
    def end_forward(self, result: Any) -> Any:
        return result if self.policy.output_dtype is None else nested.cast_floats(result, self.policy.output_dtype)


def _is_unsharded(wrap: weakref.ref[FullyShardCall]) -> bool:
    return (alive := wrap()) is not None and alive.is_unsharded


@torch.no_grad()
def _zero_what_is_unset(sharded: ShardedState) -> None:
    """torch leaves such weights whatever their memory held. That is often zero, and so scripts get by."""
    unwritten = [each for each in sharded.params if not weight_of(each).storage.writes]
    if unset := [each for each in unwritten if each.parameter.numel() and each.parameter.isnan().all()]:
        names = some_of(each.name for each in unset)
        warnings.warn(f"anyshard: nothing has initialised {names} since to_empty(). They get zeros.", stacklevel=1)
        for each in unset:
            each.parameter.zero_()
