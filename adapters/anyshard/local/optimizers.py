"""Watches the optimizers that hold pieces: each is checked at its first step, and after each load."""

from __future__ import annotations

import dataclasses
import functools
import weakref
from typing import Any

import torch

from anyshard.local import elementwise, first_rank_state, own_state_dicts
from anyshard.local.pieces import LocalParameter, piece_of
from anyshard.patching import Function, Patches
from anyshard.state import ShardedState, state_of_param
from anyshard.training import quantised_state
from anyshard.training.optimizers import members_of
from anyshard.training.stand_ins import standing_in
from anyshard.training.stepping import holds
from anyshard.versions import optim
from anyshard.versions.streams import refuse_capture
from anyshard.versions.transforms import outside_compiler


@dataclasses.dataclass
class _Checked:
    #: Loading a state dict replaces this list, and adding a group makes it longer.
    groups: list[Any]
    count: int
    models: list[ShardedState]
    has_stepped: bool = False


_CHECKED: weakref.WeakKeyDictionary[Any, _Checked] = weakref.WeakKeyDictionary()


@functools.cache
def watch_optimizers() -> None:
    optim.watch_steps(_before_step, _after_step)
    Patches().wrap(torch.optim.Optimizer, "load_state_dict", _load_state_dict)


def check(optimizer: Any) -> None:
    elementwise.require_elementwise(optimizer)
    own_state_dicts.check(optimizer)
    if optim.SKIPS_LAUNCH_AFTER_EMPTY and hasattr(type(optimizer), "zero_grad"):
        vars(optimizer).setdefault("zero_grad", functools.partial(_zero_grad, weakref.ref(optimizer)))
    models = dict.fromkeys(state_of_param(param) for param in map(piece_of, members_of(optimizer)) if param)
    _CHECKED[optimizer] = _Checked(optimizer.param_groups, len(optimizer.param_groups), list(models))


def _before_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if holds(optimizer, LocalParameter):
        _start_step(optimizer, has_closure=any(map(callable, (*args[1:2], kwargs.get("closure")))))


def _after_step(optimizer: Any, args: Any, kwargs: Any) -> None:
    if holds(optimizer, LocalParameter):
        _end_step(optimizer)


@outside_compiler
def _start_step(optimizer: Any, has_closure: bool) -> None:
    refuse_capture("the optimizer's step")
    checked, groups = _CHECKED.get(optimizer), optimizer.param_groups
    if checked is None or checked.groups is not groups or checked.count != len(groups):
        check(optimizer)
    for sharded in _CHECKED[optimizer].models:
        sharded.refuse_while_summoned("An optimizer")
    if not has_closure:  # which writes nothing before its backward, and that needs the first rank
        first_rank_state.note_change(optimizer)


@outside_compiler
def _end_step(optimizer: Any) -> None:
    checked = _CHECKED[optimizer]
    if not checked.has_stepped:  # for what no trial has shown
        for param, state in quantised_state.split_states(optimizer):
            elementwise.refuse_quantised(type(optimizer), param, state, param.shown.shape)
        checked.has_stepped = True
    for sharded in checked.models:
        sharded.scheduler.note_step()
    first_rank_state.publish(optimizer, "optimizer.step()")


def _load_state_dict(stock: Function, optimizer: Any, state_dict: Any) -> Any:
    if not holds(optimizer, LocalParameter):
        return stock(optimizer, state_dict)
    own = own_state_dicts.for_this_rank(optimizer, state_dict)
    first_rank_state.note_change(optimizer)
    result = stock(optimizer, own)
    first_rank_state.publish(optimizer, "optimizer.load_state_dict()")
    return result


def _zero_grad(reference: weakref.ref[Any], *args: Any, **kwargs: Any) -> None:
    optimizer: Any = reference()
    with standing_in(optimizer, optimizer.state, optim.empty_ones_first) as stand_in:
        type(optimizer).zero_grad(stand_in, *args, **kwargs)
