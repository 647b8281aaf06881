"""Optimizer state between its two forms: this rank's shards, and whole as the plain model's optimizer has it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Callable, NamedTuple

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.ranks.topology import Team
from anyshard.state.param import ShardedParam, find_param
from anyshard.tensors.tensor import Cell, GlobalView, make, storage_behind
from anyshard.tensors.whole import value_of

#: The key in a saved group that says whose shards a local state dict is for.
STAMP = "anyshard_pieces"
#: The key under which a local state dict may also have the whole state, as the plain model's optimizer keeps it.
WHOLE_STATE = "anyshard_whole_state"
#: What an optimizer keeps for one parameter.
State = Mapping[str, Any]


class StateOutline(NamedTuple):
    #: The entries with a value per element, which are split as the parameter is.
    dtypes: dict[str, torch.dtype]
    rest: dict[str, Any]


def split_entries(param: ShardedParam, state: State) -> dict[str, torch.Tensor]:
    """This rank's parts of the entries that have a value per element."""
    found = {key: value for key, value in state.items() if _has_shape(key, value, param.parameter.shape)}
    return {key: part_of(param, value) for key, value in found.items()} if param.is_global else found


def part_of(param: ShardedParam, tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements of a plain or global tensor that has a global parameter's shape."""
    storage, own = storage_behind(tensor), storage_behind(param.parameter)
    if (
        storage is not None
        and own is not None
        and (storage.synchronizer, storage.split) == (own.synchronizer, own.split)
    ):
        return storage.part  # type: ignore[no-any-return]
    return param.cut(value_of(tensor, "An optimizer's state"))


def as_global(param: ShardedParam, part: torch.Tensor, synchronizer: Any = None) -> torch.Tensor:
    """The tensor of which each rank has given its `part`. Only within `writing_shards`."""
    synchronizer = synchronizer or param.parameter._anyshard_view.cell.storage.synchronizer
    return make(GlobalView(Cell(synchronizer.create_agreed(param.split, part)), param.shape))  # type: ignore[no-any-return]


def _has_shape(key: str, value: object, shape: torch.Size) -> bool:
    return key != "step" and isinstance(value, torch.Tensor) and value.shape == shape


def outline_states(team: Team, states: Mapping[ShardedParam, State]) -> dict[ShardedParam, StateOutline]:
    """On all ranks, with the same keys. One whose shard is empty has no state, and must hear what there is."""
    params, mine = list(states), {}
    for position, (param, state) in enumerate(states.items()):
        if state and param.start == 0 < param.stop and param.is_first_copy:
            dtypes = {key: value.dtype for key, value in split_entries(param, state).items()}
            mine[position] = StateOutline(dtypes, {k: _copied(v, "cpu") for k, v in state.items() if k not in dtypes})
    everyones = [mine] * team.size
    if team.size > 1:
        with team.explaining("gather optimizer state"):
            dist.all_gather_object(everyones, mine, group=team.group)
    return {params[position]: outline for position, outline in sorted(i for each in everyones for i in each.items())}


def part_of_state(param: ShardedParam, state: State, key: str, dtype: torch.dtype) -> torch.Tensor:
    return state[key] if key in state else torch.zeros_like(param.shard, dtype=dtype)  # type: ignore[no-any-return]


def gather_states(team: Team, states: Mapping[ShardedParam, State]) -> dict[ShardedParam, dict[str, Any]]:
    """Call it on all ranks. The first gets the whole states, on the CPU."""
    outlines = outline_states(team, states)
    for param, (dtypes, rest) in outlines.items():
        for key, dtype in dtypes.items():
            whole = param.gather(part_of_state(param, states[param], key, dtype))
            rest.update({key: whole.cpu()} if team.rank == 0 else {})
    return {param: outline.rest for param, outline in outlines.items()}


def whole_states(optimizer: Any, join: Callable[[ShardedParam, torch.Tensor], Any]) -> dict[int, dict[str, Any]]:
    """On all ranks. By position, the states of the local parameters that are split. `join` gets each part."""
    members = (find_param(each) for group in optimizer.param_groups for each in group["params"])
    positions = {param: at for at, param in enumerate(members) if param and param.is_split and not param.is_global}
    states = {param: optimizer.state.get(param.local, {}) for param in positions}
    outlines = outline_states(next(iter(states)).topology.everyone, states) if states else {}
    for param, (dtypes, rest) in outlines.items():
        rest.update({key: join(param, part_of_state(param, states[param], key, dtypes[key])) for key in dtypes})
    return {positions[param]: outline.rest for param, outline in outlines.items()}


def cut_state(param: ShardedParam, state: State, repair: str | None = None) -> dict[str, Any]:
    """This rank's part, in memory of its own. A value that is still on disk has a `shape`, and `read(start, stop)`.

    With `repair`, an entry that fits neither the parameter nor its shard is refused.
    """

    def cut(key: str, value: Any) -> Any:
        is_stored = hasattr(value, "read")
        if is_stored and param.is_global and value.shape != param.shape:
            return value.whole()
        if is_stored and value.shape == param.shape:
            return _marked(param, param.shaped(value.read(param.start, param.stop)))
        if _has_shape(key, value, param.shape):
            return _marked(param, param.shaped(param.cut(value).to(param.shard.device, copy=True)))
        if is_stored or (
            repair
            and not param.is_global
            and torch.is_tensor(value)
            and value.numel() > 1
            and value.shape != param.local.shape
        ):
            raise ShardingError(
                f"The saved optimizer state {key!r} of {param.name!r} has shape {tuple(value.shape)}, not one value "
                f"per element of {tuple(param.shape)}, so it cannot be sharded. {repair}"
            )
        return _copied(value)  # some formats share one step count between parameters

    return {key: cut(key, value) for key, value in state.items()}


def local_state_dict(
    groups: Iterable[tuple[Mapping[str, Any], Sequence[ShardedParam]]],
    whole_state: Callable[[ShardedParam], State | None],
    repair: str | None = None,
) -> dict[str, Any]:
    """What this rank's `optimizer.load_state_dict` takes, given each group's settings and members."""
    states, packed, count = {}, [], 0
    for settings, params in groups:
        packed.append({**settings, "params": list(range(count, count + len(params)))})
        for position, param in enumerate(params, count):
            if (state := whole_state(param)) is not None and (param.shard.numel() or param.is_global):
                states[position] = cut_state(param, state, repair)
        count += len(params)
    return {"state": states, "param_groups": packed}


class _PendingPart(NamedTuple):
    """Of an entry that is yet to become a global tensor."""

    elements: torch.Tensor


def _marked(param: ShardedParam, part: torch.Tensor) -> Any:
    return _PendingPart(part) if param.is_global and param.is_split else part


def make_state_global(state_dict: dict[str, Any], groups: Sequence[Sequence[ShardedParam]]) -> None:
    """Completes what `local_state_dict` gave for global parameters. Only within `writing_shards`."""
    params = [param for members in groups for param in members]
    for position, state in state_dict["state"].items():
        param = params[position]
        for key, value in sorted(state.items()):
            if isinstance(value, _PendingPart):
                state[key] = as_global(param, value.elements.to(param.shard.device))


def _copied(value: Any, device: str | None = None) -> Any:
    return value.to(device or value.device, copy=True) if torch.is_tensor(value) else value
