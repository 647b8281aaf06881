"""Takes a model's parameters out of their `DTensor`s. The objects stay, so that an optimizer from before keeps them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.plan.ignored import managed_parameters
from anyshard.plan.outer import OUTER, Outer
from anyshard.state.gradient_hooks import HOOKS
from anyshard.state.param import find_param
from anyshard.versions import dtensors
from anyshard.versions.subclasses import is_dtensor, try_swapping, with_dtensors_slots


@contextlib.contextmanager
def without_dtensors(root: object) -> Iterator[None]:
    """Around a wrap. If that is refused, they are `DTensor`s again."""
    with contextlib.ExitStack() as undo:
        for name, parameter in managed_parameters(root).items() if isinstance(root, nn.Module) else ():
            if is_dtensor(parameter):
                undo.callback(unwrap_dtensor(name, parameter))
        yield
        undo.pop_all()


def unwrap_dtensor(name: str, parameter: Any) -> Callable[[], None]:
    """It becomes a plain parameter over its local tensor. Returns a function that undoes this."""
    outer, local = _check(name, parameter)
    cls, attributes, spec = type(parameter), vars(parameter), parameter._spec
    hooks = {name: registered for _, name in HOOKS if (registered := getattr(parameter, name, None))}
    other: Any = nn.Parameter(local.detach(), parameter.requires_grad)
    if not try_swapping(parameter, other):
        raise ShardingError(f"torch holds on to {name!r}, so it cannot leave its class. Wrap the model before it runs.")
    del parameter._local_tensor, parameter._spec
    parameter.__class__ = with_dtensors_slots(nn.Parameter)
    parameter.__dict__ = {**{key: value for key, value in attributes.items() if key != "_is_param"}, OUTER: outer}
    for kind, registered in hooks.items():
        setattr(parameter, kind, registered)

    def undo() -> None:
        if find_param(parameter) is None and try_swapping(parameter, other):
            parameter.__class__, parameter.__dict__ = cls, attributes
            parameter._local_tensor, parameter._spec = local, spec

    return undo


def _check(name: str, parameter: Any) -> tuple[Outer, torch.Tensor]:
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
    return outer, local
