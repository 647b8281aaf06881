"""Takes a model's parameters out of their `DTensor`s. Such an object cannot change its class, so it is replaced."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.plan.ignored import managed_parameters
from anyshard.plan.outer import OUTER, Outer
from anyshard.state.global_parameter import HOOKS
from anyshard.state.param import PARAM, find_param
from anyshard.state.retired import retire
from anyshard.state.sharded import parameters_by_name
from anyshard.versions import dtensors
from anyshard.versions.subclasses import is_dtensor


def unwrap_dtensors(root: nn.Module, named: Mapping[str, Any]) -> dict[Any, nn.Parameter]:
    """Of those parameters. Returns what has taken the place of each."""
    new = {each: _unwrapped(name, each) for name, each in named.items() if is_dtensor(each)}
    _replace(root, new)
    return new


@contextlib.contextmanager
def without_dtensors(root: object) -> Iterator[None]:
    """Around a wrap. If that is refused, the model gets them back."""
    if not isinstance(root, nn.Module):
        yield
        return
    new = unwrap_dtensors(root, managed_parameters(root))
    names = {each: name for name, each in parameters_by_name(root).items()} if new else {}
    try:
        yield
    except BaseException:
        _replace(root, {plain: old for old, plain in new.items() if find_param(plain) is None})
        raise
    now = parameters_by_name(root) if new else {}
    for old, plain in new.items():
        vars(old)[PARAM] = find_param(now[names[plain]])
        retire(old)


def _unwrapped(name: str, parameter: Any) -> nn.Parameter:
    if not dtensors.CAN_BUILD:
        raise ShardingError(f"{name!r} is a DTensor, which needs torch 2.4, and this is {torch.__version__}.")
    local, outer = dtensors.arrived(parameter._local_tensor), Outer(parameter._spec)
    if type(local) not in (torch.Tensor, nn.Parameter):
        raise ShardingError(f"{name!r} is a DTensor around a {type(local).__name__}. Give it plain tensors.")
    is_known = all(each.is_replicate() or dtensors.cut_of(each) for each in outer.placements)
    if not is_known or local.shape != outer.slicing.shape_of(outer.index):
        raise ShardingError(
            f"{name!r} is a DTensor of shape {tuple(outer.shape)} with placements {outer.placements}, which do not "
            f"explain its local shape {tuple(local.shape)}. Lay it out by Shard and Replicate."
        )
    if parameter.grad is not None:
        raise ShardingError(f"{name!r} is a DTensor that has a gradient. Call zero_grad() before wrapping.")
    plain = nn.Parameter(local.detach(), parameter.requires_grad)
    vars(plain).update({key: value for key, value in vars(parameter).items() if key != "_is_param"}, **{OUTER: outer})
    for _, hooks in HOOKS:
        if registered := getattr(parameter, hooks, None):
            setattr(plain, hooks, registered)
    return plain


def _replace(root: nn.Module, new: Mapping[Any, Any]) -> None:
    for table in (module._parameters for module in root.modules()) if new else ():
        for name, parameter in list(dict.items(table)):
            if parameter is not None and parameter in new:
                table[name] = new[parameter]
