"""Batch norms keep their precision, but a script may cast their statistics, as the originals' kernels can need."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn
from torch.nn.modules.batchnorm import _NormBase


def follow_statistics(root: nn.Module) -> None:
    """Before sharding. From then on each norm computes with weights in the dtype of its running statistics."""
    for module in root.modules():
        if isinstance(module, _NormBase) and module.affine and module.track_running_stats:
            vars(module)["forward"] = functools.update_wrapper(
                functools.partial(_forward, module, module.forward), module.forward, updated=()
            )


def _forward(module: _NormBase, forward: Any, *args: Any, **kwargs: Any) -> Any:
    statistics, weight, table = module.running_mean, module.weight, module._parameters
    if statistics is None or weight is None or statistics.dtype == weight.dtype:
        return forward(*args, **kwargs)
    vars(module)["_parameters"] = {name: _cast(table[name], statistics.dtype) for name in table}
    try:
        return forward(*args, **kwargs)
    finally:
        vars(module)["_parameters"] = table


def _cast(weight: torch.Tensor | None, dtype: torch.dtype) -> torch.Tensor | None:
    return None if weight is None else weight.to(dtype)
