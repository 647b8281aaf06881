"""With local parameters, has the ranks stand by for each other in every hook that is not the library's own."""

from __future__ import annotations

import functools
import inspect
import re
import threading
from typing import Any, Callable

import torch.distributed as dist

from anyshard import guesses
from anyshard.dropin.openmmlab.standby import Standby, stand_by_before
from anyshard.errors import ShardingError
from anyshard.patching import Patches

_START = "The start of the run"
_HOOK_COUNT, _IS_FITTED = "_anyshard_hook_count", "_anyshard_is_fitted"
# Within these, stock hooks use the weights on rank 0 alone.
_ALWAYS = ("_save_checkpoint", "_do_evaluate")
_STAGE = re.compile("_?(before|after)_")


class Guards:
    def __init__(self, find: Callable[[], Standby], package: str, base: Any, master_only: Any) -> None:
        self._find, self._package, self._base = find, package, base
        self._master_only = master_only(print).__code__

    def fit(self, runner: Any, stage: str, fit_hook: Callable[[Any, bool], None]) -> None:
        """Before each stage. It acts at the start of a run, and on new hooks. `fit_hook` hears if they are local."""
        marks = vars(runner)
        if (stage != "before_run" and len(runner.hooks) == marks.get(_HOOK_COUNT)) or Standby.acting:
            return
        marks[_HOOK_COUNT], standby = len(runner.hooks), self._find()
        new = [each for each in (runner, *runner.hooks) if _IS_FITTED not in vars(each)] if standby.states else []
        for each in new:
            vars(each)[_IS_FITTED] = True
        if not standby.local:
            for hook in new:
                fit_hook(hook, False)
            return
        _patch_barrier()
        roll_call = standby.states[0].topology.roll_call
        everyones = roll_call.exchange(_START, [type(each).__name__ for each in new])
        with roll_call.sharing_errors(_START):
            _ = standby.synchronizer  # so that a missing network shows before the first save
            for each in new:
                fit_hook(each, True)
                self._guard(each, each is not runner, all(type(each).__name__ in names for names in everyones))

    def _guard(self, owner: Any, is_hook: bool, is_everywhere: bool) -> None:
        cls = type(owner)
        bases = [base for base in cls.__mro__ if not guesses.is_defined_in(base, self._package, "builtins", "abc")]
        own = {name: each for base in reversed(bases) for name, each in vars(base).items() if inspect.isfunction(each)}
        for name, function in own.items():
            if averager := guesses.own_gradient_averaging(function):
                raise ShardingError(
                    f"{cls.__name__}.{name} averages gradients with {averager}, which would mix the pieces of "
                    "different ranks. They are averaged already: remove that call, or pass parameters='global'."
                )
        stages = filter(_STAGE.match, dir(self._base)) if own and is_hook else ()
        filled = {name for name in stages if getattr(cls, name) is not getattr(self._base, name)}
        watched = filled | {name for name in _ALWAYS if hasattr(cls, name)}
        for name in watched | own.keys():
            is_alone = self._is_master_only(getattr(cls, name))
            if is_alone or name in watched:
                ways = (
                    (Standby.read, Standby.watch) if is_everywhere else (Standby.without_others, Standby.on_some_ranks)
                )
                is_helper = name not in watched and not any(map(guesses.mentions_the_model, own.values()))
                setattr(
                    owner, name, self._guarded(getattr(owner, name), ways[not is_alone], is_helper, name == "after_run")
                )

    def _is_master_only(self, function: Any) -> bool:
        def is_it(each: Any) -> bool:
            return getattr(each, "__code__", None) is self._master_only

        return is_it(inspect.unwrap(function, stop=is_it))

    def _guarded(
        self, method: Callable[..., Any], way: Callable[..., Any], is_helper: bool, is_last: bool
    ) -> Callable[..., Any]:
        """Outside a hook, rank 0 may call a helper without the others."""
        thread = threading.get_ident()

        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> Any:
            work = functools.partial(method, *args, **kwargs)
            is_apart = threading.get_ident() != thread or (is_helper and not Standby.watching)
            if is_apart:
                return work()
            return self._find().patiently(way, work) if is_last else way(self._find(), work)

        return guarded


@functools.cache
def _patch_barrier() -> None:
    Patches().wrap(dist.distributed_c10d, "barrier", stand_by_before)
