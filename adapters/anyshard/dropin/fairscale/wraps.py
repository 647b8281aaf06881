"""What fairscale's wraps add to the tree: wrappers that add no part to any name, and marks on the parameters."""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import nn

from anyshard.config import ShardConfig
from anyshard.dropin.fairscale.front import IS_FLAT, FairscaleFront, without_fronts
from anyshard.dropin.sharding import Convert, Parked, Sharding
from anyshard.dropin.wraps import Wrap, own_parameters
from anyshard.local import first_rank_state
from anyshard.plan.build import keeps_precision
from anyshard.plan.units import has_forward
from anyshard.state import ShardedParam, find_param, sharded_states_in

DIVIDE_FACTORS = ("gradient_predivide_factor", "gradient_postdivide_factor")


class FairscaleWrap(Wrap):
    KEY = "_wrap"
    SHARED_OPTIONS: ClassVar[Mapping[str, str]] = {
        "param_dtype": "mixed_precision or compute_dtype",
        "reduce_dtype": "fp32_reduce_scatter",
        "buffer_dtype": "buffer_dtype",
        "offload": "move_params_to_cpu",
    }

    holder: FairscaleFront

    def __init__(self, holder: nn.Module, config: ShardConfig, options: Mapping[str, Any]) -> None:
        #: The module's parameters that the script has declared to be another wrap's.
        self.shared: list[nn.Parameter] = []
        super().__init__(holder, config, options)

    @property
    def module(self) -> nn.Module:
        return self.holder._plain

    def contents(self) -> Iterable[nn.Module]:
        return [self.holder._behind]

    def members(self) -> list[nn.Module]:
        return list(_up_to_fronts(self.holder._behind))

    def parameters(self) -> list[nn.Parameter]:
        shared = set(self.shared)
        return [each for each in super().parameters() if each not in shared]

    def scale_gradients(self) -> None:
        """fairscale divides their sum by each factor that is above 1. A tied parameter follows its first wrap."""
        for wrap in reversed(self.root.family()) if self.is_sharded else ():
            factors = [vars(wrap.holder)[name] for name in DIVIDE_FACTORS]
            scale = self.team.size / math.prod(max(factor, 1) for factor in factors)
            for param in filter(None, map(find_param, wrap.parameters())):
                param.gradient_scale = 1.0 if math.isclose(scale, 1) else scale

    def decides_precision(self) -> bool:
        """Batch norms keep their precision under any config, which is what wraps of their own are for."""
        return not all(keeps_precision(module) for module in self.members() if own_parameters(module))

    def merge(self, wraps: Sequence[Wrap]) -> dict[str, Any]:
        units = [wrap for wrap in wraps if wrap.module is not self.module and has_forward(wrap.module)]
        strategies = {wrap.config.strategy for wrap in units if wrap.decides_precision()} or {self.config.strategy}
        return {
            **super().merge(wraps),
            "strategy": "grad_op" if strategies == {"grad_op"} else "full",
            # With none given, the model goes by where its weights are, which `cuda()` may have changed.
            "device": next((wrap.config.device for wrap in wraps if wrap.config.device is not None), None),
        }

    def build(self, config: ShardConfig, parked: Parked, convert: Convert | None) -> Sharding:
        with without_fronts(self.module):
            sharding = super().build(config, parked, convert)
            if sharding.sharded.topology.device.type == "cuda":
                for module in self.module.modules():
                    vars(module)["_apply"] = functools.partial(_apply_within_wrap, module)
        return sharding

    def shard(self, convert: Convert | None = None) -> Sharding:
        sharding = super().shard(convert)
        for param in sharding.sharded.params:
            _label(param, self.team.size)
            _follow_link(param)
        for wrap in self.family():
            vars(wrap.holder).update(_is_root=wrap is self, compute_device=sharding.sharded.topology.device)
            for parameter in wrap.parameters():
                vars(parameter)[IS_FLAT] = wrap.holder.flatten_parameters
        for wrap in self.apart():
            vars(wrap.holder)["_is_root"] = False
        self.scale_gradients()
        first_rank_state.offer(sharding.sharded)
        return sharding


def _up_to_fronts(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, FairscaleFront):
        yield module
        for child in module.children():
            yield from _up_to_fronts(child)


def stays_on_gpu(module: nn.Module, convert: Convert) -> bool:
    """Trainers call `cpu()` when they finish, on the wrap or on the module within it, and fairscale allows that."""
    for sharded in sharded_states_in(module)[:1]:
        probe = torch.empty(0, dtype=sharded.params[0].shard.dtype, device=sharded.topology.device)
        if probe.is_cuda and (moved := convert(probe)).device.type == "cpu" and moved.dtype == probe.dtype:
            warnings.warn(f"anyshard: a sharded model stays on {probe.device}. Delete it to free that.", stacklevel=1)
            return True
    return False


def _apply_within_wrap(module: nn.Module, convert: Convert, *args: Any, **kwargs: Any) -> Any:
    return module if stays_on_gpu(module, convert) else type(module)._apply(module, convert, *args, **kwargs)


def _follow_link(param: ShardedParam) -> None:
    """fairscale's MEVO computes with the weight that its trigger's `_linked_param` holds, which must be whole then."""
    if (linked := find_param(vars(param.shown).get("_linked_param"))) is not None:
        vars(param.unsharded)["_linked_param"] = linked.unsharded


def _label(param: ShardedParam, world_size: int) -> None:
    """Code that computes its own gradient norm sums over the ranks for parameters that have `_is_sharded`."""
    vars(param.shown).pop("_is_sharded", None)
    vars(param.shown)["_orig_size"] = param.shape
    if param.is_split or world_size == 1:
        vars(param.shown)["_is_sharded"] = param.is_split
    elif param.trainable and param.layout.whole_because in ("scalar", "complex"):
        warnings.warn(
            f"anyshard: the {param.layout.whole_because} parameter {param.name!r} stays whole on every rank, "
            "so code that sums gradient norms over the ranks counts it once per rank. clip_grad_norm_ counts it once.",
            stacklevel=2,
        )
