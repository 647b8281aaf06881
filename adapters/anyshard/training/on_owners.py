"""Runs an optimizer that treats each tensor by itself, such as Muon, with each tensor whole on one rank only.

Its state stays sharded. For a step, a weight travels to its owner with its gradient and its state, and back.
"""

from __future__ import annotations

import collections
import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from anyshard import nested
from anyshard.errors import ShardingError
from anyshard.ranks.topology import Topology
from anyshard.state import ShardedParam, as_global, read_grad, replace_gradient, split_entries
from anyshard.training.optimizers import members_of
from anyshard.training.stand_ins import standing_in

#: Of the weights that a rank owns at one time.
_BYTES_AT_ONCE = 128 << 20
_WEIGHT, _GRADIENT = ("weight",), ("gradient",)
#: By parameter, and by `_WEIGHT`, `_GRADIENT` or the name of an entry of its state.
_Tensors = dict[ShardedParam, dict[Any, torch.Tensor]]


class _Outcome(NamedTuple):
    """What an owner tells the others."""

    dtypes: dict[Any, torch.dtype]
    rest: dict[str, Any]
    were_on_gpu: list[bool]
    has_gradient: bool


def step_on_owners(optimizer: Any, step: Callable[[Any], object], ours: Sequence[ShardedParam]) -> None:
    """On all ranks, within `writing_shards`. The state must be split as the parameters are."""
    params: dict[Any, ShardedParam] = {param.parameter: param for param in ours}
    split = [param for param in params.values() if param.is_split and _may_change(param.local)]
    members = members_of(optimizer)
    wholes = {each: params[each].local if each in params else each for each in members}
    others = {each: whole for each, whole in wholes.items() if each not in params or not params[each].is_split}
    for each in (each for each in members if each.grad is not None):
        optimizer.state.setdefault(each, {})  # in the order that the plain optimizer has
    settings = [dict(group) for group in optimizer.param_groups]
    for owners in _rounds(split) if split else [{}]:
        for group, before in zip(optimizer.param_groups, settings):  # a group may count its steps
            group.clear()
            group.update(before)
        _run_round(optimizer, step, owners, others)
        others = {}


def _may_change(local: torch.Tensor) -> bool:
    return local.requires_grad or read_grad(local) is not None


def _rounds(params: Sequence[ShardedParam]) -> Iterator[dict[ShardedParam, int]]:
    """The costliest first, each to the rank with the least work so far."""
    ranks, owners, room = params[0].topology.copy.size, dict[ShardedParam, int](), 0
    loads: list[tuple[int, int]] = []
    for param in sorted(params, key=_cost, reverse=True):
        if room <= 0 and len(owners) % ranks == 0:
            if owners:
                yield owners
            owners, room, loads = {}, ranks * _BYTES_AT_ONCE, [(0, rank) for rank in range(ranks)]
        load, owners[param] = loads[0]
        heapq.heapreplace(loads, (load + _cost(param), owners[param]))
        room -= param.shape.numel() * param.shard.element_size()
    yield owners


