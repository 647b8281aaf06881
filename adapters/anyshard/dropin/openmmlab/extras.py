"""What the drop-ins keep about each sharded model."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError, brief, did_you_mean
from anyshard.state import Averages, ShardedState

_FORMATS = ("stock", "sharded")


@dataclasses.dataclass
class Extras:
    checkpoint_format: str = "stock"
    averages: list[Averages] = dataclasses.field(default_factory=list)


def extras_of(sharded: ShardedState) -> Extras:
    return vars(sharded).setdefault("_openmmlab", Extras())  # type: ignore[no-any-return]


def split_options(options: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """Checks them, and gives the checkpoint format apart from the options of `ShardedModel`."""
    rest = dict(options)
    spelled = rest.pop("checkpoint_format", "stock")
    if str(spelled).lower() not in _FORMATS:
        raise ShardingError(
            f"checkpoint_format={brief(spelled)} is not valid: it must be 'stock' or 'sharded'."
            + did_you_mean(spelled, _FORMATS)
        )
    ShardConfig(**rest)
    return spelled.lower(), rest
