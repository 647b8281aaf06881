"""One sharded model for fairscale FSDP, torch FSDP1 and torch FSDP2."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from anyshard.errors import ShardingError

if TYPE_CHECKING:
    from anyshard.config import ShardConfig
    from anyshard.model import ShardedModel, shard
    from anyshard.ranks.launch import init
    from anyshard.verification.api import verify

__version__ = "0.1.0"
__all__ = ["ShardConfig", "ShardedModel", "ShardingError", "init", "shard", "verify"]

# These import torch, which takes seconds, so they load on first use.
_HOMES = {
    "ShardConfig": "config",
    "ShardedModel": "model",
    "shard": "model",
    "init": "ranks.launch",
    "verify": "verification.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'anyshard' has no attribute {name!r}")
    return getattr(importlib.import_module(f"anyshard.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
