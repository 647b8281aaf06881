"""Sharded training for code bases on mmcv 1.x."""

from __future__ import annotations

import importlib
import sys
from typing import TYPE_CHECKING, Any

from anyshard.dropin.mmcv.replacing import INSTALLATION
from anyshard.dropin.mmcv.series import is_second_series, require_first_series
from anyshard.dropin.openmmlab.options import refuse_local_parameters

if TYPE_CHECKING:
    from anyshard.dropin.mmcv.wrappers import FSDP2Wrapper, MMShardedModel

__all__ = ["FSDP2Wrapper", "MMShardedModel", "install", "uninstall"]

uninstall = INSTALLATION.uninstall


def install(backend: str = "auto", **options: Any) -> None:
    """From now on, code that builds `MMDistributedDataParallel` gets a sharded model with these options.

    Call it before or after the code base is imported. After `uninstall()`, stock runners are wrong for that model.
    """
    require_first_series()
    refuse_local_parameters(options.get("parameters"))
    INSTALLATION.install(backend, **options)


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_first_series()
    importlib.import_module("mmcv.parallel")  # first, since `install` imports our wrappers at that moment
    return getattr(importlib.import_module(f"{__name__}.wrappers"), name)


# For a config's custom_imports, which expects an import to fill the registry.
if "mmcv" in sys.modules and not is_second_series():
    importlib.import_module(f"{__name__}.wrappers")
