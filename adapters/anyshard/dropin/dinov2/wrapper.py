"""Wraps the parts of a student and a teacher."""

from __future__ import annotations

import functools
import types
from collections.abc import Collection, Mapping
from typing import Any, Callable

import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import ShardingStrategy

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.model import ShardedModel
from anyshard.plan.units import has_forward
from anyshard.state import sharded_state_of
from anyshard.translate.fsdp1 import STRATEGY_NAMES


class Part(ShardedModel):
    #: DINOv2 makes its parts share this private attribute of FSDP1. Nothing here needs it.
    _streams = None

    def __init__(self, module: nn.Module, config: ShardConfig, classes: Collection[type]) -> None:
        # One set of classes serves all parts, and a head has none of them.
        found = {type(m) for m in module.modules() if isinstance(m, tuple(classes)) and has_forward(m)}
        units: dict[str, Any] = {} if config.units or config.min_params else {"units": found}
        # Frozen parameters would get a buffer of their own, and the student's shards would not match the teacher's.
        floats = {name: parameter for name, parameter in module.named_parameters() if parameter.is_floating_point()}
        frozen = [name for name, parameter in floats.items() if not parameter.requires_grad]
        thawed = frozen if config.frozen == "shard" and len(frozen) < len(floats) else []
        for name in thawed:
            module.get_parameter(name).requires_grad_(True)
        try:
            super().__init__(module, config, **units)
        finally:
            for name in thawed:
                module.get_parameter(name).requires_grad_(False)

    @property
    def sharding_strategy(self) -> ShardingStrategy:
        return ShardingStrategy[STRATEGY_NAMES[self.plan.strategy]]

    @property
    def params(self) -> list[nn.Parameter]:
        """This rank's shards. Empty ones are left out, since some multi-tensor kernels mishandle them."""
        return [param.shown for param in sharded_state_of(self).params if param.shard.numel()]


def _setting(config: Any, name: str) -> Any:
    value = config.get(name) if isinstance(config, Mapping) else getattr(config, name, None)
    if value is None:
        raise ShardingError(f"model_cfg has no {name!r}. Pass one part's section of compute_precision.")
    return value


def get_fsdp_wrapper(
    model_cfg: Any, modules_to_wrap: Collection[type] = (), **options: Any
) -> Callable[[nn.Module], ShardedModel]:
    """A function that shards a module, with those classes as units. `options` are those of `ShardConfig`."""
    precision = _setting(model_cfg, "mixed_precision")
    dtypes = {name: _setting(precision, name) for name in ("param_dtype", "reduce_dtype", "buffer_dtype")}
    config = ShardConfig.from_fsdp1(
        sharding_strategy=_setting(model_cfg, "sharding_strategy"),
        mixed_precision=types.SimpleNamespace(**dtypes, keep_low_precision_grads=False),
        **{"parameters": "local", **options},
    )
    return functools.partial(Part, config=config, classes=modules_to_wrap)


def is_fsdp(x: object) -> bool:
    return isinstance(x, ShardedModel)


def is_sharded_fsdp(x: object) -> bool:
    return isinstance(x, ShardedModel) and x.plan.strategy != "none"


def free_if_fsdp(x: object) -> None:
    if isinstance(x, ShardedModel):
        x.reshard()


def get_fsdp_modules(x: nn.Module) -> list[ShardedModel]:
    """The wrapped parts within `x`. The `params` of each include those of its units."""
    return [module for module in x.modules() if isinstance(module, ShardedModel)]


def reshard_fsdp_model(x: nn.Module) -> None:
    for module in get_fsdp_modules(x):
        module.reshard()


def rankstr() -> str:
    return f"rank_{dist.get_rank() if dist.is_initialized() else 0}"
