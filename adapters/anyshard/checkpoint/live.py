"""The parts of a live model and its optimizers that a checkpoint holds, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.state import STAMP, ShardedParam, ShardedState, gather_states


def _prefixed(sharded: ShardedState) -> list[tuple[str, nn.Module]]:
    return [(f"{name}." if name else "", module) for name, module in sharded.root.named_modules(remove_duplicate=False)]


def buffers_of(sharded: ShardedState) -> dict[str, torch.Tensor]:
    """The persistent buffers, under every name that they have."""
    return {
        prefix + name: buffer
        for prefix, module in _prefixed(sharded)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def stateful_modules(sharded: ShardedState) -> dict[str, nn.Module]:
    return {
        f"{prefix}_extra_state": module
        for prefix, module in _prefixed(sharded)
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


def groups_of(sharded: ShardedState, optimizer: Any) -> list[list[ShardedParam]]:
    params = {param.parameter: param for param in sharded.params}
    for index, group in enumerate(optimizer.param_groups):
        for parameter in group["params"]:
            if parameter not in params:
                raise ShardingError(
                    f"Group {index} of the optimizer has a parameter of shape {tuple(parameter.shape)} that is not "
                    "this model's. Put all that it trains in one module and wrap that, or use one optimizer per model."
                )
    return [[params[parameter] for parameter in group["params"]] for group in optimizer.param_groups]


def group_names(sharded: ShardedState, optimizer: Any) -> list[list[str]]:
    return [[param.name for param in members] for members in groups_of(sharded, optimizer)]


def named_state_dict(sharded: ShardedState, optimizer: Any, call: str) -> dict[str, Any] | None:
    """`optimizer.state_dict()` of the plain model with names for indices, on the first rank's CPU. Others get None."""
    team = sharded.topology.everyone
    with sharded.topology.roll_call.sharing_errors(call):
        by_key(optimizer)
        members = groups_of(sharded, optimizer)
        saved = optimizer.state_dict()  # all that an optimizer's wrapper, such as fairseq's, offers
    groups = list(zip(saved["param_groups"], members))
    local = {p: saved["state"].get(i, {}) for group, params in groups for i, p in zip(group["params"], params)}
    states = {param.name: state for param, state in gather_states(team, local).items()}
    named = [{**group, "params": [param.name for param in params]} for group, params in groups]
    for group in named:
        group.pop(STAMP, None)  # it says whose shards the state is for, and this is whole
    return {**saved, "state": states, "param_groups": named} if team.rank == 0 else None
