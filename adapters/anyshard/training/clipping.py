"""Gradient norms over all ranks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from typing import Any, Callable, Optional

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.ranks.referee import Urgency
from anyshard.ranks.rendezvous import Point
from anyshard.ranks.topology import Topology
from anyshard.state import ShardedParam, ShardedState, params_of_one_model, read_grad, state_of_param, weight_of
from anyshard.tensors.expressions import digest, spell
from anyshard.versions import optim
from anyshard.versions.autograd import is_backward_running
from anyshard.versions.subclasses import local_of

CALL = "clip_grad_norm_()"
#: This rank's tensors of one model, each after the parameter of which it is a part. That is None if the rank owns it.
Parts = Sequence[tuple[Optional[ShardedParam], torch.Tensor]]
Gradients = Sequence[tuple[ShardedParam, torch.Tensor]]


def global_norm(topology: Topology, gradients: Gradients, order: float) -> torch.Tensor:
    """One collective. A gradient that every rank holds whole counts once."""
    if not order > 0:
        raise ShardingError(f"norm_type={order} is not a norm. Pass a number above 0, or float('inf').")
    filled = list(itertools.compress(gradients, map(torch.numel, [each for _, each in gradients])))
    if [param for param, _ in gradients if param.is_sliced]:
        team, counted = topology.everyone, [each for param, each in filled if param.is_first_copy]
    else:
        team, is_first = topology.shard, topology.shard.rank == 0
        counted = [each for param, each in filled if param.is_split or is_first]
    is_wide = {param.layout.dtype for param, _ in gradients} & {torch.float64, torch.complex128}
    dtype = torch.float64 if is_wide else torch.float32
    norms = optim.norms(counted, order) or [torch.zeros((), dtype=dtype)]
    local = torch.stack(norms).to(topology.device, dtype)
    if order != math.inf:
        return team.all_reduce(local.pow(order).sum()).pow(1 / order)
    # A collective's maximum may pass over NaN, so that travels as a flag.
    largest = local.max()
    found = team.all_reduce(torch.stack([largest.nan_to_num(0, math.inf), largest.isnan()]), dist.ReduceOp.MAX)
    return found[0].masked_fill(found[1] > 0, math.nan)


def total_norm(sharded: ShardedState, parts_of: Callable[[ShardedState], Parts], order: float) -> torch.Tensor:
    """Of a model, with what its ranks own and the models within it."""
    own = _norm_of_own(sharded, parts_of, order)
    with sharded.writing_shards(CALL, needs_gradients=True):
        shared = [(param, each) for param, each in parts_of(sharded) if param is not None]
        return joined_norm(global_norm(sharded.topology, shared, order), own, order)


def _norm_of_own(sharded: ShardedState, parts_of: Callable[[ShardedState], Parts], order: float) -> list[torch.Tensor]:
    """Each rank's own counts once, and so does each inner model. Empty if no rank has either."""
    if not sharded.has_own:
        return []
    topology = sharded.topology
    topology.roll_call.barrier(CALL)
    norms = {inner: total_norm(inner, parts_of, order) for inner in sharded.inner}
    of_inner = [norm for inner, norm in norms.items() if inner.topology.everyone.rank == 0]
    owned = [each for param, each in parts_of(sharded) if param is None and each.numel()]
    owned = [each.coalesce().values() if each.is_sparse else each for each in owned]
    table = torch.zeros(2, topology.everyone.size, dtype=torch.float64, device=topology.device)
    for row, tensors in zip(table, (owned, of_inner)):
        row[topology.everyone.rank] = joined_norm(row.new_zeros(()), tensors, order)
    totals = torch.linalg.vector_norm(topology.everyone.all_reduce(table), order, dim=1)
    if not sharded.config.ignore:  # a script may average what is in DDP's list itself, and DDP counts that once
        totals[0] = torch.where((table[0] == table[0, 0]).all(), table[0, 0], totals[0])
    return [totals]


def _gradients_of(sharded: ShardedState) -> Parts:
    shared = [(param, each) for param in sharded.params if (each := read_grad(param.local)) is not None]
    return [*shared, *((None, local_of(each.grad)) for each in sharded.owned if each.grad is not None)]


