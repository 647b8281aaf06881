"""Refuses optimizers whose quantised state cannot be sharded. We know them by the state that they make.

Blocks of such state share a scale, so a piece that starts within a block would train differently. On global parameters
the blocks are the plain model's, and the only obstacle is a tensor class of their own, which no checkpoint can hold.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import nn

from anyshard import guesses
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import ShardedParam, find_param
from anyshard.tensors.tensor import GlobalTensor
from anyshard.training.optimizers import arguments_of, members_of
from anyshard.versions.optim import after_every_step, before_every_step, without_compiling
from anyshard.versions.subclasses import is_dtensor
from anyshard.versions.transforms import outside_compiler

_ARGUMENTS = "_anyshard_arguments"
#: Libraries leave the state of small tensors as it is.
_TRIAL_SHAPE = (128, 128)
_TRIED: weakref.WeakSet[Any] = weakref.WeakSet()
_SEEN_STEPPING: weakref.WeakSet[Any] = weakref.WeakSet()


@functools.cache
def watch_optimizers() -> None:
    """One that is older than the model's shards is checked at its first step."""
    patches = Patches()
    patches.set(torch.optim.Optimizer, "__new__", _New())
    patches.wrap(torch.optim.Optimizer, "__init__", _init)
    before_every_step(_before_step)
    after_every_step(_after_step)


class _New:
    """Some releases of Python take a class's signature from an inherited `__new__`."""

    def __get__(self, instance: object, cls: Any) -> Function:
        return functools.wraps(cls.__init__)(lambda *args, **kwargs: _new(*args, **kwargs))


def _new(cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Only here are the arguments seen that a subclass keeps to itself, such as its number of bits."""
    optimizer = super(torch.optim.Optimizer, cls).__new__(cls)
    if args or kwargs:
        vars(optimizer)[_ARGUMENTS] = args[1:], {name: value for name, value in kwargs.items() if name != "params"}
    return optimizer


def _init(stock: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
    arguments = vars(optimizer).pop(_ARGUMENTS, None)
    stock(optimizer, *args, **kwargs)
    if arguments is not None:
        _try(optimizer, *arguments)


@outside_compiler
def _before_step(optimizer: Any, *_: Any) -> None:
    if optimizer not in _TRIED and optimizer not in _SEEN_STEPPING and _first_split(optimizer):
        _try(optimizer, (), arguments_of(optimizer))


@outside_compiler
def _after_step(optimizer: Any, *_: Any) -> None:
    """For what no trial has shown."""
    if optimizer not in _SEEN_STEPPING and _first_split(optimizer):
        for parameter, state in optimizer.state.items():
            if (param := find_param(parameter)) is not None and param.is_split and isinstance(state, Mapping):
                _check(type(optimizer), param, state, parameter.shape)
        _SEEN_STEPPING.add(optimizer)


def _first_split(optimizer: Any) -> ShardedParam | None:
    params = map(find_param, members_of(optimizer))
    return next((param for param in params if param is not None and param.is_split), None)


def _try(optimizer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    """One step of another optimizer of its kind, on a plain matrix."""
    cls, state = type(optimizer), {}
    if (param := _first_split(optimizer)) is None:
        return
    if not guesses.is_defined_in(cls, "torch.optim") and all(map(_is_setting, [*args, *kwargs.values()])):
        device = param.shard.device
        weight = nn.Parameter(torch.ones(_TRIAL_SHAPE, dtype=param.shard.dtype, device=device), False)
        with (
            contextlib.suppress(Exception),
            warnings.catch_warnings(),
            torch.random.fork_rng([device] * weight.is_cuda),
        ):
            warnings.simplefilter("ignore")
            weight.requires_grad_().grad = torch.ones_like(weight)
            trial = cls([weight], *args, **kwargs)
            with contextlib.suppress(Exception), torch.no_grad(), without_compiling():
                inspect.unwrap(cls.step)(trial)  # below the user's hooks
            state = dict(trial.state[weight])
        _check(cls, param, state, weight.shape)
    _TRIED.add(optimizer)


def _is_setting(value: object) -> bool:
    """A trial must not reach another object of the user's, such as an inner optimizer."""
    if isinstance(value, (tuple, list)):
        return all(map(_is_setting, value))
    is_number = type(value) is torch.Tensor and value.dim() == 0
    return is_number or value is None or isinstance(value, (int, float, str, torch.dtype))


def _check(cls: type, param: ShardedParam, state: Mapping[str, Any], shape: torch.Size) -> None:
    tensors = [each for key, each in state.items() if key != "step" and isinstance(each, torch.Tensor)]
    for each in (each for each in tensors if each.shape == shape and not isinstance(each, GlobalTensor)):
        if hasattr(each, "__tensor_flatten__") and not is_dtensor(each):  # it wraps other tensors
            raise ShardingError(
                f"{cls.__name__} keeps its state in a tensor class of its own, {type(each).__name__}, which can be "
                "neither sharded nor saved. Use AdamW, whose state is sharded, or an 8-bit optimizer that keeps plain "
                "tensors, as those of bitsandbytes do, on a model from anyshard.shard()."
            )
    has_codes = any(each.element_size() == 1 and each.dtype != torch.bool for each in tensors)
    if has_codes and not param.is_global and any(each.shape != shape for each in tensors):
        raise ShardingError(
            f"{cls.__name__} quantises its state in blocks, and a rank holds a range of {param.name!r} that may start "
            "within one, so it would train differently. Wrap the model with anyshard.shard(), or use AdamW."
        )
