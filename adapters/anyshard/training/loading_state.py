"""`optimizer.load_state_dict` on global parameters. No hook of torch's reaches an optimizer before its first step."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import STAMP, WHOLE_STATE
from anyshard.tensors.tensor import GlobalTensor, storage_behind
from anyshard.training.on_shards import shard_state, split_like
from anyshard.training.optimizers import members_of


@functools.cache
def split_state_on_loading() -> None:
    Patches().wrap(torch.optim.Optimizer, "load_state_dict", _load_state_dict)


def _load_state_dict(stock: Function, optimizer: Any, state_dict: Any) -> Any:
    """torch would first move all of the state to the GPU, whole."""
    members = members_of(optimizer)
    if not any(isinstance(each, GlobalTensor) for each in members):
        return stock(optimizer, state_dict)
    state_dict = _whole(state_dict)
    labels = [label for group in state_dict["param_groups"] for label in group["params"]]
    states = dict(state_dict["state"])
    for label, parameter in zip(labels, members):
        if storage_behind(parameter) is not None and isinstance(state := states.get(label), dict):
            wholes = [
                key for key, each in state.items() if type(each) is torch.Tensor and each.shape == parameter.shape
            ]
            states[label] = {**state, **{key: split_like(parameter, state[key]) for key in wholes if key != "step"}}
    result = stock(optimizer, {**state_dict, "state": states})
    shard_state(optimizer)
    return result


def _whole(state_dict: Mapping[str, Any]) -> Mapping[str, Any]:
    groups = state_dict["param_groups"]
    if not any(STAMP in group for group in groups):
        return state_dict
    if WHOLE_STATE not in state_dict and state_dict["state"]:
        raise ShardingError(
            "This optimizer state dict has one rank's pieces, from a model with parameters='local'. Build the model "
            "with that option and as many ranks as then, and load each rank's dict. Then save with "
            "model.save(path, optimizer=optimizer), which model.load reads into any model."
        )
    groups = [{key: value for key, value in group.items() if key != STAMP} for group in groups]
    return {**state_dict, "state": state_dict.get(WHOLE_STATE, {}), "param_groups": groups}
