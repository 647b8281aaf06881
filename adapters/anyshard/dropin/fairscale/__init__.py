"""fairscale's FullyShardedDataParallel and its companions, on any backend."""

from anyshard.dropin.fairscale.activations import checkpoint_wrapper
from anyshard.dropin.fairscale.import_paths import INSTALLATION
from anyshard.dropin.fairscale.wrapper import FullyShardedDataParallel, TrainingState
from anyshard.dropin.fairscale.wrapping import (
    auto_wrap,
    auto_wrap_bn,
    config_auto_wrap_policy,
    default_auto_wrap_policy,
    enable_wrap,
    wrap,
)
from anyshard.dropin.loss_scaling import ShardedGradScaler

install, uninstall = INSTALLATION.install, INSTALLATION.uninstall

__all__ = [
    "FullyShardedDataParallel",
    "ShardedGradScaler",
    "TrainingState",
    "auto_wrap",
    "auto_wrap_bn",
    "checkpoint_wrapper",
    "config_auto_wrap_policy",
    "default_auto_wrap_policy",
    "enable_wrap",
    "install",
    "uninstall",
    "wrap",
]
