"""mmcv's `EMAHook`, and the hooks modelled on it, keep each average as a buffer of the model named `ema_<weight>`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from anyshard.dropin.openmmlab.patches import Function
from anyshard.dropin.openmmlab.shadows import keep_whole_in_state_dict
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight, find_weight

_IS_PIECE = "_anyshard_is_piece"


def _by_buffer_name(engine: Engine) -> dict[str, Weight]:
    return {f"ema_{name.replace('.', '_')}": weight for weight in engine.weights for name in weight.slot.names}


def expect(engine: Engine) -> None:
    """Ahead of the hook, since that resumes as soon as it has made its buffers."""
    buffers = engine.root._buffers
    weights = {name: weight for name, weight in _by_buffer_name(engine).items() if name not in buffers}

    def shadows() -> dict[str, tuple[Weight, Any]]:
        return {name: (weights[name], buffer) for name, buffer in buffers.items() if name in weights}

    keep_whole_in_state_dict(engine, engine.root, engine.root, shadows, "")


def fit(hook: Any, engine: Engine) -> None:
    """After the hook's `before_run`. Some take their tensors from `state_dict()`, which gave them whole copies."""
    if not all(hasattr(hook, name) for name in ("param_ema_buffer", "model_parameters", "model_buffers")):
        return
    weights, buffers = _by_buffer_name(engine), engine.root._buffers
    for name, buffer_name in hook.param_ema_buffer.items():
        weight, buffer = weights.get(buffer_name), buffers.get(buffer_name)
        if weight is not None and buffer is not None:
            if hook.model_parameters[name] is not weight.piece:
                buffer = weight.cut_state({"average": buffer})["average"]
            hook.model_parameters[name] = weight.piece
            hook.model_buffers[buffer_name] = buffers[buffer_name] = buffer
            vars(buffer)[_IS_PIECE] = True


def average_replicas(stock: Function, params: Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> None:
    """In place of `allreduce_params` and `allreduce_grads`. Pieces are skipped, and so are counters, which fail."""
    kept = [each for each in params if each.is_floating_point() and not (find_weight(each) or _IS_PIECE in vars(each))]
    stock(kept, *args, **kwargs)
