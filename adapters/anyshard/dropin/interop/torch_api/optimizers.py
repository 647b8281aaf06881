"""An optimizer's state dict with names for indices, as FSDP1 and torch's `get_state_dict` have it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from anyshard.checkpoint import boxes
from anyshard.dropin.interop.torch_api.saving import with_global_tensors
from anyshard.errors import ShardingError, some_of
from anyshard.plan.names import WRAPPED
from anyshard.ranks.topology import Team
from anyshard.state import (
    STAMP,
    Form,
    ShardedParam,
    as_global,
    find_param,
    outline_states,
    part_of_state,
    sharded_states_among,
    sharded_states_in,
)
from anyshard.tensors.tensor import GlobalTensor
from anyshard.tensors.whole import value_of

Groups = Sequence[Sequence[torch.Tensor]]


def groups_in(optimizer: Any) -> Groups:
    return [group["params"] for group in optimizer.param_groups]


def _paths(module: nn.Module, prefix: str = "") -> Iterator[tuple[torch.Tensor, str]]:
    yield from ((each, prefix + name) for name, each in dict.items(module._parameters) if each is not None)
    is_ddp = isinstance(module, nn.parallel.DistributedDataParallel)
    for name, child in module._modules.items():
        if child is not None:
            yield from _paths(child, prefix if is_ddp or name in WRAPPED else f"{prefix}{name}.")


def names_in(model: nn.Module, groups: Groups) -> dict[torch.Tensor, list[str]]:
    """The plain model's names of the groups' parameters."""
    names: dict[torch.Tensor, list[str]] = {}
    for parameter, name in _paths(model):
        names.setdefault(parameter, []).append(name)
    for parameter in (parameter for group in groups for parameter in group if parameter not in names):
        raise ShardingError(
            f"The optimizer has a parameter of shape {tuple(parameter.shape)} that the model lacks, so its state has "
            "no name. Pass a module that has all of its parameters."
        )
    return names


def team_of(model: nn.Module) -> Team:
    return sharded_states_in(model)[0].topology.everyone


def whole(tensor: torch.Tensor, is_kept: bool, on_cpu: bool) -> torch.Tensor | None:
    """A plain copy of a global tensor."""
    value = value_of(tensor, "Gathering a state dict")
    return value.to("cpu" if on_cpu else value.device, copy=True) if is_kept else None


def by_name(model: nn.Module, groups: Groups, saved: Mapping[str, Any], form: Form, on_cpu: bool) -> dict[str, Any]:
    """`saved` is this rank's `optimizer.state_dict()`. Call it on all ranks."""
    names, is_kept = names_in(model, groups), form is not Form.FIRST_RANK or team_of(model).rank == 0
    pairs = [pair for group, members in zip(saved["param_groups"], groups) for pair in zip(members, group["params"])]
    states = {parameter: dict(saved["state"].get(index, {})) for parameter, index in pairs}
    for sharded in sharded_states_among(states):
        if sharded.config.parameters == "local":
            sharded.topology.roll_call.barrier("The optimizer's state dict")
            pieces = {param: states[param.parameter] for param in sharded.params if param.parameter in states}
            for param, (dtypes, rest) in outline_states(sharded.topology.everyone, pieces).items():
                for key, dtype in dtypes.items():
                    part = part_of_state(param, pieces[param], key, dtype)
                    value = boxes.sharded_copy(param, part) if form is Form.SHARDED else param.gather(part)
                    rest[key] = None if not is_kept else moved_to_cpu(value) if on_cpu else value
                states[param.parameter] = {key: rest[key] for key in sorted(rest, key=lambda key: (key != "step", key))}
    state = {names[parameter][0]: each for parameter, each in states.items() if each}
    if form is not Form.SHARDED:
        state = with_global_tensors(state, lambda tensor: whole(tensor, is_kept, on_cpu))
    if on_cpu:
        state = {name: {key: moved_to_cpu(value) for key, value in each.items()} for name, each in state.items()}
    named = [
        {**{key: value for key, value in group.items() if key != STAMP}, "params": [names[each][0] for each in members]}
        for group, members in zip(saved["param_groups"], groups)
    ]
    return {**saved, "state": state, "param_groups": named} if is_kept else {}


