"""An optimizer's state dict with names, as FSDP1 and torch's `get_state_dict` give and take it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyshard.checkpoint.optimizer_state import Groups, by_name, by_position, groups_in, names_in, with_positions
from anyshard.checkpoint.optimizer_values import exported, finish_loading, moved_to_cpu, own_state, require_same_members
from anyshard.errors import ShardingError, some_of
from anyshard.ranks.topology import Team
from anyshard.state import STAMP, Form, sharded_states_in

__all__ = ["Groups", "from_first", "groups_in", "moved_to_cpu", "named_state", "portable", "state_to_load", "team_of"]


def team_of(model: nn.Module) -> Team:
    """That of the outermost, where some parts have ranks of their own."""
    return max((sharded.topology.everyone for sharded in sharded_states_in(model)), key=lambda team: team.size)


def named_state(
    model: nn.Module, groups: Groups, packed: Mapping[str, Any], form: Form, on_cpu: bool
) -> dict[str, Any]:
    """`packed` is this rank's `optimizer.state_dict()`. Local parameters need the call on all ranks."""
    names = names_in(model)
    local = [each.topology.roll_call for each in sharded_states_in(model) if each.config.exposes_shards]
    local.sort(key=lambda roll_call: -len(roll_call.ranks))
    with local[0].sharing_errors("The optimizer's state dict") if local else contextlib.nullcontext():
        numbered = with_positions(groups, names, packed)
    named = by_name(groups, names, exported(groups, numbered, form, on_cpu))
    # Helpers gather the values in this order, and the ranks' optimizers may each have another.
    named["state"] = {each[0]: named["state"][each[0]] for each in names.values() if each[0] in named["state"]}
    if "param_groups" not in packed:
        del named["param_groups"]
    return named if form is not Form.FIRST_RANK or team_of(model).rank == 0 else {}


def state_to_load(model: nn.Module, groups: Groups, named: Any, is_on_first_only: bool) -> dict[str, Any]:
    """What this rank's `optimizer.load_state_dict` takes. Call it on all ranks."""
    names, team, named = names_in(model), team_of(model), named or {}
    members = [each for group in groups for each in group]
    rest = {key: value for key, value in named.items() if key != "state"}
    if is_on_first_only and any(sharded.has_own for sharded in sharded_states_in(model)):
        raise ShardingError("The ranks do not share all parameters. Pass each rank its own optimizer state dict.")
    if is_on_first_only:
        rest = from_first(team, rest)
    saved_groups = rest.get("param_groups", [])
    if any(STAMP in group for group in saved_groups):
        raise ShardingError("This is one rank's own optimizer.state_dict(). Pass it to optimizer.load_state_dict().")
    # torch also takes the plain optimizer's own dict here, whose positions are all the names that it has.
    positions = [key for group in saved_groups for key in group["params"] if isinstance(key, int)]
    for parameter, position in zip(members, positions):
        names.setdefault(parameter, []).append(position)
    if "param_groups" not in rest:
        saved_groups = [{"params": [name for each in group for name in names.get(each, ())]} for group in groups]
        keys = from_first(team, list(named.get("state", {}))) if is_on_first_only else list(named.get("state", {}))
        if keys and {name for each in names.values() for name in each}.isdisjoint(keys):
            raise ShardingError(f"The optimizer's state is for {some_of(map(str, keys))}, which the model lacks.")
    packed = by_position(groups, names, {**rest, "state": named.get("state", {}), "param_groups": saved_groups})
    if "param_groups" not in rest:
        del packed["param_groups"]
    states, in_order = {}, sorted(enumerate(members), key=lambda pair: str(names[pair[1]][0]))  # the ranks' may differ
    if is_on_first_only:
        require_same_members(sharded_states_in(model)[0], [names[member][0] for _, member in in_order])
    for position, member in in_order:
        state = packed["state"].get(position, {})
        if is_on_first_only:  # one at a time, of which each rank keeps its part
            state = from_first(team, {key: portable(value) for key, value in state.items() if team.rank == 0})
        if state:
            states[position] = own_state(member, state)
    return finish_loading({**packed, "state": dict(sorted(states.items()))})


def from_first(team: Team, value: Any) -> Any:
    box = [value]
    if team.size > 1:
        dist.broadcast_object_list(box, team.ranks[0], group=team.group)
    return box[0]


def portable(value: Any) -> Any:
    """A tensor in a pickle takes along its device, and all the memory that it is a view of."""
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value
