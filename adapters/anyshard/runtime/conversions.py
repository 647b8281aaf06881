"""`DTensor` takes its ranks to have one loss between them. Where they get different batches, each has its own.

The two views differ only where a replicated `DTensor` becomes a plain tensor, or is made from one. The first must sum
the gradients of the ranks' losses, and the second must not. That is done within a model's calls, and for the `DTensor`s
that have come out of them.
"""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.plan.outer import axes_within, sources_of
from anyshard.runtime.backward import Backward
from anyshard.state.param import LENT_BY, find_param
from anyshard.state.sharded import ShardedState
from anyshard.versions import dtensors
from anyshard.versions.autograd import is_backward_running
from anyshard.versions.one_thread import PASS_LISTENERS
from anyshard.versions.subclasses import is_dtensor
from anyshard.versions.transforms import outside_compiler

_LEAVE_OUT = "By the model's mesh they get different batches. Leave a tensor axis out of it, as in mesh=mesh['dp']."


class Conversions:
    """For a model that has `DTensor`s along ranks with different batches."""

    def __init__(self, sharded: ShardedState, backward: Backward) -> None:
        self._sharded, self._backward = sharded, backward
        self._outers = {param.outer for param in sharded.params if param.outer}
        self.data_axes = functools.cache(functools.partial(axes_within, ranks=sharded.topology.data.ranks))
        _MODELS.add(self)
        PASS_LISTENERS.add(self)
        patch()

    @property
    def is_running(self) -> bool:
        """A reentrant checkpoint runs a part of a forward again, within no call."""
        return self._sharded.scheduler.is_busy or self._backward.is_running

    def has_made(self, tensor: torch.Tensor) -> bool:
        return self.is_running or any(each is self or each in self._outers for each in sources_of(tensor))

    def before_pass(self, roots: Sequence[Any]) -> None:
        if self.is_running or is_backward_running():
            return
        for loss in (each for each in roots if is_dtensor(each) and each.numel() == 1):
            if self.data_axes(loss.device_mesh) and self.has_made(loss):
                raise ShardingError(
                    f"The loss is a DTensor, and so one for the ranks of {loss.device_mesh}. {_LEAVE_OUT} If they do "
                    "get different tokens, call backward() on loss.full_tensor()."
                )


_MODELS: weakref.WeakSet[Conversions] = weakref.WeakSet()


def _replicated(axes: Sequence[int], placements: Sequence[Any]) -> set[int]:
    return {axis for axis in axes if placements[axis].is_replicate()}


def _to_plain(stock: Function, ctx: Any, tensor: Any, grad_placements: Any) -> Any:
    ctx.summed = None
    for model in _MODELS if grad_placements is None and ctx.needs_input_grad[0] else ():
        axes = _replicated(model.data_axes(tensor.device_mesh), tensor.placements)
        if axes and model.has_made(tensor):
            grad_placements = dtensors.gradient_placements(tensor.placements, partial=axes)
            if LENT_BY not in vars(tensor):  # a weight's own reduction takes that sum
                ctx.summed = dtensors.gradient_placements(tensor.placements, partial=())
    return stock(ctx, tensor, grad_placements)


def _backward_of_to_plain(stock: Function, ctx: Any, local: torch.Tensor | None) -> Any:
    gradient, *others = stock(ctx, local)
    if gradient is not None and getattr(ctx, "summed", None) is not None:
        gradient = gradient.redistribute(gradient.device_mesh, ctx.summed)
    return gradient, *others


def _from_plain(stock: Function, ctx: Any, tensor: torch.Tensor, mesh: Any, placements: Any, *others: Any) -> Any:
    model = ctx.anyshard_source = next((each for each in _MODELS if each.is_running), None)
    if model is not None and ctx.needs_input_grad[0]:
        asked = others[3] if len(others) > 3 else None  # grad_placements, in new releases
        axes = _replicated([*_replicated(model.data_axes(mesh), placements)], asked or placements)
        if axes and find_param(tensor) is None:
            raise ShardingError(
                f"An activation was declared equal on the ranks of {mesh}, as under tensor parallelism. {_LEAVE_OUT}"
            )
        ctx.copies = math.prod(map(mesh.size, axes))
    return stock(ctx, tensor, mesh, placements, *others)


def _backward_of_from_plain(stock: Function, ctx: Any, gradient: Any) -> Any:
    """Each of those ranks gets the sum, which the weight's reduction would add up again."""
    local, *others = stock(ctx, gradient)
    return local if local is None or getattr(ctx, "copies", 1) == 1 else local / ctx.copies, *others


@functools.cache
def patch() -> None:
    to_plain, from_plain = dtensors.conversions()
    Patches().wrap(to_plain, "forward", outside_compiler(_to_plain))
    Patches().wrap(to_plain, "backward", _backward_of_to_plain)
    Patches().wrap(from_plain, "forward", outside_compiler(_from_plain))
    Patches().wrap(from_plain, "backward", _backward_of_from_plain)
