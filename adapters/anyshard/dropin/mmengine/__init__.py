"""Sharded training for code bases on mmengine, which includes those on mmcv 2.x."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from anyshard.dropin.mmengine.replacing import INSTALLATION
from anyshard.dropin.openmmlab.options import refuse_local_parameters

if TYPE_CHECKING:
    from anyshard.dropin.mmengine.wrappers import MMShardedModel

__all__ = ["MMShardedModel", "install", "uninstall"]

uninstall = INSTALLATION.uninstall


def install(backend: str = "auto", **options: Any) -> None:
    """From now on, a distributed `Runner` shards its model with these options, in place of replicating it.

    Call it before or after the code base is imported. After `uninstall()`, the `Runner` is wrong for that model.
    """
    refuse_local_parameters(options.get("parameters"))
    INSTALLATION.install(backend, **options)


def __getattr__(name: str) -> Any:
    if name != "MMShardedModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("mmengine.model")  # first, since `install` imports our wrappers at that moment
    return importlib.import_module(f"{__name__}.wrappers").MMShardedModel


# For a config's custom_imports, which expects an import to fill the registry.
if "mmengine" in sys.modules:
    importlib.import_module(f"{__name__}.wrappers")
