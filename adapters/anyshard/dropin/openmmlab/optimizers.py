"""Makes an optimizer's state dict that of the plain model, so that any runner's save and resume are right."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from anyshard import guesses
from anyshard.dropin.openmmlab.standby import Standby
from anyshard.dropin.openmmlab.unread import Unread
from anyshard.errors import ShardingError
from anyshard.state import ShardedParam, ShardedState, cut_state, find_param, sharded_states_among, whole_states
from anyshard.training.optimizers import adopt, members_of

_WEIGHTS_ONLY = "use load_from in place of resume."


def attach(optimizer: Any) -> None:
    """Once per optimizer, and only if it trains sharded parameters."""
    states = [] if "load_state_dict" in vars(optimizer) else sharded_states_among(members_of(optimizer))
    local = [sharded for sharded in states if sharded.config.parameters == "local"]
    if local and guesses.base_named(optimizer, ("ZeroRedundancyOptimizer", "OSS")):
        raise ShardingError(
            f"{type(optimizer).__name__} shards the optimizer's state, which a sharded model does already. "
            "Use the optimizer that it wraps."
        )
    for sharded in local:
        adopt(sharded, optimizer)
        optimizer.state_dict = functools.partial(_whole_state, sharded, optimizer)
    if states:
        optimizer.load_state_dict = functools.partial(_load_whole_state, optimizer, optimizer.load_state_dict)


def _whole_state(sharded: ShardedState, optimizer: Any) -> dict[str, Any]:
    if Standby.acting:
        wholes = Standby.acting.loan[optimizer]
    else:
        sharded.topology.roll_call.barrier("optimizer.state_dict()")
        wholes = whole_states(optimizer, lambda param, part: param.gather(part).cpu())
    packed = type(optimizer).state_dict(optimizer)  # the instance's own would mark it as one rank's
    return {**packed, "state": dict(sorted({**packed["state"], **wholes}.items()))}


def _load_whole_state(optimizer: Any, stock: Callable[[dict[str, Any]], None], saved: dict[str, Any]) -> None:
    theirs, ours = (
        [len(each["params"]) for each in groups] for groups in (saved["param_groups"], optimizer.param_groups)
    )
    if theirs != ours:
        raise ShardingError(
            f"The saved optimizer has {len(theirs)} group(s) with {sum(theirs)} parameters, and this one has "
            f"{len(ours)} with {sum(ours)}. Use the paramwise_cfg of the saved run, or {_WEIGHTS_ONLY}"
        )
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    state = {}
    for number, param in zip(numbers, map(find_param, members_of(optimizer))):
        if (entry := saved["state"].get(number)) is not None:
            if param is None or param.is_global:
                state[number] = {name: _read(each, param) for name, each in entry.items()}
            elif param.shard.numel():
                state[number] = cut_state(param, entry, f"Build the model of the saved run, or {_WEIGHTS_ONLY}")
    stock({**saved, "state": state})


def _read(value: Any, param: ShardedParam | None) -> Any:
    if isinstance(value, Unread) and param is not None and value.shape == param.shape:
        return torch.empty_like(param.parameter.detach(), dtype=value.dtype).copy_(value)
    return value.clone() if isinstance(value, Unread) else value
