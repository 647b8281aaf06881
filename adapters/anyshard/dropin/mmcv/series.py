"""Tells mmcv 1.x from 2.x by its files, since importing it takes seconds."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from anyshard.errors import ShardingError


def is_second_series() -> bool:
    spec = importlib.util.find_spec("mmcv")
    if spec is None or not spec.submodule_search_locations:
        return False
    return not any(Path(folder, "runner").is_dir() for folder in spec.submodule_search_locations)


def require_first_series() -> None:
    if is_second_series():
        raise ShardingError(
            "This is mmcv 2.x, which has no runner: its code bases train with mmengine. Use anyshard.dropin.mmengine."
        )
