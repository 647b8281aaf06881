"""The options of the OpenMMLab wrappers: those of `ShardedModel` but local parameters, and `checkpoint_format`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshard.config import ShardConfig
from anyshard.dropin.installation import check_options
from anyshard.errors import ShardingError, brief, did_you_mean
from anyshard.state import ShardedState

_FORMATS = ("stock", "sharded")
_CHECKPOINT_FORMAT = "_openmmlab_checkpoint_format"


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


def check_installed_options(options: Mapping[str, Any]) -> None:
    check_options(split_options(options)[1])


def refuse_local_parameters(parameters: object) -> None:
    """`parameters` is the value of that option, if there is one."""
    if str(parameters).lower() == "local":
        raise ShardingError(
            "mmcv and mmengine cannot train a model with parameters='local': their hooks save, evaluate and average "
            "whole weights, often on rank 0 alone. Use MMShardedModel or install() without that option, and drop any "
            "sum of norms or sizes over the ranks. Checkpoints that were saved with local parameters still resume."
        )


def set_checkpoint_format(sharded: ShardedState, checkpoint_format: str) -> None:
    """On the state and not the wrapper, since a save may be given only the module within."""
    vars(sharded)[_CHECKPOINT_FORMAT] = checkpoint_format


def checkpoint_format_of(sharded: ShardedState) -> str:
    return str(vars(sharded).get(_CHECKPOINT_FORMAT, "stock"))
