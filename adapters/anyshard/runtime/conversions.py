"""`DTensor` takes its ranks to have one loss between them. Where they get different batches, each has its own.

The two views differ only where a replicated `DTensor` becomes a plain tensor, or is made from one. So from a forward
until its backward, the first sums the gradients of their losses, and the second is an error.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Collection, Sequence
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.plan.outer import axes_within
from anyshard.state.param import LENT_BY
from anyshard.versions import dtensors
from anyshard.versions.one_thread import BEFORE_NEXT_PASS
from anyshard.versions.subclasses import is_dtensor

_LEAVE_OUT = "By the model's mesh they get different batches. Leave a tensor axis out of it, as in mesh=mesh['dp']."


class Conversions:
    def __init__(self, data_ranks: Collection[int]) -> None:
        self.data_axes = functools.cache(functools.partial(axes_within, ranks=data_ranks))
        _patch()

    def start(self) -> None:
        _ACTIVE.add(self)
        BEFORE_NEXT_PASS.add(self)

    def before_pass(self, roots: Sequence[Any]) -> None:
        for loss in (each for each in roots if is_dtensor(each) and each.numel() == 1):
            if self.data_axes(loss.device_mesh):
                raise ShardingError(
                    f"The loss is a DTensor, and so one for the ranks of {loss.device_mesh}. {_LEAVE_OUT} If they do "
                    "get different tokens, call backward() on loss.full_tensor()."
                )

    def stop(self) -> None:
        _ACTIVE.discard(self)


_ACTIVE: weakref.WeakSet[Conversions] = weakref.WeakSet()


def _replicated_data_axes(mesh: Any, placements: Sequence[Any]) -> set[int]:
    return {axis for each in _ACTIVE for axis in each.data_axes(mesh) if placements[axis].is_replicate()}


def _to_plain(stock: Function, ctx: Any, tensor: Any, grad_placements: Any) -> Any:
    ctx.summed = None
    if grad_placements is None and (axes := _replicated_data_axes(tensor.device_mesh, tensor.placements)):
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
    if ctx.needs_input_grad[0]:
        asked = others[3] if len(others) > 3 else None  # grad_placements, in new releases
        if _replicated_data_axes(mesh, placements) & _replicated_data_axes(mesh, asked or placements):
            raise ShardingError(
                f"An activation was declared equal on the ranks of {mesh}, as under tensor parallelism. {_LEAVE_OUT}"
            )
    return stock(ctx, tensor, mesh, placements, *others)


@functools.cache
def _patch() -> None:
    to_plain, from_plain = dtensors.conversions()
    Patches().wrap(to_plain, "forward", _to_plain)
    Patches().wrap(to_plain, "backward", _backward_of_to_plain)
    Patches().wrap(from_plain, "forward", _from_plain)
