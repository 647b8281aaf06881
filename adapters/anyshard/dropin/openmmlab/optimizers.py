"""Lets an optimizer load the state dict of a checkpoint whose tensors are still on disk."""

from __future__ import annotations

import functools
from typing import Any, Callable

from torch import nn
from torch.optim import Optimizer

from anyshard.checkpoint.lone_save import saved_names
from anyshard.checkpoint.optimizer_state import Names, by_position, groups_in
from anyshard.checkpoint.optimizer_values import finish_loading, own_states
from anyshard.checkpoint.unread import Unread
from anyshard.dropin.openmmlab.options import refuse_local_parameters
from anyshard.errors import ShardingError
from anyshard.state import sharded_states_among
from anyshard.training.optimizers import members_of

StateDict = dict[str, Any]


def attach(optimizer: Optimizer, model: nn.Module) -> None:
    """Once per optimizer, and only if it trains sharded parameters."""
    if "load_state_dict" in vars(optimizer):
        return
    states = sharded_states_among(members_of(optimizer))
    for sharded in states:
        refuse_local_parameters(sharded.config.parameters)
    if states:
        load = functools.partial(_load_state_dict, optimizer, model, optimizer.load_state_dict)
        vars(optimizer)["load_state_dict"] = load


def _load_state_dict(
    optimizer: Optimizer, model: nn.Module, stock: Callable[[StateDict], None], saved: StateDict
) -> None:
    _check_groups(optimizer, saved)
    groups, labels = groups_in(optimizer), [label for group in saved["param_groups"] for label in group["params"]]
    if all(isinstance(label, str) for label in labels):  # from a folder
        names: Names = saved_names(model, groups)
    else:  # a stock file has only positions
        names = {member: [label] for member, label in zip(members_of(optimizer), labels)}
    packed = by_position(groups, names, saved)
    states = {at: {key: _stored(value) for key, value in state.items()} for at, state in packed["state"].items()}
    stock(finish_loading(own_states(groups, {**packed, "state": states})))


def _check_groups(optimizer: Optimizer, saved: StateDict) -> None:
    theirs = [len(group["params"]) for group in saved["param_groups"]]
    ours = [len(group["params"]) for group in optimizer.param_groups]
    if theirs != ours:
        raise ShardingError(
            f"The saved optimizer has {len(theirs)} group(s) with {sum(theirs)} parameters, and this one has "
            f"{len(ours)} with {sum(ours)}. Use the paramwise_cfg of the saved run, or load_from in place of resume."
        )


def _stored(value: object) -> object:
    return value.source() if isinstance(value, Unread) else value
