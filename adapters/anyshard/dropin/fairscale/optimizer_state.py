"""fairscale's consolidated optimizer state, whose indices run through the parameters wrap by wrap."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anyshard.checkpoint.live import names_of, params_of, whole_named_state
from anyshard.checkpoint.optimizer_state import by_position
from anyshard.checkpoint.optimizer_values import finish_loading, own_states
from anyshard.dropin.wraps import Wrap
from anyshard.errors import ShardingError
from anyshard.local.optimizer_state import on_host
from anyshard.local.own_state_dicts import stamped
from anyshard.state import ShardedParam, ShardedState, parameters_of

# fairscale's one group just counts the indices up. Under this key we add the order that each group really had.
_ORDER = "optimizer_order"


def _indexed(sharded: ShardedState, units: Sequence[Wrap]) -> list[tuple[int, ShardedParam]]:
    """For each index, the number of its wrap, and its parameter."""
    filled = [parameters for unit in units if (parameters := unit.parameters())]
    params = {param.shown: param for param in params_of(sharded)}
    if any(each not in params for parameters in filled for each in parameters):
        raise ShardingError("fairscale's optimizer state has no place for what `ignore` names. Use model.save().")
    return [(number, params[parameter]) for number, parameters in enumerate(filled) for parameter in parameters]


def gather(sharded: ShardedState, units: Sequence[Wrap], optimizer: Any) -> dict[str, Any] | None:
    indexed = _indexed(sharded, units)
    named = whole_named_state(sharded, optimizer, "gather_full_optim_state_dict()")
    if named is None:
        return None
    states = named["state"]
    for state in states.values():
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].item()
    index_of = {param.name: index for index, (_, param) in enumerate(indexed)}
    stateful = {number for number, param in indexed if param.name in states}
    order = [[index_of[name] for name in group["params"]] for group in named["param_groups"]]
    listed = [range(len(indexed))] if len(order) == 1 else order
    return {
        **named,
        "state": {index: states[param.name] for index, (_, param) in enumerate(indexed) if param.name in states},
        "param_groups": [{**group, "params": sorted(each)} for group, each in zip(named["param_groups"], listed)],
        "param_id_map": {index: number if number in stateful else None for index, (number, _) in enumerate(indexed)},
        "uncollected_local_ids": [at for at, unit in enumerate(units) if unit.team.size == 1 < units[0].team.size],
        _ORDER: order,
    }


def cut(sharded: ShardedState, units: Sequence[Wrap], full: Mapping[str, Any]) -> dict[str, Any]:
    if "param_id_map" not in full:
        raise ShardingError(
            "This optimizer state does not come from gather_full_optim_state_dict(). For the files of single ranks, "
            "call model.load(path, optimizer=optimizer)."
        )
    indexed = _indexed(sharded, units)
    _check_fit(indexed, full)
    states = {indexed[index][1].name: _with_scalar_tensors(state) for index, state in full["state"].items()}
    params: dict[torch.Tensor, ShardedParam] = {param.shown: param for _, param in indexed}
    in_order = [params[each] for each in parameters_of(sharded.root).values() if each in params]
    ordered = [[indexed[index][1] for index in group] for group in full.get(_ORDER, ())] or [in_order]
    settings = [{**group, "params": [each.name for each in own]} for group, own in zip(full["param_groups"], ordered)]
    # The rest may be a loss scale.
    rest = {key: value for key, value in full.items() if key not in ("param_id_map", "uncollected_local_ids", _ORDER)}
    groups = [[param.shown for param in members] for members in ordered]
    packed = by_position(groups, names_of(sharded), {**rest, "state": states, "param_groups": settings})
    own = stamped(groups, finish_loading(own_states(groups, packed)))
    return {**own, "state": {position: on_host(state) for position, state in own["state"].items()}}


def _with_scalar_tensors(state: Mapping[str, Any]) -> dict[str, Any]:
    """As the optimizer had them. fairscale lists each rank's, and a `step` may have become a float."""
    own = dict(state)
    for key, value in state.items():
        if isinstance(value, list) and value and torch.is_tensor(value[0]) and not value[0].dim():
            own[key] = value[0]
        elif key == "step" and isinstance(value, float):
            own[key] = torch.tensor(value)
    return own


def _check_fit(indexed: Sequence[tuple[int, ShardedParam]], full: Mapping[str, Any]) -> None:
    saved = full["param_id_map"]
    fits = len(saved) == len(indexed) and all(saved[i] in (None, number) for i, (number, _) in enumerate(indexed))
    if not fits or any(
        torch.is_tensor(value) and value.ndim and value.shape != indexed[index][1].shape
        for index, state in full["state"].items()
        for value in state.values()
    ):
        raise ShardingError(
            "This optimizer state is of another model, or of other wraps, and it has no names to go by. Build and "
            "wrap the model as when it was saved."
        )
