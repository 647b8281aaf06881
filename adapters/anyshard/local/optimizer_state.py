"""An optimizer's state for one parameter, between whole and this rank's piece."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from anyshard.checkpoint import boxes
from anyshard.checkpoint.optimizer_values import moved_to_cpu, require_same_members
from anyshard.errors import ShardingError
from anyshard.ranks.topology import Team
from anyshard.state import Form, ShardedParam, ShardedState, State, has_shape, split_entries

_CALL = "The optimizer's state dict"


class _StateOutline(NamedTuple):
    #: Of the entries with a value per element.
    dtypes: dict[str, torch.dtype]
    rest: State


def cut(param: ShardedParam, state: Mapping[str, Any]) -> State:
    """In memory of its own. What is not whole stays as it is."""
    own = {key: value.clone() if key == "step" and torch.is_tensor(value) else value for key, value in state.items()}
    for key, value in state.items():
        if has_shape(key, value, param.shape):
            own[key] = param.shaped(boxes.own_elements(param, value).to(param.shard.device, copy=True))
    return own


def join(
    sharded: ShardedState, states: Mapping[ShardedParam, State], form: Form, on_cpu: bool, mesh: Any
) -> dict[ShardedParam, State]:
    """On all ranks, with the same keys."""
    roll_call, team, joined = sharded.topology.roll_call, sharded.topology.everyone, {}
    states = {param: states[param] for param in sharded.params if param in states}  # each rank has its own order
    require_same_members(sharded, [param.name for param in states])
    outlines = _outlines(team, states)
    with roll_call.sharing_errors(_CALL):
        for param, state in states.items():
            expected = outlines[param].dtypes.keys() if param in outlines else set()
            if param.stop > param.start and (odd := expected ^ split_entries(param, state).keys()):
                raise ShardingError(
                    f"Only some of the ranks that hold a part of {param.name!r} have the optimizer's {min(odd)!r} for "
                    "it. Keep, clear or load that state on all ranks alike."
                )
    for param, (dtypes, rest) in outlines.items():
        parts = split_entries(param, states[param])
        for key, dtype in dtypes.items():
            part = parts[key] if key in parts else torch.zeros_like(param.shard, dtype=dtype)
            value: Any = param.gather(part)
            if form is Form.SHARDED:
                value = boxes.in_rows(param, value, mesh)
            if form is Form.FIRST_RANK and team.rank > 0:
                value = None
            rest[key] = moved_to_cpu(value) if on_cpu else value
        joined[param] = {key: rest[key] for key in sorted(rest, key=lambda key: (key != "step", key))}
    return joined


def _outlines(team: Team, states: Mapping[ShardedParam, State]) -> dict[ShardedParam, _StateOutline]:
    """From the rank that has each parameter's first element. One whose piece is empty may have no state."""
    params, mine = list(states), {}
    for position, (param, state) in enumerate(states.items()):
        if state and param.start == 0 and param.stop > 0 and param.is_first_copy:
            dtypes = {key: value.dtype for key, value in split_entries(param, state).items()}
            rest = {key: value for key, value in state.items() if key not in dtypes}
            mine[position] = _StateOutline(dtypes, on_host(rest))
    everyones = [mine] * team.size
    if team.size > 1:
        with team.explaining("gather optimizer state"):
            dist.all_gather_object(everyones, mine, group=team.group)
    found = {position: outline for each in everyones for position, outline in each.items()}
    return {params[position]: found[position] for position in sorted(found)}


def on_host(state: Mapping[str, Any]) -> State:
    """A copy. The state may be in use on another thread."""
    items = list(state.items())
    return {key: each.detach().to("cpu", copy=True) if torch.is_tensor(each) else each for key, each in items}
