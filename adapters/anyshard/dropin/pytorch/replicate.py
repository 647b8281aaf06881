"""torch's `replicate()`. It hands DDP a bare list of parameters, in which no units can be found."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from anyshard.patching import Function, Patches
from anyshard.plan.ignored import ignore, ignored_names
from anyshard.state import parameters_of, sharded_states_in
from anyshard.versions import composable
from anyshard.versions.release import TORCH, private
from anyshard.versions.transforms import outside_compiler, skip_frame

#: On the list: the module that `replicate()` was given.
_LISTED_FROM = "_anyshard_listed_from"


def is_replicates(module: object) -> bool:
    return _LISTED_FROM in getattr(module, "__dict__", ())


def module_to_shard(wrapped: nn.Module) -> nn.Module:
    """For DDP's module. The parameters that `replicate()` has left out are ignored from now on."""
    if not is_replicates(wrapped):
        return wrapped
    module: nn.Module = vars(wrapped)[_LISTED_FROM]
    is_outermost = not any(composable.is_applied("fully_shard", each) for each in module.modules())
    if ignored_names(module) or sharded_states_in(module) or not is_outermost:  # DDP's list does not count here
        return wrapped
    ignore(set(parameters_of(module).values()) - set(wrapped.parameters()))
    return module


def _start(stock: Function, state: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    vars(private(state, "_param_list"))[_LISTED_FROM] = module
    stock(state, module, *args, **kwargs)


@outside_compiler
def _start_if_waiting(api: Any, module: nn.Module) -> None:
    state = api.replicate.state(module)
    if not private(state, "has_initialized"):
        state.lazy_init()


def patch(patches: Patches, api: Any) -> None:
    if TORCH < (2, 1):
        return
    patches.wrap(private(api, "_ReplicateState"), composable.REPLICATE_STARTS_IN, _start)
    if hasattr(api._ReplicateState, "lazy_init"):
        start = functools.partial(_start_if_waiting, api)

        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            """torch starts in a hook, by when this call has looked up the forward that sharding replaces."""
            start(module)
            return super(api.DDP, module).__call__(*args, **kwargs)

        patches.set(private(api, "DDP"), "__call__", skip_frame(call))
