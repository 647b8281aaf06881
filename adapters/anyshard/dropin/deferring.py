"""Scripts call `model.to(device)` before they wrap. Under `anyshard run`, that move can wait."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.plan.layout import item_size
from anyshard.state import can_defer, defer
from anyshard.tracing import LOG
from anyshard.versions.subclasses import can_refuse_memory


def _defer_parameters(module: nn.Module, device: Any, dtype: torch.dtype | None, is_asked: bool) -> None:
    waiting = [parameter for parameter in module.parameters() if can_defer(parameter)]
    if not waiting or (device := torch.empty(0, device=device).device).type == "cpu":  # it stands in for a GPU
        return
    size = sum(
        each.numel() * item_size(dtype if each.is_floating_point() and dtype else each.dtype) for each in waiting
    )
    if not can_refuse_memory():  # code that gets past a parameter's class would end the process
        if is_asked:
            raise ShardingError(
                f"torch {torch.__version__} cannot guard a parameter whose move waits. Drop --defer-to-device, and "
                "wrap the model before it is moved, or upgrade torch."
            )
    elif is_asked or size > _room_on(device):
        LOG.info("%s stays on the host until it is wrapped or used.", type(module).__name__)
        for parameter in waiting:
            defer(parameter, device)


def _room_on(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def _to(is_asked: bool, stock: Function, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
    if device is not None and device.type == "cuda":
        _defer_parameters(module, device, dtype, is_asked)
    return stock(module, *args, **kwargs)


def _cuda(is_asked: bool, stock: Function, module: nn.Module, device: Any = None) -> Any:
    _defer_parameters(module, torch.empty(0).cuda(device).device, None, is_asked)
    return stock(module, device)


def defer_moves(is_asked: bool) -> Patches:
    """Unless it `is_asked` for, only for weights that could not fit."""
    patches = Patches()
    patches.wrap(nn.Module, "to", functools.partial(_to, is_asked))
    patches.wrap(nn.Module, "cuda", functools.partial(_cuda, is_asked))
    return patches
