"""mmcv's `EMAHook`, and the hooks modelled on it, keep each average as a buffer of the model named `ema_<weight>`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from anyshard.dropin.openmmlab.averages import keep_whole_in_state_dict
from anyshard.patching import Function
from anyshard.state import ShardedParam, ShardedState, find_param
from anyshard.tensors.tensor import GlobalTensor

_IS_SHARD = "_anyshard_is_shard"


def _by_buffer_name(sharded: ShardedState) -> dict[str, ShardedParam]:
    return {f"ema_{name.replace('.', '_')}": param for param in sharded.params for name in param.slot.names}


def expect(sharded: ShardedState) -> None:
    """Ahead of the hook, since that resumes as soon as it has made its buffers."""
    buffers = sharded.root._buffers
    params = {name: param for name, param in _by_buffer_name(sharded).items() if name not in buffers}

    def averages() -> dict[str, tuple[ShardedParam, Any]]:
        return {name: (params[name], buffer) for name, buffer in buffers.items() if name in params}

    keep_whole_in_state_dict(sharded, sharded.root, sharded.root, averages, "")


def fit(hook: Any, sharded: ShardedState) -> None:
    """After the hook's `before_run`. Some take their tensors from `state_dict()`, which gave them whole copies."""
    if not all(hasattr(hook, name) for name in ("param_ema_buffer", "model_parameters", "model_buffers")):
        return
    params, buffers = _by_buffer_name(sharded), sharded.root._buffers
    for name, buffer_name in hook.param_ema_buffer.items():
        param, buffer = params.get(buffer_name), buffers.get(buffer_name)
        if param is not None and buffer is not None:
            if hook.model_parameters[name] is not param.local:
                buffer = param.shaped(param.cut(buffer).to(param.shard.device, copy=True))
            hook.model_parameters[name] = param.local
            hook.model_buffers[buffer_name] = buffers[buffer_name] = buffer
            vars(buffer)[_IS_SHARD] = True


def average_replicas(stock: Function, params: Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> None:
    """In place of `allreduce_params` and `allreduce_grads`. Shards are skipped, and so are counters, which fail."""
    kept = [each for each in params if each.is_floating_point() and not _is_sharded(each)]
    stock(kept, *args, **kwargs)


def _is_sharded(tensor: torch.Tensor) -> bool:
    return bool(find_param(tensor)) or isinstance(tensor, GlobalTensor) or _IS_SHARD in vars(tensor)
