"""Gradient norms over all ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight, read_grad
from anyshard.topology import Topology
from anyshard.versions import optim


def global_norm(topology: Topology, gradients: Sequence[tuple[Weight, torch.Tensor]], order: float) -> torch.Tensor:
    """One collective. A gradient that every rank holds whole counts once."""
    if not order > 0:
        raise ShardingError(f"norm_type={order} is not a norm. Pass a number above 0, or float('inf').")
    is_first = topology.shard.rank == 0
    counted = [gradient for weight, gradient in gradients if gradient.numel() and (weight.is_split or is_first)]
    is_wide = any(weight.range.dtype in (torch.float64, torch.complex128) for weight, _ in gradients)
    dtype = torch.float64 if is_wide else torch.float32
    norms = optim.norms(counted, order) or [torch.zeros((), dtype=dtype)]
    local = torch.stack(norms).to(topology.device, dtype)
    if order != math.inf:
        return topology.shard.all_reduce(local.pow(order).sum()).pow(1 / order)
    # A collective's maximum may pass over NaN, so that travels as a flag.
    largest = local.max()
    found = topology.shard.all_reduce(
        torch.stack([largest.nan_to_num(0, math.inf), largest.isnan()]), dist.ReduceOp.MAX
    )
    return found[0].masked_fill(found[1] > 0, math.nan)


@torch.no_grad()
def clip_grad_norm(engine: Engine, max_norm: float, order: float) -> torch.Tensor:
    engine.backward.complete_gradients()
    gradients = [(weight, gradient) for weight in engine.weights if (gradient := read_grad(weight.piece)) is not None]
    engine.announce("clip_grad_norm_()")
    norm = global_norm(engine.topology, gradients, order)
    if max_norm != math.inf:
        optim.scale_(
            [gradient for _, gradient in gradients if gradient.numel()], (max_norm / (norm + 1e-6)).clamp(max=1)
        )
    return norm
