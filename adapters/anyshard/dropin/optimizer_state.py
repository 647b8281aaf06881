"""An optimizer's state for whole parameters, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from anyshard.checkpoint.live import by_key, group_names
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight
from anyshard.runtime.viewer import collect
from anyshard.training.local_state import STAMP


def gather_state(engine: Engine, optimizer: Any, call: str) -> dict[str, Any] | None:
    """`optimizer.state_dict()` of the plain model with names for indices, on the first rank's CPU. Others get None."""
    topology = engine.topology
    with topology.roll_call.together(call):
        by_key(optimizer)
        names = group_names(engine, optimizer)
        saved = optimizer.state_dict()  # all that an optimizer's wrapper, such as fairseq's, offers
    local: dict[str, Any] = {weight.name: {} for weight in engine.weights}
    for group, members in zip(saved["param_groups"], names):
        local.update({name: saved["state"].get(index, {}) for index, name in zip(group["params"], members)})
    # A rank with an empty piece has no state, so it must hear from the others what there is to gather.
    outlines: list[Any] = [{w.name: _outline(w, local[w.name]) for w in engine.weights if w.range.numel()}]
    if topology.everyone.size > 1:
        mine, outlines = outlines[0], [None] * topology.everyone.size
        dist.all_gather_object(outlines, mine, group=topology.everyone.group)
    states: dict[str, dict[str, Any]] = {}
    for weight in engine.weights:
        found: list[Any] = [outline[weight.name] for outline in outlines if weight.name in outline] or [({}, {})]
        dtypes, state = found[0]
        for key, dtype in dtypes.items():
            part = local[weight.name][key] if weight.range.numel() else torch.empty(0, dtype=dtype)
            whole = collect(topology, weight, part)
            if topology.everyone.rank == 0:
                state[key] = whole.cpu()
        if state:
            states[weight.name] = state
    groups = [{**group, "params": members} for group, members in zip(saved["param_groups"], names)]
    for group in groups:
        group.pop(STAMP, None)  # it says whose pieces the state is for, and this is whole
    return {**saved, "state": states, "param_groups": groups} if topology.everyone.rank == 0 else None


def _outline(weight: Weight, state: Mapping[str, Any]) -> tuple[dict[str, torch.dtype], dict[str, Any]]:
    """The dtypes of the state with a value per element, and the rest of the state."""
    dtypes = {key: value.dtype for key, value in state.items() if weight.is_per_element(key, value)}
    rest = {key: value for key, value in state.items() if key not in dtypes}
    return dtypes, {key: value.to("cpu", copy=True) if torch.is_tensor(value) else value for key, value in rest.items()}


def cut_state(weight: Weight, state: Mapping[str, Any]) -> dict[str, Any]:
    """This rank's part of a whole parameter's state. It shares no memory with that."""
    cut = weight.cut_state(dict(state))
    return {
        key: value.clone() if value is state[key] and torch.is_tensor(value) else value for key, value in cut.items()
    }