def moved_to_cpu(value: Any) -> Any:
    if isinstance(value, ShardedTensor):
        return boxes.on_cpu(value)
    return value.cpu() if torch.is_tensor(value) else value


def from_first(team: Team, value: Any) -> Any:
    box = [value]
    if team.size > 1:
        dist.broadcast_object_list(box, team.ranks[0], group=team.group)
    return box[0]


def portable(value: Any) -> Any:
    """A tensor in a pickle takes along its device, and all the memory that it is a view of."""
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def by_index(model: nn.Module, groups: Groups, named: Any, is_on_first_only: bool) -> dict[str, Any]:
    """What this rank's `optimizer.load_state_dict` takes. Call it on all ranks."""
    names, team, named = names_in(model, groups), team_of(model), named or {}
    rest = {key: value for key, value in named.items() if key != "state"}
    rest = from_first(team, rest) if is_on_first_only else rest
    saved_groups, saved_states = rest.get("param_groups", []), named.get("state", {})
    if any(STAMP in group for group in saved_groups):
        raise ShardingError("This is one rank's own optimizer.state_dict(). Pass it to optimizer.load_state_dict().")
    indices = [key for group in saved_groups for key in group["params"] if isinstance(key, int)]
    for parameter, index in zip((parameter for group in groups for parameter in group), indices):
        names[parameter].append(index)  # type: ignore[arg-type]
    states: dict[int, Any] = {}
    packed, count = [], 0
    for number, members in enumerate(groups):
        settings = _saved_group(saved_groups, [names[each] for each in members], number)
        packed.append({**settings, "params": list(range(count, count + len(members)))})
        for index, parameter in enumerate(members, count):
            state: Any = next((saved_states[name] for name in names[parameter] if name in saved_states), {})
            if is_on_first_only:
                state = from_first(team, {key: portable(value) for key, value in state.items() if team.rank == 0})
            if own := _own_state(find_param(parameter), state):
                states[index] = own
        count += len(members)
    return {**rest, "state": states, "param_groups": packed}


def _saved_group(saved: Sequence[Mapping[str, Any]], members: list[list[str]], number: int) -> Mapping[str, Any]:
    known = {name for names in members for name in names}
    found = [group for group in saved if not known.isdisjoint(group["params"])] if members else saved[number:][:1]
    if len(found) != 1:
        raise ShardingError(
            f"{len(found)} groups of the saved optimizer have {some_of(names[0] for names in members)}, which are "
            f"group {number} here. Build the same groups as when saving."
        )
    return found[0]


def _own_state(param: ShardedParam | None, state: Mapping[str, Any]) -> dict[str, Any]:
    own = {key: value.clone() if key == "step" and torch.is_tensor(value) else value for key, value in state.items()}
    parts = {}
    if param is None:
        return own
    for key, value in sorted(state.items()):
        if key == "step" or not torch.is_tensor(value) or (param.is_global and isinstance(value, GlobalTensor)):
            continue
        if value.shape == param.shape:
            parts[key] = param.shaped(boxes.own_elements(param, value).to(param.shard.device, copy=True))
        elif boxes.is_spread(value) or (not param.is_global and param.is_split and value.numel() > 1):
            raise ShardingError(
                f"The saved optimizer state {key!r} of {param.name!r} has shape {tuple(value.shape)}, not one value "
                f"per element of {tuple(param.shape)}, so it cannot be sharded."
            )
    if param.is_global and param.is_split and parts:
        with param.owner.writing_shards("Loading an optimizer's state"):  # type: ignore[attr-defined]
            parts = {key: as_global(param, part) for key, part in parts.items()}
    return {**own, **parts} if param.is_global or param.shard.numel() else {}
