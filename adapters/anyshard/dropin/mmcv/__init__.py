"""Sharded training for code bases on mmcv 1.x."""

from __future__ import annotations

import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from anyshard.errors import ShardingError
from anyshard.patching import Patches

if TYPE_CHECKING:
    from anyshard.dropin.mmcv.wrappers import FSDP2Wrapper, MMShardedModel

__all__ = ["FSDP2Wrapper", "MMShardedModel", "install", "uninstall"]

_REPLACEMENTS = Patches()


def install(**options: Any) -> None:
    """From now on, code that builds `MMDistributedDataParallel` gets a sharded model with these options.

    Call it before or after the code base is imported. A second call replaces the options.
    """
    from anyshard.dropin.mmcv import replacing, runners
    from anyshard.dropin.openmmlab.options import split_options

    split_options(options)
    _require_first_series()
    _REPLACEMENTS.undo()
    replacing.replace(_REPLACEMENTS, options)
    runners.support()


def uninstall() -> None:
    """Put mmcv back as it was. Stock runners are then wrong for the sharded models that still exist."""
    _REPLACEMENTS.undo()
    if runners := sys.modules.get(f"{__name__}.runners"):
        runners.PATCHES.undo()


def _is_second_series() -> bool:
    """Asks the files, since importing mmcv takes seconds."""
    spec = importlib.util.find_spec("mmcv")
    folders = spec.submodule_search_locations or () if spec else ()
    return bool(folders) and not any(Path(folder, "runner").is_dir() for folder in folders)


def _require_first_series() -> None:
    if _is_second_series():
        raise ShardingError(
            "This is mmcv 2.x, which has no runner: its code bases train with mmengine. Use anyshard.dropin.mmengine."
        )


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    _require_first_series()
    importlib.import_module("mmcv.parallel")  # first, since `install` imports our wrappers at that moment
    return getattr(importlib.import_module(f"{__name__}.wrappers"), name)


# For a config's custom_imports, which expects an import to fill the registry.
if "mmcv" in sys.modules and not _is_second_series():
    importlib.import_module(f"{__name__}.wrappers")
