"""fairscale's consolidated optimizer state, whose indices run through the parameters wrap by wrap."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from anyshard.dropin.fairscale.settings import Unit
from anyshard.dropin.optimizer_state import cut_state, gather_state
from anyshard.errors import ShardingError
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight, weight_of

# fairscale's one group just counts the indices up. Under this key we add the order that each group really had.
_ORDER = "optimizer_order"


def _indexed(units: Sequence[Unit]) -> list[tuple[int, Weight]]:
    """For each index, the number of its wrap and its weight."""
    filled = [parameters for unit in units if (parameters := unit.parameters())]
    return [(number, weight_of(parameter)) for number, parameters in enumerate(filled) for parameter in parameters]


def gather(engine: Engine, units: Sequence[Unit], optimizer: Any) -> dict[str, Any] | None:
    named = gather_state(engine, optimizer, "gather_full_optim_state_dict()")
    if named is None:
        return None
    indexed, states = _indexed(units), named["state"]
    for state in states.values():
        if torch.is_tensor(state.get("step")):
            state["step"] = state["step"].item()
    index_of = {weight.name: index for index, (_, weight) in enumerate(indexed)}
    stateful = {number for number, weight in indexed if weight.name in states}
    order = [[index_of[name] for name in group["params"]] for group in named["param_groups"]]
    listed = [range(len(indexed))] if len(order) == 1 else order
    return {
        **named,
        "state": {index: states[weight.name] for index, (_, weight) in enumerate(indexed) if weight.name in states},
        "param_groups": [{**group, "params": sorted(each)} for group, each in zip(named["param_groups"], listed)],
        "param_id_map": {index: number if number in stateful else None for index, (number, _) in enumerate(indexed)},
        "uncollected_local_ids": [],
        _ORDER: order,
    }


def cut(engine: Engine, units: Sequence[Unit], full: Mapping[str, Any]) -> dict[str, Any]:
    if "param_id_map" not in full:
        raise ShardingError(
            "This optimizer state does not come from gather_full_optim_state_dict(). For the files of single ranks, "
            "call model.load(path, optimizer=optimizer)."
        )
    indexed = _indexed(units)
    _check_fit(indexed, full)
    states = {indexed[index][1]: state for index, state in full["state"].items()}
    ordered = [[indexed[index][1] for index in group] for group in full.get(_ORDER, ())] or [engine.weights]
    groups, members = [], list[Weight]()
    for group, weights in zip(full["param_groups"], ordered):
        groups.append({**group, "params": list(range(len(members), len(members) + len(weights)))})
        members += weights
    state = {i: cut_state(w, states[w]) for i, w in enumerate(members) if w in states and w.range.numel()}
    rest = {key: value for key, value in full.items() if key not in ("param_id_map", "uncollected_local_ids", _ORDER)}
    return {**rest, "state": state, "param_groups": groups}  # the rest may be a loss scale


def _check_fit(indexed: Sequence[tuple[int, Weight]], full: Mapping[str, Any]) -> None:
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
