"""The values in an optimizer's state dict: whole for those who save it, and as a rank holds them for loading."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.checkpoint import boxes
from anyshard.checkpoint.optimizer_state import Groups
from anyshard.errors import ShardingError
from anyshard.formats.contents import StoredTensor
from anyshard.state import Form, ShardedParam, ShardedState, as_global, find_param, has_shape, state_of_param
from anyshard.tensors.tensor import GlobalTensor
from anyshard.tensors.whole import value_of


def exported(groups: Groups, packed: Mapping[str, Any], form: Form, on_cpu: bool) -> dict[str, Any]:
    """On all ranks. The state dict with tensors of the plain shape. Only the first has them in `Form.FIRST_RANK`."""
    states = {position: dict(state) for position, state in packed["state"].items()}
    positions: dict[ShardedState, dict[ShardedParam, int]] = collections.defaultdict(dict)
    for group, members in zip(packed["param_groups"], groups):
        for position, param in zip(group["params"], map(find_param, members)):
            if param is not None:
                positions[state_of_param(param)][param] = position
    for sharded, own in sorted(positions.items(), key=lambda pair: pair[0].number):  # the ranks' orders may differ
        is_kept = form is not Form.FIRST_RANK or sharded.topology.everyone.rank == 0
        given = {param: states.get(position, {}) for param, position in own.items()}
        for param, state in sharded.view.export_states(given, form, on_cpu).items():
            if form is not Form.SHARDED:
                state = {key: _gathered(value, is_kept, on_cpu) for key, value in state.items()}
            states[own[param]] = state
    if on_cpu:
        states = {at: {key: moved_to_cpu(value) for key, value in state.items()} for at, state in states.items()}
    return {**packed, "state": {position: state for position, state in sorted(states.items()) if state}}


def require_same_members(sharded: ShardedState, names: Sequence[object]) -> None:
    """On all ranks, before they exchange the state of these parameters one by one."""
    digests = sharded.topology.roll_call.exchange("The optimizer's state dict", zlib.crc32(repr(names).encode()))
    if len(set(digests)) > 1:
        raise ShardingError(
            "The ranks' optimizers have different parameters. Give each the same ones, also those whose piece is empty."
        )


def _gathered(value: Any, is_kept: bool, on_cpu: bool) -> Any:
    if isinstance(value, GlobalTensor):
        return whole_copy(value, is_kept, on_cpu)
    if type(value) is dict:
        return {key: _gathered(item, is_kept, on_cpu) for key, item in value.items()}
    return [_gathered(item, is_kept, on_cpu) for item in value] if type(value) is list else value


def whole_copy(tensor: torch.Tensor, is_kept: bool, on_cpu: bool) -> torch.Tensor | None:
    """A plain copy of a global tensor."""
    value = value_of(tensor, "Gathering a state dict")
    return value.to("cpu" if on_cpu else value.device, copy=True) if is_kept else None


def moved_to_cpu(value: Any) -> Any:
    if isinstance(value, boxes.ShardedTensor):
        return boxes.on_cpu(value)
    return value.cpu() if torch.is_tensor(value) else value


class _OwnElements(NamedTuple):
    """This rank's elements of an entry, until `finish_loading`."""

    param: ShardedParam
    elements: torch.Tensor


def own_state(member: torch.Tensor, state: Mapping[str, Any], repair: str = "") -> dict[str, Any]:
    """Keeps this rank's part of each value, in memory of its own. Of one that is on disk, it reads only that."""
    param = find_param(member)
    return {key: _own_value(param, key, state[key], repair) for key in state}


def _own_value(param: ShardedParam | None, key: str, value: Any, repair: str) -> Any:
    is_stored = isinstance(value, StoredTensor)
    if not (is_stored or torch.is_tensor(value)):
        return value
    if param is None:
        return value.whole() if is_stored else value.clone()
    if isinstance(value, GlobalTensor) and param.shown is param.parameter:
        return value
    if is_stored and value.shape == param.shape:
        return _OwnElements(param, param.read(value).to(param.shard.device))
    if has_shape(key, value, param.shape):
        return _OwnElements(param, boxes.own_elements(param, value).to(param.shard.device, copy=True))
    needs_shape = param.is_split and param.shown is param.local and torch.Size(value.shape).numel() > 1
    if needs_shape or boxes.is_spread(value):
        raise ShardingError(
            f"The saved optimizer state {key!r} of {param.name!r} has shape {tuple(value.shape)}, not one value per "
            f"element of {tuple(param.shape)}, so it cannot be sharded. {repair}".rstrip()
        )
    return value.whole() if is_stored else value.clone()  # some formats share one step count between parameters


def own_states(groups: Groups, packed: Mapping[str, Any], repair: str = "") -> dict[str, Any]:
    """`own_state` for all of a state dict. Pass the result through `finish_loading`."""
    members = {at: each for group, own in zip(packed["param_groups"], groups) for at, each in zip(group["params"], own)}
    return {**packed, "state": {at: own_state(members[at], state, repair) for at, state in packed["state"].items()}}


def finish_loading(packed: dict[str, Any]) -> dict[str, Any]:
    """On all ranks. It makes the parts what this rank's `optimizer.load_state_dict` takes."""
    places: dict[ShardedState, list[tuple[dict[str, Any], str]]] = collections.defaultdict(list)
    for _, state in sorted(packed["state"].items()):
        for key in sorted(key for key, value in state.items() if isinstance(value, _OwnElements)):
            places[state_of_param(state[key].param)].append((state, key))
    for sharded, own in places.items():
        parts: list[_OwnElements] = [state[key] for state, key in own]
        entries = sharded.view.state_entries(parts)
        if entries is None:
            with sharded.writing_shards("Loading an optimizer's state"):
                entries = [as_global(p, elements) if p.is_split else elements.view(p.shape) for p, elements in parts]
        for (state, key), entry in zip(own, entries):
            state[key] = entry
    return packed
