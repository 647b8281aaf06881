"""Opens a checkpoint from its folder or any one of its files."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from anyshard.checkpoint.contents import Contents
from anyshard.checkpoint.manifest import MANIFEST
from anyshard.checkpoint.reader import read_native
from anyshard.errors import ShardingError
from torch import nn


@dataclasses.dataclass(frozen=True)
class Hints:
    """What the caller knows, for formats whose files do not say it."""

    #: The plain model's structure. Its weights may be on the meta device.
    model: nn.Module | None = None
    #: What the `units` option takes.
    units: object = None
    #: For each optimizer that is wanted, the names in each of its groups.
    groups: Mapping[str, list[list[str]]] | None = None
    weights_only: bool = False


def open_checkpoint(path: Path, hints: Hints) -> Contents:
    folder = path.parent if path.is_file() else path
    if not (folder / MANIFEST).is_file():
        state = "holds no checkpoint" if path.exists() else "does not exist"
        raise ShardingError(f"{str(path)!r} {state}. Pass the folder that was given to save().")
    return read_native(folder)
