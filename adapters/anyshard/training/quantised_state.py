"""Refuses optimizers that keep their state in a tensor class of their own, which no shard or checkpoint can hold."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.state import ShardedParam, find_param
from anyshard.tensors.tensor import GlobalTensor
from anyshard.training.optimizers import members_of
from anyshard.training.trials import arguments_of, leaving_no_trace
from anyshard.versions.subclasses import is_dtensor

#: Libraries leave the state of small tensors as it is.
TRIAL_SHAPE = torch.Size((128, 128))


def check_by_trial(optimizer: Any) -> None:
    """Before its first step."""
    if (param := first_split(optimizer)) is not None:
        refuse_own_classes(type(optimizer), trial_state(optimizer, param), TRIAL_SHAPE)


def check_own_state(optimizer: Any) -> None:
    """After it, for what no trial has shown."""
    for param, state in split_states(optimizer):
        refuse_own_classes(type(optimizer), state, param.shown.shape)


def first_split(optimizer: Any) -> ShardedParam | None:
    params = map(find_param, members_of(optimizer))
    return next((param for param in params if param is not None and param.is_split), None)


def split_states(optimizer: Any) -> Iterator[tuple[ShardedParam, Mapping[str, Any]]]:
    for parameter, state in optimizer.state.items():
        if (param := find_param(parameter)) is not None and param.is_split and isinstance(state, Mapping):
            yield param, state


def trial_state(optimizer: Any, like: ShardedParam) -> dict[str, Any]:
    """After one step of another optimizer of its kind, on a plain matrix. Empty if it cannot be tried."""
    cls, arguments, state = type(optimizer), arguments_of(optimizer), {}
    if all(map(_is_setting, arguments.values())):
        with leaving_no_trace(like.shard.device):
            weight = nn.Parameter(like.shard.new_ones(TRIAL_SHAPE))
            weight.grad = torch.ones_like(weight)
            trial = cls([weight], **arguments)
            with contextlib.suppress(Exception), torch.no_grad():  # it may have made its state by then
                inspect.unwrap(cls.step)(trial)  # below the user's hooks
            state = dict(trial.state[weight])
    return state


def _is_setting(value: object) -> bool:
    """A trial must not reach another object of the user's, such as an inner optimizer."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_setting, value))
    is_number = type(value) is torch.Tensor and value.dim() == 0
    return is_number or value is None or isinstance(value, (int, float, str, torch.dtype))


def refuse_own_classes(cls: type, state: Mapping[str, Any], shape: torch.Size) -> None:
    for key, each in state.items():
        wraps_tensors = hasattr(each, "__tensor_flatten__") and not is_dtensor(each)
        if key != "step" and wraps_tensors and not isinstance(each, GlobalTensor) and each.shape == shape:
            raise ShardingError(
                f"{cls.__name__} keeps its state in a tensor class of its own, {type(each).__name__}, which can be "
                "neither sharded nor saved. Use AdamW, whose state is sharded, or an 8-bit optimizer that keeps plain "
                "tensors, with global parameters."
            )
