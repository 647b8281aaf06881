"""`init_module(empty_init=True)`: parameters have no memory, until weights are loaded into them."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.plan.meta import blank_for, replacing_parameters
from anyshard.versions.subclasses import try_swapping

_IS_EMPTY = "_anyshard_is_empty"


def building_empty() -> contextlib.AbstractContextManager[None]:
    """A parameter that takes another's place keeps its values, since transformers loads in that way."""
    _fill_on_loading()
    return replacing_parameters(_empty_for, only_new=True)


def _empty_for(parameter: nn.Parameter) -> nn.Parameter:
    vars(blank := blank_for(parameter))[_IS_EMPTY] = True
    return blank


def _load(stock: Function, module: nn.Module, state: Any, prefix: str, *args: Any, **kwargs: Any) -> None:
    """torch would copy into the meta device, and `reset_parameters` then fill the model."""
    for name, param in dict.items(module._parameters):
        is_empty = type(param) is nn.Parameter and _IS_EMPTY in vars(param) and param.is_meta
        if is_empty and torch.is_tensor(value := state.get(prefix + name)) and not value.is_meta:
            real = nn.Parameter(torch.empty_like(param, device="cpu"), param.requires_grad)  # type: ignore[arg-type, union-attr]
            if not try_swapping(param, real):  # type: ignore[arg-type]
                raise ShardingError(f"{prefix + name!r} is empty, and cannot be loaded yet. Set the model up first.")
    stock(module, state, prefix, *args, **kwargs)


@functools.cache
def _fill_on_loading() -> None:
    Patches().wrap(nn.Module, "_load_from_state_dict", _load)
