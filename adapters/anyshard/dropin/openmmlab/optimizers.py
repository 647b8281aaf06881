"""Makes an optimizer's state dict that of the plain model, so that any runner's save and resume are right."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from anyshard.dropin.openmmlab.extras import engines_among, members_of
from anyshard.dropin.openmmlab.holdings import Holdings
from anyshard.dropin.openmmlab.standby import Standby
from anyshard.dropin.openmmlab.unread import Unread
from anyshard.errors import ShardingError
from anyshard.runtime.pieces import Weight, find_weight
from anyshard.training.optimizers import adopt

_WEIGHTS_ONLY = "use load_from in place of resume."


def attach(optimizer: Any) -> None:
    """Once per optimizer, and only if it trains a sharded model."""
    engines = [] if "load_state_dict" in vars(optimizer) else engines_among(members_of(optimizer))
    if engines and any(cls.__name__ in ("ZeroRedundancyOptimizer", "OSS") for cls in type(optimizer).__mro__):
        raise ShardingError(
            f"{type(optimizer).__name__} shards the optimizer's state, which a sharded model does already. "
            "Use the optimizer that it wraps."
        )
    for engine in engines:
        adopt(engine, optimizer)
    if engines:
        optimizer.state_dict = functools.partial(_whole_state, optimizer)
        optimizer.load_state_dict = functools.partial(_load_whole_state, optimizer, optimizer.load_state_dict)


def _whole_state(optimizer: Any) -> dict[str, Any]:
    standby, members = Standby.acting(), members_of(optimizer)
    if standby is None:
        holdings = Holdings(engines_among(members), {"": optimizer})
        described, fetch = holdings.describe(""), holdings.gather
    else:
        described, fetch = standby.ask("describe", standby.holdings.key_of(optimizer)), standby.fetch  # type: ignore[assignment]
    wholes = iter(fetch([source for _, sources in described.values() for source in sources.values()], "cpu"))
    packed = type(optimizer).state_dict(optimizer)  # the instance's own would mark it as one rank's
    is_split = [bool(weight and weight.is_split) for weight in map(find_weight, members)]
    state = {position: each for position, each in packed["state"].items() if not is_split[position]}
    for position, (plain, sources) in described.items():
        state[position] = {**plain, **{name: next(wholes) for name in sources}}
    return {**packed, "state": dict(sorted(state.items()))}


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
    for number, weight in zip(numbers, map(find_weight, members_of(optimizer))):
        if (entry := saved["state"].get(number)) is not None:
            cut = _cut(weight, entry) if weight else entry
            if weight is None or weight.range.numel():
                # Cloning reads what is still on disk.
                state[number] = {name: each.clone() if isinstance(each, Unread) else each for name, each in cut.items()}
    stock({**saved, "state": state})


def _cut(weight: Weight, state: dict[str, Any]) -> dict[str, Any]:
    for name, value in state.items():
        is_per_element = isinstance(value, torch.Tensor) and value.numel() > 1
        # `ShardedModel.load` brings pieces.
        if is_per_element and value.shape not in (weight.shape, weight.piece.shape):
            raise ShardingError(
                f"The saved optimizer state {name!r} has shape {tuple(value.shape)}, and {weight.name!r} has "
                f"{tuple(weight.shape)}. Build the model of the saved run, or {_WEIGHTS_ONLY}"
            )
    return weight.cut_state(state)
