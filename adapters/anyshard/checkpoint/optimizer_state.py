"""An optimizer's state dict between its two forms. Every way of saving and loading goes through this pair.

torch's form has *positions*, which mean something only beside that optimizer's groups. Ours has the model's *names*.
A name is found from the identity of the parameter, so the order of the model, or of a saved optimizer, never matters.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError, some_of
from anyshard.plan.names import WRAPPED, plain_name
from anyshard.state import STAMP

#: The members of each of an optimizer's groups.
Groups = Sequence[Sequence[torch.Tensor]]
#: All names of each parameter. State is saved under the first, and found under any.
Names = Mapping[torch.Tensor, Sequence[Any]]


def by_name(groups: Groups, names: Names, packed: Mapping[str, Any]) -> dict[str, Any]:
    """`packed` is the state dict of the optimizer that has those groups. Its values stay as they are."""
    states, named_groups = {}, []
    for group, members in zip(packed["param_groups"], groups):
        settings = {key: value for key, value in group.items() if key != STAMP}
        named_groups.append({**settings, "params": [_names_of(each, names)[0] for each in members]})
        for name, position in zip(named_groups[-1]["params"], group["params"]):
            if state := packed["state"].get(position):
                states[name] = dict(state)
    return {**packed, "state": states, "param_groups": named_groups}


def with_positions(groups: Groups, names: Names, saved: Mapping[str, Any]) -> dict[str, Any]:
    """In torch's form, from a state dict that may lack its groups, or have names in an order of its own as keys."""
    positions = packed_positions(groups)
    listed = saved.get("param_groups", [{"params": each} for each in positions])
    if [len(group["params"]) for group in listed] != [len(members) for members in groups]:
        raise ShardingError("The state dict's groups have other sizes than the optimizer's. Pass that optimizer's own.")
    keys = [*saved["state"], *(key for group in listed for key in group["params"])]
    if not any(isinstance(key, str) for key in keys):
        return {**saved, "param_groups": listed}
    pairs = (pair for members, own in zip(groups, positions) for pair in zip(members, own))
    known = {name: position for member, position in pairs for name in _names_of(member, names)}
    if unknown := [key for key in saved["state"] if plain_name(str(key)) not in known]:
        raise ShardingError(f"The optimizer's state is for {some_of(unknown)}, which it or the model lacks.")
    return {
        **saved,
        "state": {known[plain_name(key)]: state for key, state in saved["state"].items()},
        "param_groups": [{**group, "params": own} for group, own in zip(listed, positions)],
    }


def packed_positions(groups: Groups) -> list[list[int]]:
    """As torch numbers them."""
    positions: dict[torch.Tensor, int] = {}
    return [[positions.setdefault(each, len(positions)) for each in members] for members in groups]


def by_position(groups: Groups, names: Names, named: Mapping[str, Any]) -> dict[str, Any]:
    """The other way, for an optimizer that has those groups. Each gets the settings of the one that had its members."""
    saved_groups, saved_states = named.get("param_groups", []), named.get("state", {})
    states, packed_groups, count = {}, [], 0
    for number, members in enumerate(groups):
        members_names = [_names_of(each, names) for each in members]
        settings = _saved_group(saved_groups, members_names, number)
        packed_groups.append({**settings, "params": list(range(count, count + len(members)))})
        for position, its_names in enumerate(members_names, count):
            if state := next((saved_states[name] for name in its_names if name in saved_states), None):
                states[position] = state
        count += len(members)
    return {**named, "state": states, "param_groups": packed_groups}


def _names_of(parameter: torch.Tensor, names: Names) -> Sequence[Any]:
    if parameter not in names:
        raise ShardingError(
            f"The optimizer has a parameter of shape {tuple(parameter.shape)} that the model lacks, so its state has "
            "no name. Pass a module that has all of its parameters."
        )
    return names[parameter]


def _saved_group(saved: Sequence[Mapping[str, Any]], members: list[Sequence[Any]], number: int) -> Mapping[str, Any]:
    known = {name for names in members for name in names}
    found = [group for group in saved if not known.isdisjoint(group["params"])]
    if not members:
        found = [group for group in saved[number : number + 1] if not group["params"]]
        found = found or [group for group in saved if not group["params"]][:1]
    if len(found) != 1:
        raise ShardingError(
            f"{len(found)} groups of the saved optimizer have {some_of(names[0] for names in members)}, which are "
            f"group {number} here. Build the same groups as when saving."
        )
    return found[0]


def groups_in(optimizer: Any) -> Groups:
    return [group["params"] for group in optimizer.param_groups]


def packed_state(optimizer: Any) -> dict[str, Any]:
    """In torch's form, as the optimizer holds it, with none of the changes that its own `state_dict` may make."""
    numbered = list(zip(optimizer.param_groups, packed_positions(groups_in(optimizer))))
    states = {at: optimizer.state.get(each, {}) for group, own in numbered for each, at in zip(group["params"], own)}
    return {"state": states, "param_groups": [{**group, "params": own} for group, own in numbered]}


def names_in(model: nn.Module) -> dict[torch.Tensor, list[Any]]:
    """The plain model's, with no part from a wrapper."""
    names: dict[torch.Tensor, list[Any]] = {}
    _add_names(model, "", names)
    return names


def _add_names(module: nn.Module, prefix: str, names: dict[torch.Tensor, list[Any]]) -> None:
    for name, parameter in dict.items(module._parameters):
        if parameter is not None:
            names.setdefault(parameter, []).append(prefix + name)
    for name, child in module._modules.items():
        if child is not None:
            is_wrapped = name in WRAPPED or (
                name == "module" and isinstance(module, nn.parallel.DistributedDataParallel)
            )
            _add_names(child, prefix if is_wrapped else f"{prefix}{name}.", names)
