"""Gradient norms over all ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.ranks.topology import Topology
from anyshard.state import ShardedParam, ShardedState, read_grad
from anyshard.versions import optim


def global_norm(
    topology: Topology, gradients: Sequence[tuple[ShardedParam, torch.Tensor]], order: float
) -> torch.Tensor:
    """One collective. A gradient that every rank holds whole counts once."""
    if not order > 0:
        raise ShardingError(f"norm_type={order} is not a norm. Pass a number above 0, or float('inf').")
    if any(param.is_sliced for param, _ in gradients):
        team, counted = topology.everyone, [each for param, each in gradients if each.numel() and param.is_first_copy]
    else:
        team, is_first = topology.shard, topology.shard.rank == 0
        counted = [gradient for param, gradient in gradients if gradient.numel() and (param.is_split or is_first)]
    is_wide = any(param.shard.dtype in (torch.float64, torch.complex128) for param, _ in gradients)
    dtype = torch.float64 if is_wide else torch.float32
    norms = optim.norms(counted, order) or [torch.zeros((), dtype=dtype)]
    local = torch.stack(norms).to(topology.device, dtype)
    if order != math.inf:
        return team.all_reduce(local.pow(order).sum()).pow(1 / order)
    # A collective's maximum may pass over NaN, so that travels as a flag.
    largest = local.max()
    found = team.all_reduce(torch.stack([largest.nan_to_num(0, math.inf), largest.isnan()]), dist.ReduceOp.MAX)
    return found[0].masked_fill(found[1] > 0, math.nan)


@torch.no_grad()
def clip_grad_norm(
    sharded: ShardedState, max_norm: float, order: float, others: Sequence[torch.Tensor] = ()
) -> torch.Tensor:
    """`others` are plain gradients that count too, and that are the same on all ranks."""
    sharded.scheduler.finish_gradients(averages=True)
    with sharded.writing_shards("clip_grad_norm_()", needs_gradients=True):
        gradients = [(param, each) for param in sharded.params if (each := read_grad(param.local)) is not None]
        sharded.announce("clip_grad_norm_()")
        norm = joined_norm(global_norm(sharded.topology, gradients, order), others, order)
        scale_to(max_norm, norm, [*(gradient for _, gradient in gradients), *others])
        return norm


def joined_norm(norm: torch.Tensor, others: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """That of whatever has `norm`, together with `others`."""
    if not others:
        return norm
    norms = [norm, *(each.to(norm) for each in optim.norms(others, order))]
    return torch.linalg.vector_norm(torch.stack(norms), order)  # type: ignore[no-any-return]


def scale_to(max_norm: float, norm: torch.Tensor, gradients: Sequence[torch.Tensor]) -> None:
    if max_norm != math.inf:
        optim.scale_([each for each in gradients if each.numel()], (max_norm / (norm + 1e-6)).clamp(max=1))
