"""torch's FSDP1, on any backend. Policies, configs and `ShardedGradScaler` are torch's own."""

from typing import Any

from torch.distributed import fsdp

from anyshard.dropin.pytorch.fully_sharded import INSTALLATION, FullyShardedDataParallel

install, uninstall = INSTALLATION.install, INSTALLATION.uninstall

__all__ = ["FullyShardedDataParallel", "install", "uninstall"]


def __getattr__(name: str) -> Any:
    """So that one changed import line can bring the other names of `torch.distributed.fsdp` along."""
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(fsdp, name)
