"""mmengine's `EMAHook` copies the model. It gets a plain module over this rank's shards, so the copy is sharded too."""

from __future__ import annotations

import inspect
from typing import Any, Callable, NoReturn

import torch
from torch import nn

from anyshard.dropin.openmmlab.averages import keep_whole_in_state_dict
from anyshard.dropin.openmmlab.extras import extras_of
from anyshard.errors import ShardingError
from anyshard.state import ShardedParam, find_param, sharded_states_in


def start_averaging(hook: Any, before_run: Callable[[Any], None], runner: Any) -> None:
    from mmengine.model import is_model_wrapper

    model = runner.model
    params: dict[str, ShardedParam] = {}
    runner.model = _over_shards(model.module if is_model_wrapper(model) else model, "", params, {})
    try:
        before_run(runner)
    finally:
        runner.model = model
    average = hook.ema_model.module

    def averages() -> dict[str, tuple[ShardedParam, torch.Tensor]]:
        return {name: (param, average.get_parameter(name)) for name, param in params.items()}

    sharded = sharded_states_in(model)[0]
    if earlier := vars(hook).get("_anyshard_averages"):  # each run makes a new average
        extras_of(sharded).averages.remove(earlier)
    hook._anyshard_averages = averages
    keep_whole_in_state_dict(sharded, hook.ema_model, average, averages, "module.")


def _over_shards(module: Any, prefix: str, params: dict[str, ShardedParam], aliases: dict[Any, Any]) -> Any:
    """It shares all memory with `module`, and has none of our hooks."""
    view = object.__new__(type(module))
    # Our stand-ins for its methods are functions in the instance. A copy would share them, and so act on the model.
    stand_ins = {
        name for name, value in vars(module).items() if inspect.isfunction(value) and hasattr(type(module), name)
    }
    attributes = {name: value for name, value in vars(module).items() if name not in stand_ins}
    blank = vars(nn.Module())
    vars(view).update(attributes, forward=_refuse_call, _parameters={})
    vars(view).update({name: blank[name] for name in ("_state_dict_hooks", "_load_state_dict_pre_hooks")})
    for name, local in dict.items(module._parameters):
        if param := find_param(local):
            params[prefix + name] = param
            aliases.setdefault(local, nn.Parameter(local.data, local.requires_grad))
        view._parameters[name] = aliases.get(local, local)
    vars(view)["_modules"] = {
        name: child if child is None else _over_shards(child, f"{prefix}{name}.", params, aliases)
        for name, child in module._modules.items()
    }
    return view


def _refuse_call(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardingError(
        "The EMA hook's copy of a sharded model holds pieces, and cannot run. Swap its weights into runner.model with "
        "the hook's _swap_ema_parameters(), as validation does."
    )
