"""Finds the hooks that use the model on rank 0 alone, from the names in their code, and has the others stand by."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Collection, Iterator
from typing import Any, Callable

from anyshard import guesses
from anyshard.dropin.openmmlab.standby import Standby
from anyshard.errors import ShardingError

Finder = Callable[[], "Standby | None"]
Predicate = Callable[[type], bool]

_START = "The start of the run"
_HOOK_COUNT, _IS_GUARDED = "_anyshard_hook_count", "_anyshard_is_guarded"


def _methods(owner: object, is_known: Predicate) -> Iterator[tuple[str, Any, set[str]]]:
    for cls in type(owner).__mro__:
        for name, function in () if is_known(cls) else vars(cls).items():
            if inspect.isfunction(function) and hasattr(inspect.unwrap(function), "__code__"):
                yield name, function, guesses.names_in(function)


def fit_runner(runner: Any, stage: str, find: Finder, is_known: Predicate, fit_hook: Callable[[Any], bool]) -> None:
    """Before each stage. It acts at the start of a run and on new hooks. `fit_hook` returns what `guard` does."""
    marks = vars(runner)
    if (stage != "before_run" and len(runner.hooks) == marks.get(_HOOK_COUNT)) or Standby.acting():
        return
    marks[_HOOK_COUNT] = len(runner.hooks)
    if not isinstance(standby := find(), Standby):
        return
    roll_call = standby.tensors.roll_call
    with roll_call.together(_START):
        if _IS_GUARDED not in marks:
            marks[_IS_GUARDED] = guard(runner, (), is_known, find)
        for hook in runner.hooks:
            if _IS_GUARDED not in vars(hook):
                vars(hook)[_IS_GUARDED] = fit_hook(hook)
    everyone = roll_call.exchange(_START, [type(hook).__name__ for hook in runner.hooks if vars(hook)[_IS_GUARDED]])
    for rank, theirs in enumerate(everyone):
        if theirs != everyone[0]:
            raise ShardingError(
                f"The hooks that use the model differ: rank 0 has {everyone[0]}, and rank {rank} has {theirs}. Each "
                "rank holds a part of the weights, so register these hooks on every rank."
            )


def guard(owner: Any, stages: Collection[str], is_known: Predicate, find: Finder, always: Collection[str] = ()) -> bool:
    """Guard a hook or a runner, less what its known classes define. True if it may now wait for other ranks.

    `stages` and `always` are methods that run on every rank. The second kind is guarded whatever it mentions.
    """
    methods = list(_methods(owner, is_known))
    for name, function, names in methods:
        _check(f"{type(owner).__name__}.{name}", function, names)
    mentioned = {name for _, _, names in methods for name in names}
    # Guarding costs a roll call, and most methods that are for rank 0 only never touch the model.
    own = {name for name, _, _ in methods} if guesses.uses_model(mentioned) else set()
    guarded = {name for name in always if hasattr(owner, name)}
    alone = {name for name in own | guarded if guesses.is_master_only(getattr(type(owner), name))}
    if guesses.may_branch_on_rank(mentioned) or alone & own:
        guarded |= own.intersection(stages)
    for name in alone | guarded:
        setattr(owner, name, _guarded(getattr(owner, name), find, name in alone))
    return bool(alone | guarded)


def _guarded(method: Callable[..., Any], find: Finder, is_alone: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        standby, work = find(), functools.partial(method, *args, **kwargs)
        return work() if standby is None else standby.solo(work) if is_alone else standby.watch(work)

    return guarded


def _check(label: str, function: Any, names: set[str]) -> None:
    if guesses.saves_while_others_wait(names):
        raise ShardingError(
            f"{label} saves on rank 0 while the other ranks wait at a barrier, but they hold most of the sharded "
            "model. Call save_checkpoint on every rank: only rank 0 writes, and the others wait for it."
        )
    if name := guesses.own_gradient_averaging(function):
        raise ShardingError(
            f"{label} averages gradients with {name}, which would mix the pieces of different ranks. A sharded "
            "model's gradients are averaged already: remove that call, or use mmcv's OptimizerHook."
        )
