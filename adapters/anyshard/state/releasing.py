"""Takes a parameter out of its sharded model."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from anyshard.state.global_weight import weight_of
from anyshard.state.gradient_hooks import HOOKS
from anyshard.state.param import PARAM, ShardedParam
from anyshard.tensors.tensor import VIEW
from anyshard.versions.subclasses import as_plain_tensors, set_class, try_swapping, write_data, write_grad


def release(param: ShardedParam, data: torch.Tensor) -> None:
    """The user's object becomes a plain parameter over `data`. `param` keeps the shard, and can still gather it."""
    parameter: Any = param.shown
    trains = parameter.requires_grad
    hooks = {theirs: getattr(weight_of(param).hooks, ours) for ours, theirs in HOOKS}
    set_class(parameter, nn.Parameter)
    with as_plain_tensors():
        (parameter._backward_hooks or {}).clear()
        write_grad(parameter, None)
        if not (parameter is param.parameter and try_swapping(parameter, nn.Parameter(data, trains))):
            write_data(parameter, data)
    parameter.__dict__ = {name: value for name, value in vars(parameter).items() if name not in (PARAM, VIEW)}
    for name, registered in hooks.items():
        if registered:
            setattr(parameter, name, registered)