@torch.no_grad()
def clip_grad_norm(
    sharded: ShardedState,
    max_norm: float,
    order: float,
    others: Sequence[torch.Tensor] = (),
    unsummed: Collection[ShardedState] = (),
) -> torch.Tensor:
    """`others` are plain gradients that count as they are on this rank. So do those of the inner models `unsummed`."""
    family = sharded.family()
    for model in family:
        model.scheduler.finish_gradients(averages=True)
    own = _norm_of_own(sharded, lambda model: [] if model in unsummed else _gradients_of(model), order)
    own += [each for model in unsummed for _, each in _gradients_of(model) if each.numel()]
    with sharded.writing_shards(CALL, needs_gradients=True):
        gradients = _gradients_of(sharded)
        shared = [(param, each) for param, each in gradients if param is not None]
        sharded.announce(CALL)
        norm = joined_norm(global_norm(sharded.topology, shared, order), [*own, *others], order)
        scale_to(max_norm, norm, [*(each for _, each in gradients), *others])
    for model in family[1:]:
        with model.writing_shards(CALL, needs_gradients=True):
            scale_to(max_norm, norm, [each for _, each in _gradients_of(model)])
    return norm


@torch.no_grad()
def try_clipping_together(parameters: Sequence[torch.Tensor], max_norm: float, order: float) -> torch.Tensor | None:
    """As torch's function, for one model's global parameters. None unless all ranks clip the same gradients alike."""

    def clip(topology: Topology, gradients: Gradients) -> torch.Tensor:
        with topology.watchdog.communicating:
            norm = global_norm(topology, gradients, order).to(gradients[0][1])
        scale_to(max_norm, norm, [each for _, each in gradients])
        return norm

    return _try_together(parameters, (max_norm, order), clip) if order > 0 else None


@torch.no_grad()
def try_scaling_together(parameters: Sequence[torch.Tensor], max_norm: float, norm: torch.Tensor) -> bool:
    """The same for its second half, `clip_grads_with_norm_`."""

    def scale(topology: Topology, gradients: Gradients) -> torch.Tensor:
        scale_to(max_norm, norm, [each for _, each in gradients])
        return norm

    return (
        type(norm) is torch.Tensor and not norm.ndim and _try_together(parameters, (max_norm, norm), scale) is not None
    )


def _try_together(
    parameters: Sequence[torch.Tensor], arguments: Sequence[Any], action: Callable[[Topology, Gradients], torch.Tensor]
) -> torch.Tensor | None:
    params = params_of_one_model(parameters)
    if params is None or is_backward_running():
        return None
    sharded = state_of_param(params[0])
    synchronizer = sharded.synchronizer
    if synchronizer is None or sharded.has_own or sharded.is_parked or sharded.scheduler.is_busy:
        return None
    sharded.scheduler.finish_gradients()
    gradients = [(param, each) for param in params if (each := read_grad(param.local)) is not None]
    dtypes = {param.layout.dtype for param, _ in gradients}
    if len(dtypes) != 1 or not dtypes.pop().is_floating_point:
        return None
    shared = spell([synchronizer.assume_equal(each, CALL) for each in arguments])
    key = digest([action.__name__, shared, *[param.name for param, _ in gradients]])
    point = Point(Urgency.READ, CALL, (key, weight_of(params[0]).storage.name), synchronizer.slow_path.model_bytes)
    with synchronizer.writing_if_all_come(point, [sharded.number]) as may_write:
        return action(sharded.topology, gradients) if may_write else None


def joined_norm(norm: torch.Tensor, others: Sequence[torch.Tensor], order: float) -> torch.Tensor:
    """That of whatever has `norm`, together with `others`."""
    if not others:
        return norm
    norms = [norm, *(each.to(norm) for each in optim.norms(others, order))]
    return torch.linalg.vector_norm(torch.stack(norms), order)  # type: ignore[no-any-return]


def scale_to(max_norm: float, norm: torch.Tensor, gradients: Sequence[torch.Tensor]) -> None:
    optim.scale_(list(filter(torch.numel, gradients)), (max_norm / (norm + 1e-6)).clamp(max=1))
