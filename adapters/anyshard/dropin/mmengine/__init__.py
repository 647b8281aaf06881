"""Sharded training for code bases on mmengine, which includes those on mmcv 2.x."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from anyshard.patching import Patches

if TYPE_CHECKING:
    from anyshard.dropin.mmengine.wrappers import MMShardedModel

__all__ = ["MMShardedModel", "install", "uninstall"]

_REPLACEMENTS = Patches()


def install(**options: Any) -> None:
    """From now on, a distributed `Runner` shards its model with these options, in place of replicating it.

    Call it before or after the code base is imported. A second call replaces the options.
    """
    from anyshard.dropin.mmengine import replacing, runners
    from anyshard.dropin.openmmlab.options import split_options

    split_options(options)
    _REPLACEMENTS.undo()
    replacing.replace(_REPLACEMENTS, options)
    runners.support()


def uninstall() -> None:
    """Put mmengine back as it was. Its `Runner` is then wrong for the sharded models that still exist."""
    _REPLACEMENTS.undo()
    if runners := sys.modules.get(f"{__name__}.runners"):
        runners.PATCHES.undo()


def __getattr__(name: str) -> Any:
    if name != "MMShardedModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    importlib.import_module("mmengine.model")  # first, since `install` imports our wrappers at that moment
    return importlib.import_module(f"{__name__}.wrappers").MMShardedModel


# For a config's custom_imports, which expects an import to fill the registry.
if "mmengine" in sys.modules:
    importlib.import_module(f"{__name__}.wrappers")
