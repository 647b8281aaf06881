"""DINOv2's `dinov2.fsdp`, on any backend."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from anyshard.dropin.dinov2.wrapper import (
    free_if_fsdp,
    get_fsdp_modules,
    get_fsdp_wrapper,
    is_fsdp,
    is_sharded_fsdp,
    rankstr,
    reshard_fsdp_model,
)
from anyshard.dropin.loss_scaling import ShardedGradScaler

if TYPE_CHECKING:
    from anyshard.dropin.dinov2.checkpointer import FSDPCheckpointer

__all__ = [
    "FSDPCheckpointer",
    "ShardedGradScaler",
    "free_if_fsdp",
    "get_fsdp_modules",
    "get_fsdp_wrapper",
    "is_fsdp",
    "is_sharded_fsdp",
    "rankstr",
    "reshard_fsdp_model",
]


def __getattr__(name: str) -> Any:
    if name != "FSDPCheckpointer":  # only that needs fvcore
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.checkpointer").FSDPCheckpointer
