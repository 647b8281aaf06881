"""Makes an optimizer's state dict that of the plain model, so that any runner's save and resume are right."""

from __future__ import annotations

import functools
from typing import Any, Callable

from anyshard import guesses
from anyshard.dropin.openmmlab.extras import members_of
from anyshard.dropin.openmmlab.split_tensors import SplitTensors
from anyshard.dropin.openmmlab.standby import Standby
from anyshard.dropin.openmmlab.unread import Unread
from anyshard.errors import ShardingError
from anyshard.state import cut_state, find_param, sharded_states_among
from anyshard.training.optimizers import adopt

_WEIGHTS_ONLY = "use load_from in place of resume."


def attach(optimizer: Any) -> None:
    """Once per optimizer, and only if it trains local parameters."""
    states = [] if "load_state_dict" in vars(optimizer) else sharded_states_among(members_of(optimizer))
    states = [sharded for sharded in states if sharded.config.parameters == "local"]
    if states and guesses.base_named(optimizer, ("ZeroRedundancyOptimizer", "OSS")):
        raise ShardingError(
            f"{type(optimizer).__name__} shards the optimizer's state, which a sharded model does already. "
            "Use the optimizer that it wraps."
        )
    for sharded in states:
        adopt(sharded, optimizer)
    if states:
        optimizer.state_dict = functools.partial(_whole_state, optimizer)
        optimizer.load_state_dict = functools.partial(_load_whole_state, optimizer, optimizer.load_state_dict)


def _whole_state(optimizer: Any) -> dict[str, Any]:
    standby, members = Standby.acting(), members_of(optimizer)
    if standby is None:
        tensors = SplitTensors(sharded_states_among(members), {"": optimizer})
        described, fetch = tensors.describe(""), tensors.gather
    else:
        described, fetch = standby.ask("describe", standby.tensors.key_of(optimizer)), standby.fetch  # type: ignore[assignment]
    wholes = iter(fetch([source for _, sources in described.values() for source in sources.values()], "cpu"))
    packed = type(optimizer).state_dict(optimizer)  # the instance's own would mark it as one rank's
    is_split = [bool(param and param.is_split) for param in map(find_param, members)]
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
    for number, param in zip(numbers, map(find_param, members_of(optimizer))):
        if (entry := saved["state"].get(number)) is not None:
            # Copying reads what is still on disk.
            if param is None:
                state[number] = {
                    name: each.clone() if isinstance(each, Unread) else each for name, each in entry.items()
                }
            elif param.shard.numel():
                state[number] = cut_state(param, entry, f"Build the model of the saved run, or {_WEIGHTS_ONLY}")
    stock({**saved, "state": state})
