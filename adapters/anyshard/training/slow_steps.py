"""Counts what the step of an unknown optimizer costs, and warns once if it stays slow."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from anyshard.errors import users_line
from anyshard.state import ShardedParam, weight_of
from anyshard.tensors.slow_path import SlowPath, StepCost

#: A step is slow if the ranks wait more often than both, apart from once for each result that becomes whole.
_FEW_WAITS, _WAITS_PER_PARAMETER = 16, 0.5
#: For each optimizer that has finished a step.
_HAS_WARNED: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


class _CountedStep(NamedTuple):
    optimizer: weakref.ref[Any]
    slow_path: SlowPath
    parameters: int
    #: Only the first rank does, and not in a first step, which may have much to set up.
    may_warn: bool
    cost: StepCost
    #: That of the step which has called this one.
    outer_cost: StepCost | None


#: One may call another, as a wrapper or a subclass does. The innermost is last.
_STEPS: list[_CountedStep] = []


def start_counting(optimizer: Any, params: Sequence[ShardedParam]) -> None:
    """With its parameters that are split."""
    weight = weight_of(params[0]).storage
    slow_path, cost = weight.synchronizer.slow_path, StepCost()
    may_warn = optimizer in _HAS_WARNED and not weight.split.topology.everyone.rank
    _STEPS.append(
        _CountedStep(weakref.ref(optimizer), slow_path, len(params), may_warn, cost, slow_path.optimizer_step)
    )
    slow_path.optimizer_step = cost


def finish_counting(optimizer: Any) -> None:
    places = [place for place, step in enumerate(_STEPS) if step.optimizer() is optimizer] if _STEPS else ()
    if not places:
        return
    step = _STEPS[places[-1]]
    del _STEPS[places[-1] :]  # any later ones have ended with an error
    step.slow_path.optimizer_step = step.outer_cost
    if not _HAS_WARNED.setdefault(optimizer, False) and step.may_warn and (cost := _cost_if_slow(step)):
        _HAS_WARNED[optimizer], name = True, type(optimizer).__name__
        warnings.warn_explicit(
            f"anyshard: a step of {name} has {cost}. That is right, but slow. If a tensor's update needs no other "
            f"parameter, build it with a ShardedModel's model.optimizer({name}, per_tensor=True), and one rank "
            "updates each. If it treats each element alike, use elementwise=True.",
            UserWarning,
            *users_line(),
        )


def _cost_if_slow(step: _CountedStep) -> str | None:
    cost = step.cost
    if cost.waits - cost.made_whole > max(_FEW_WAITS, _WAITS_PER_PARAMETER * step.parameters):
        return f"made the ranks wait for each other {cost.waits} times, for {step.parameters} parameters"
    if step.slow_path.is_much(cost.gathered):
        return f"gathered {cost.gathered // step.slow_path.model_bytes} times the model"
    return None
