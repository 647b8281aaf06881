"""Builds optimizers for a sharded model, and adopts those from before it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch

from anyshard.errors import ShardingError, did_you_mean
from anyshard.state import ShardedState, find_param, parameters_by_name
from anyshard.versions.autograd import can_have_gradient
from anyshard.versions.optim import fastest_flags


def members_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def build_optimizer(sharded: ShardedState, cls: Any, groups: Iterable[Any] | None, options: dict[str, Any]) -> Any:
    by_name = parameters_by_name(sharded.root)

    def resolve(item: Any) -> Any:
        if isinstance(item, Mapping):
            members = [item["params"]] if isinstance(item["params"], (str, torch.Tensor)) else item["params"]
            return {**item, "params": [resolve(member) for member in members]}
        if isinstance(item, str) and item not in by_name:
            raise ShardingError(f"groups has {item!r}, which is no parameter.{did_you_mean(item, by_name)}")
        return by_name[item] if isinstance(item, str) else item

    parameters = list(dict.fromkeys(by_name.values()))
    members = parameters if groups is None else [resolve(item) for item in groups]
    if not {"fused", "foreach", "differentiable"} & options.keys():
        options = {
            **fastest_flags(cls, list(filter(can_have_gradient, parameters))),
            **options,
        }
    optimizer = cls(members, **options)
    sharded.view.check_optimizer(optimizer)
    return optimizer


def adopt(sharded: ShardedState, optimizer: Any) -> Any:
    params = [(group, [find_param(parameter) for parameter in group["params"]]) for group in optimizer.param_groups]
    if not any(param and param.owner is sharded for _, members in params for param in members):
        raise ShardingError(
            "This optimizer holds none of this model's parameters. Build it on the module that you wrap."
        )
    for group, members in params:
        for position, param in enumerate(members):
            if param is not None and param.owner is sharded:
                state = optimizer.state.pop(group["params"][position], None)
                group["params"][position] = param.shown
                if state and not any(isinstance(value, torch.Tensor) and value.is_meta for value in state.values()):
                    optimizer.state[param.shown] = sharded.view.adopt_state(param, state)
    sharded.view.check_optimizer(optimizer)
    return optimizer
