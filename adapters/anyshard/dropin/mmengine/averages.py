"""mmengine's `EMAHook` copies the model. It gets a plain module over this rank's pieces, so the copy is sharded too."""

from __future__ import annotations

import inspect
from typing import Any, Callable, NoReturn

import torch
from torch import nn

from anyshard.dropin.openmmlab.extras import engines_of, extras_of
from anyshard.dropin.openmmlab.shadows import keep_whole_in_state_dict
from anyshard.errors import ShardingError
from anyshard.runtime.pieces import Weight, find_weight


def start_averaging(hook: Any, before_run: Callable[[Any], None], runner: Any) -> None:
    from mmengine.model import is_model_wrapper

    model = runner.model
    weights: dict[str, Weight] = {}
    runner.model = _over_pieces(model.module if is_model_wrapper(model) else model, "", weights, {})
    try:
        before_run(runner)
    finally:
        runner.model = model
    average = hook.ema_model.module

    def shadows() -> dict[str, tuple[Weight, torch.Tensor]]:
        return {name: (weight, average.get_parameter(name)) for name, weight in weights.items()}

    engine = engines_of(model)[0]
    if earlier := vars(hook).get("_anyshard_shadows"):  # each run makes a new average
        extras_of(engine).shadows.remove(earlier)
    hook._anyshard_shadows = shadows
    keep_whole_in_state_dict(engine, hook.ema_model, average, shadows, "module.")


def _over_pieces(module: Any, prefix: str, weights: dict[str, Weight], aliases: dict[Any, Any]) -> Any:
    """It shares all memory with `module`, and has none of our hooks."""
    view = object.__new__(type(module))
    # Our stand-ins for its methods are functions in the instance. A copy would share them, and so act on the model.
    entries = {
        name for name, value in vars(module).items() if inspect.isfunction(value) and hasattr(type(module), name)
    }
    attributes = {name: value for name, value in vars(module).items() if name not in entries}
    blank = vars(nn.Module())
    vars(view).update(attributes, forward=_refuse_call, _parameters={})
    vars(view).update({name: blank[name] for name in ("_state_dict_hooks", "_load_state_dict_pre_hooks")})
    for name, piece in dict.items(module._parameters):
        if weight := find_weight(piece):
            weights[prefix + name] = weight
            aliases.setdefault(piece, nn.Parameter(piece.data, piece.requires_grad))
        view._parameters[name] = aliases.get(piece, piece)
    vars(view)["_modules"] = {
        name: child if child is None else _over_pieces(child, f"{prefix}{name}.", weights, aliases)
        for name, child in module._modules.items()
    }
    return view


def _refuse_call(*args: Any, **kwargs: Any) -> NoReturn:
    raise ShardingError(
        "The EMA hook's copy of a sharded model holds pieces, and cannot run. Swap its weights into runner.model with "
        "the hook's _swap_ema_parameters(), as validation does."
    )
