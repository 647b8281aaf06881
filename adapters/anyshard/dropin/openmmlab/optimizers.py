"""Lets an optimizer load the state dict of a checkpoint whose tensors are still on disk."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch.optim import Optimizer

from anyshard.dropin.openmmlab.options import refuse_local_parameters
from anyshard.dropin.openmmlab.unread import Unread
from anyshard.errors import ShardingError
from anyshard.state import sharded_states_among
from anyshard.training.optimizers import members_of

StateDict = dict[str, Any]


def attach(optimizer: Optimizer) -> None:
    """Once per optimizer, and only if it trains sharded parameters."""
    if "load_state_dict" in vars(optimizer):
        return
    states = sharded_states_among(members_of(optimizer))
    for sharded in states:
        refuse_local_parameters(sharded.config.parameters)
    if states:
        vars(optimizer)["load_state_dict"] = functools.partial(_load_state_dict, optimizer, optimizer.load_state_dict)


def _load_state_dict(optimizer: Optimizer, stock: Callable[[StateDict], None], saved: StateDict) -> None:
    _check_groups(optimizer, saved)
    stock(_read_own_ranges(optimizer, saved))


def _check_groups(optimizer: Optimizer, saved: StateDict) -> None:
    theirs = [len(group["params"]) for group in saved["param_groups"]]
    ours = [len(group["params"]) for group in optimizer.param_groups]
    if theirs != ours:
        raise ShardingError(
            f"The saved optimizer has {len(theirs)} group(s) with {sum(theirs)} parameters, and this one has "
            f"{len(ours)} with {sum(ours)}. Use the paramwise_cfg of the saved run, or load_from in place of resume."
        )


def _read_own_ranges(optimizer: Optimizer, saved: StateDict) -> StateDict:
    numbers = (number for group in saved["param_groups"] for number in group["params"])
    state = {}
    for number, parameter in zip(numbers, members_of(optimizer)):
        if number in saved["state"]:
            state[number] = {name: _read(value, parameter) for name, value in saved["state"][number].items()}
    return {**saved, "state": state}


def _read(value: object, parameter: torch.Tensor) -> object:
    if not isinstance(value, Unread):
        return value
    if value.shape == parameter.shape:  # a copy into a global tensor reads only this rank's range
        return torch.empty_like(parameter.detach(), dtype=value.dtype).copy_(value)
    return value.clone()
