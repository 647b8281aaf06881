"""torch's composable wrappers, `fully_shard` and `replicate`, note on each module that they have been applied."""

from __future__ import annotations

import sys

from torch import nn

from anyshard.versions.release import TORCH, private

_CONTRACT = "torch.distributed._composable.contract"
REPLICATE = "torch.distributed._composable.replicate"
#: The method of its state that first gets the module.
REPLICATE_STARTS_IN = "init" if TORCH >= (2, 2) else "mark_module"


def is_applied(name: str, module: nn.Module) -> bool:
    return _CONTRACT in sys.modules and name in vars(module).get(private(_CONTRACT, "REGISTRY_KEY"), ())


def note_applied(name: str, module: nn.Module) -> None:
    """The others then leave that module alone."""
    registry = vars(module).setdefault(private(_CONTRACT, "REGISTRY_KEY"), {})
    registry.setdefault(name, private(_CONTRACT, "RegistryItem")())
