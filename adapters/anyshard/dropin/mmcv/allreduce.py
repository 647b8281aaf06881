"""mmcv's `allreduce_params` and `allreduce_grads`, for models of which only some tensors are replicated."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from anyshard.patching import Function
from anyshard.state import find_param
from anyshard.tensors.tensor import GlobalTensor


def average_replicas(stock: Function, params: Iterable[torch.Tensor], *args: Any, **kwargs: Any) -> None:
    """Skips what has one value on all ranks already, and counters, on which the stock function fails."""
    replicas = [each for each in params if each.is_floating_point() and not _is_sharded(each)]
    stock(replicas, *args, **kwargs)


def _is_sharded(tensor: torch.Tensor) -> bool:
    return find_param(tensor) is not None or isinstance(tensor, GlobalTensor)
