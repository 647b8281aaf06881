"""Finds the hooks that use the model on rank 0 alone, from the names in their code, and has the others stand by."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Collection, Iterator
from typing import Any, Callable

from anyshard.dropin.openmmlab.standby import Standby
from anyshard.errors import ShardingError

Finder = Callable[[], "Standby | None"]
Predicate = Callable[[type], bool]

_START = "The start of the run"
_HOOK_COUNT, _IS_GUARDED = "_anyshard_hook_count", "_anyshard_is_guarded"
_SAVES = frozenset(("save_checkpoint", "_save_checkpoint", "_save_ckpt"))
_READS = frozenset(("model", "optimizer", "optim_wrapper", "state_dict"))
_RANKS = frozenset(("rank", "get_rank", "get_dist_info", "is_main_process"))
_AVERAGES = frozenset(("allreduce_grads", "_allreduce_coalesced"))


def _names_in(code: types.CodeType) -> set[str]:
    return set(code.co_names).union(*(_names_in(inner) for inner in code.co_consts if inspect.iscode(inner)))


def _is_master_only(function: Any) -> bool:
    while hasattr(function, "__wrapped__"):
        code = getattr(function, "__code__", None)
        if code and code.co_name == "wrapper" and _RANKS & set(code.co_names) and "func" in code.co_freevars:
            return True
        function = function.__wrapped__
    return False


def _methods(owner: object, is_known: Predicate) -> Iterator[tuple[str, Any, set[str]]]:
    for cls in type(owner).__mro__:
        for name, function in () if is_known(cls) else vars(cls).items():
            if inspect.isfunction(function) and hasattr(inner := inspect.unwrap(function), "__code__"):
                yield name, function, _names_in(inner.__code__)


def fit_runner(runner: Any, stage: str, find: Finder, is_known: Predicate, fit_hook: Callable[[Any], bool]) -> None:
    """Before each stage. It acts at the start of a run and on new hooks. `fit_hook` returns what `guard` does."""
    marks = vars(runner)
    if (stage != "before_run" and len(runner.hooks) == marks.get(_HOOK_COUNT)) or Standby.acting():
        return
    marks[_HOOK_COUNT] = len(runner.hooks)
    if (standby := find()) is None:
        return
    roll_call = standby.holdings.roll_call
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
    own = {name for name, _, _ in methods} if mentioned & (_SAVES | _READS) else set()
    guarded = {name for name in always if hasattr(owner, name)}
    alone = {name for name in own | guarded if _is_master_only(getattr(type(owner), name))}
    if mentioned & (_SAVES | _RANKS) or alone & own:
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
    if names & _SAVES and "barrier" in names and names & _RANKS:
        raise ShardingError(
            f"{label} saves on rank 0 while the other ranks wait at a barrier, but they hold most of the sharded "
            "model. Call save_checkpoint on every rank: only rank 0 writes, and the others wait for it."
        )
    for name in names & _AVERAGES:
        called = inspect.unwrap(function).__globals__.get(name)
        if not hasattr(called, "__wrapped__"):  # mmcv's own is patched to leave pieces alone
            raise ShardingError(
                f"{label} averages gradients with {name}, which would mix the pieces of different ranks. A sharded "
                "model's gradients are averaged already: remove that call, or use mmcv's OptimizerHook."
            )
