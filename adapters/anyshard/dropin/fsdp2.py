"""torch's FSDP2, on any backend. `FSDPModule` and the policies are torch's own."""

from typing import Any

from anyshard.errors import ShardingError
from anyshard.versions.fsdp2 import why_missing

if why_missing():
    raise ShardingError(f"anyshard.dropin.fsdp2 builds on torch's own names. {why_missing()}.")

from anyshard.dropin.pytorch.fully_shard import (
    API,
    INSTALLATION,
    fully_shard,
    register_fsdp_forward_method,
    share_comm_ctx,
)

install, uninstall = INSTALLATION.install, INSTALLATION.uninstall

__all__ = ["fully_shard", "install", "register_fsdp_forward_method", "share_comm_ctx", "uninstall"]


def __getattr__(name: str) -> Any:
    """So that one changed import line can bring the other names of torch's module along."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(API, name)