def _cost(param: ShardedParam) -> int:
    """That of multiplying the matrix by its transpose."""
    rows = max(param.shape[0], 1)
    return param.shape.numel() * min(rows, param.shape.numel() // rows)


def _run_round(optimizer: Any, step: Any, owners: Mapping[ShardedParam, int], others: Mapping[Any, Any]) -> None:
    if not owners:
        _step_with(optimizer, step, others, {})
        return
    topology = next(iter(owners)).topology
    parts: _Tensors = {}
    for param in owners:
        state = split_entries(param, optimizer.state.get(param.parameter, {}))
        tensors = [(_WEIGHT, param.shard), (_GRADIENT, read_grad(param.local)), *sorted(state.items())]
        parts[param] = {key: part for key, part in tensors if part is not None}
    wholes = {
        param: {key: part.new_empty(param.shape) for key, part in parts[param].items()}
        for param, owner in owners.items()
        if owner == topology.copy.rank
    }
    _move(topology, owners, parts, wholes, to_owners=True)
    outcomes: Any = [None] * topology.copy.size
    mine: Any = "optimizer.step() was interrupted."
    try:
        mine = _step_own(optimizer, step, wholes, others)
    except Exception as error:
        mine = f"optimizer.step() failed on rank {dist.get_rank()}: {type(error).__name__}: {error}"
        raise
    finally:
        with topology.copy.explaining("step an optimizer"):
            dist.all_gather_object(outcomes, mine, group=topology.copy.group)
    for failure in (each for each in outcomes if isinstance(each, str)):
        raise ShardingError(failure)
    by_owner = list(map(iter, outcomes))
    for param, owner in owners.items():
        parts[param] = _take_outcome(param, next(by_owner[owner]), optimizer, parts[param])
    _move(topology, owners, parts, wholes, to_owners=False)


def _step_own(optimizer: Any, step: Any, wholes: _Tensors, others: Mapping[Any, Any]) -> list[_Outcome]:
    """Puts the results in `wholes`."""
    shown, states, outcomes = dict(others), {}, []
    for param, tensors in wholes.items():
        weight = shown[param.parameter] = param.stand_in(tensors.pop(_WEIGHT))
        weight.grad = tensors.pop(_GRADIENT, None)
        states[weight] = {**optimizer.state.get(param.parameter, {}), **tensors}
    # An edit through `.data` leaves no trace.
    gradients = {weight: weight.grad.clone() for weight in states if weight.grad is not None}
    after = _step_with(optimizer, step, shown, states)
    for param in wholes:
        weight, state = shown[param.parameter], after[shown[param.parameter]]
        keys = [key for key, each in state.items() if key != "step" and getattr(each, "shape", None) == param.shape]
        wholes[param] = {_WEIGHT: weight.detach(), **{key: state[key] for key in keys}}
        state.update(dict.fromkeys(keys))
        before, gradient = gradients.pop(weight, None), weight.grad
        _refuse_shared_memory(param, [*wholes[param].values(), gradient])
        if gradient is not None and (before is None or not torch.equal(before, gradient)):
            wholes[param][_GRADIENT] = gradient
        dtypes = {key: each.dtype for key, each in wholes[param].items()}
        were_on_gpu: list[bool] = []
        rest = nested.converted(state, lambda each, flags=were_on_gpu: flags.append(each.is_cuda) or each.cpu())  # type: ignore[misc]
        outcomes.append(_Outcome(dtypes, rest, were_on_gpu, gradient is not None))
    return outcomes


def _refuse_shared_memory(param: ShardedParam, tensors: list[Any]) -> None:
    addresses = [each.data_ptr() for each in tensors if each is not None and each.numel()]
    if len(set(addresses)) < len(addresses):
        raise ShardingError(
            f"The optimizer's state of {param.name!r} shares memory with that weight, its gradient or other state, "
            "and with per_tensor=True each travels as a copy. Clone it, or drop per_tensor."
        )


def _step_with(optimizer: Any, step: Any, shown: Mapping[Any, nn.Parameter], states: dict[Any, Any]) -> Any:
    """One step on the tensors that `shown` has in place of the members. It brings the state that `states` lacks."""
    unsplit = {member: each for member, each in shown.items() if each not in states}
    state, after = optimizer.state, collections.defaultdict(dict, states)
    after.update({each: state[member] for member, each in unsplit.items() if member in state})

    def replace(members: list[Any]) -> dict[int, Any]:
        return {place: shown[member] for place, member in enumerate(members) if member in shown}

    with standing_in(optimizer, after, replace) as stand_in:
        step(stand_in)
    state.update({member: after[each] for member, each in unsplit.items() if each in after})
    return after


def _take_outcome(param: ShardedParam, outcome: _Outcome, optimizer: Any, parts: dict[Any, torch.Tensor]) -> Any:
    """Returns this rank's parts of what comes back."""
    flags, state = iter(outcome.were_on_gpu), optimizer.state[param.parameter]
    new = nested.converted(outcome.rest, lambda each: each.to(param.topology.device) if next(flags) else each)
    for key in (key for key in new if key in outcome.dtypes):
        if key not in parts or parts[key].dtype != outcome.dtypes[key]:
            parts[key] = torch.empty_like(param.shard, dtype=outcome.dtypes[key])
            state[key] = as_global(param, parts[key])
        new[key] = state[key]
    state.clear()
    state.update(new)
    if not state and _GRADIENT not in parts:
        del optimizer.state[param.parameter]
    if outcome.has_gradient != (_GRADIENT in parts):
        parts[_GRADIENT] = torch.empty_like(param.shard)
        replace_gradient(param, parts[_GRADIENT] if outcome.has_gradient else None)
    return {key: parts[key] for key in outcome.dtypes}


def _move(
    topology: Topology, owners: Mapping[ShardedParam, int], parts: _Tensors, wholes: _Tensors, to_owners: bool
) -> None:
    """One all-to-all, of bytes."""
    team = topology.copy
    of_parts, of_wholes = ([list[torch.Tensor]() for _ in team.ranks] for _ in range(2))
    permuted = [(param.split, each) for param in wholes if param.split.order for each in wholes[param].values()]
    flats = {id(whole): split.to_span_order(whole.detach()) for split, whole in permuted}
    for param, owner in owners.items():
        for key, part in parts[param].items():
            of_parts[owner] += [part.detach().view(-1).view(torch.uint8)] if part.numel() else []
            for rank, start, stop in param.split.spans if param in wholes else ():
                whole = flats.get(id(wholes[param][key]), wholes[param][key])
                of_wholes[rank].append(whole.detach().reshape(-1)[start:stop].view(torch.uint8))
    sources, targets = (of_parts, of_wholes) if to_owners else (of_wholes, of_parts)
    sent_sizes, received_sizes = ([sum(map(len, row)) for row in rows] for rows in (sources, targets))
    nothing = torch.empty(0, dtype=torch.uint8, device=topology.device)
    sent = torch.cat([nothing, *(each.to(topology.device) for row in sources for each in row)])
    received = nothing.new_empty(sum(received_sizes))
    with team.explaining("step an optimizer"):
        dist.all_to_all_single(received, sent, received_sizes, sent_sizes, group=team.group)
    flat_targets = [each for row in targets for each in row]
    for target, arrived in zip(flat_targets, received.split(list(map(len, flat_targets)))):
        target.copy_(arrived)
    for split, whole in permuted if to_owners else ():
        whole.view(-1).copy_(split.from_span_order(flats[id(whole)]))
