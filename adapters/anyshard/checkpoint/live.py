"""The parts of a live model and its optimizers that a checkpoint holds, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.runtime.engine import Engine


def _prefixed(engine: Engine) -> list[tuple[str, nn.Module]]:
    return [(f"{name}." if name else "", module) for name, module in engine.root.named_modules(remove_duplicate=False)]


def buffers_of(engine: Engine) -> dict[str, torch.Tensor]:
    """The persistent buffers, under every name that they have."""
    return {
        prefix + name: buffer
        for prefix, module in _prefixed(engine)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def stateful_modules(engine: Engine) -> dict[str, nn.Module]:
    return {
        f"{prefix}_extra_state": module
        for prefix, module in _prefixed(engine)
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def by_key(optimizer: Any) -> dict[str, Any]:
    optimizers = {} if optimizer is None else dict(optimizer) if isinstance(optimizer, Mapping) else {"": optimizer}
    for key, each in optimizers.items():
        if not isinstance(key, str) or not hasattr(each, "param_groups"):
            raise ShardingError(
                f"optimizer has a {type(each).__name__}. Pass the optimizer itself, or a dict of optimizers by name."
            )
    return optimizers


def group_names(engine: Engine, optimizer: Any) -> list[list[str]]:
    names = {weight.piece: weight.name for weight in engine.weights}
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter not in names:
                raise ShardingError(
                    f"Group {index} of the optimizer has a parameter of shape {tuple(parameter.shape)} that is not "
                    "this model's. Put all that it trains in one module and wrap that, or use one optimizer per model."
                )
    return [[names[parameter] for parameter in group["params"]] for group in optimizer.param_groups]
