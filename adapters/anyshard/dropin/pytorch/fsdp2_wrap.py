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
from anyshard.dropin.pytorch.layouts import Layout
from anyshard.dropin.pytorch.wraps import TorchWrap
from anyshard.dropin.sharding import Convert, Sharding
from anyshard.errors import ShardingError, some_of
from anyshard.plan.outer import outer_of
from anyshard.state import (
    FOLLOWS_FSDP2,
    ShardedParam,
    ShardedState,
    find_param,
    mark_uninitialised,
    parameters_of,
    unwrap_blanks,
    unwrap_dtensor,
    weight_of,
)
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions import composable, fsdp2
from anyshard.versions.subclasses import is_dtensor
from anyshard.versions.transforms import outside_compiler


class FullyShardCall(TorchWrap):
    MAY_GROUP = True

    def __init__(self, module: nn.Module, given: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        self.policy, self.reshards, self.mesh = given["mp_policy"], given["reshard_after_forward"], given["mesh"]
        if self.reshards is not False and fsdp2.keeps_root_gathered():
            self.reshards = None
        self.offload_policy = given["offload_policy"]
        asked = {
            name: given[name]
            for name in given.keys() - {"ignored_params", "reshard_after_forward", "shard_placement_fn"}
        }
        asked["mp_policy"] = types.SimpleNamespace(**{**vars(self.policy), "output_dtype": None})
        config = ShardConfig.from_fsdp2(**asked, parameters="global")
        replicated = (each for each in module.modules() if composable.is_applied("replicate", each))
        ignored = {*(given.get("ignored_params") or ()), *(p for each in replicated for p in each.parameters())}
        super().__init__(module, config, options, ignored)
        self.syncs = self.all_reduces = True
        self.divisor: float | None = None
        #: Those of one call with a list, which share their settings.
        self.group = [self]
        place = given.get("shard_placement_fn") or (lambda parameter: None)
        #: By their places, since a loader may replace parameters that still wait on the meta device.
        self._placed = {key: self._resolved(each, place(each)) for key, each in self._by_place().items()}
        self._was_meta, self._has_run = False, False
        self.zeroes_unused = False
        #: The number of backward passes when it was last left unsharded.
        self._unsharded_at: int | None = None

    def _by_place(self) -> dict[tuple[nn.Module, str], nn.Parameter]:
        own = set(self.parameters())
        tables = ((module, dict.items(module._parameters)) for module in self.members())
        return {
            (module, name): each for module, table in tables for name, each in table if each is not None and each in own
        }

    def _resolved(self, parameter: torch.Tensor, result: Any) -> tuple[Any, Any]:
        """The mesh and the placement that `shard_placement_fn` has chosen."""
        mesh, placement = (
            (result.mesh_info.mesh, result.placement) if hasattr(result, "mesh_info") else (self.mesh, result)
        )
        if placement is not None and not placement.is_shard():
            raise ShardingError(f"shard_placement_fn gave {placement}. Return a Shard, or None.")
        if mesh.mesh.tolist() != self.mesh.mesh.tolist() and not (is_dtensor(parameter) or outer_of(parameter)):
            raise ShardingError(
                "shard_placement_fn gave another mesh for a plain parameter. Make it a DTensor, or give its module a "
                "fully_shard call of its own."
            )
        if is_dtensor(parameter) and not _are_other_axes(mesh, parameter.device_mesh):  # type: ignore[attr-defined]
            raise ShardingError("A DTensor and fully_shard need different, named axes of one mesh, as in torch.")
        return mesh, placement and type(placement)(placement.dim % parameter.dim())

    def _placements(self) -> dict[nn.Parameter, tuple[Any, Any]]:
        return {each: self._placed.get(key, (self.mesh, None)) for key, each in self._by_place().items()}

    def show_waiting(self) -> None:
        """For those that are still on the meta device."""
        for parameter, placed in self._placements().items():
            if find_param(parameter) is None and not is_dtensor(parameter):
                as_dtensor.show_waiting(parameter, Layout(*placed))

    def params(self) -> list[ShardedParam]:
        return list(filter(None, map(find_param, self.parameters())))

    def stays_gathered(self) -> bool:
        return self.is_outermost if self.reshards is None else self.reshards is False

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
        names = {each: name for name, each in parameters_of(self.module).items()}
        for each in (each for wrap in self.family() for each in wrap.parameters()):
            as_dtensor.forget_waiting(each)
            if is_dtensor(each):
                unwrap_dtensor(names[each], each)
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
        as_dtensor.register(sharding.sharded, self.mesh)
        for wrap in reversed(family):
            for parameter, (mesh, placement) in wrap._placements().items():
                if (param := find_param(parameter)) is not None:
                    Layout(mesh, placement, param.outer, param.shape).give_to(param.split)
            wrap.scale_gradients()
            condition = functools.partial(_is_unsharded, weakref.ref(wrap))
            as_dtensor.set_unsharded((each for each in wrap.parameters() if isinstance(each, GlobalTensor)), condition)
        return sharding

    def configure(self) -> None:
        super().configure()
        if self.is_sharded:
            family: list[Any] = list(self.root.family())
            self.sharding().model._sync_own(any(wrap.syncs for wrap in family))
            is_hybrid = self.root.mesh.ndim > 1  # type: ignore[attr-defined]
            self.sharding().model._stay_within(is_hybrid and not any(wrap.all_reduces for wrap in family))
            for wrap in family:
                if not wrap.zeroes_unused and (zeroed := self.sharding().sharded.zeros_if_unused):
                    zeroed.difference_update(wrap.params())

    def scale_gradients(self) -> None:
        """torch divides the sum over a parameter's mesh by the size of that, unless the script sets a factor."""
        for parameter, (mesh, _) in self._placements().items():
            if (param := find_param(parameter)) is not None:
                param.gradient_scale = 1.0 if self.divisor is None else mesh.size() / self.divisor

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


def _are_other_axes(first: Any, second: Any) -> bool:
    shared = set(first.mesh.flatten().tolist()).intersection(second.mesh.flatten().tolist())
    return bool(first.mesh_dim_names and second.mesh_dim_names) and len(shared) == 1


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
