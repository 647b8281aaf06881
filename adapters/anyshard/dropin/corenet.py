"""CoreNet's FSDP wrapper, on any backend."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import BackwardPrefetch, ShardingStrategy

from anyshard.checkpoint.live import by_key, groups_of, named_state_dict
from anyshard.config import ShardConfig
from anyshard.errors import ShardingError, some_of
from anyshard.model import ShardedModel
from anyshard.state import ShardedState, local_state_dict, sharded_state_of

__all__ = [
    "FSDP_BACKWARD_PREFETCH",
    "FSDP_DATATYPE_CONVERSION",
    "FSDP_SHARDING_STRATEGY_MAP",
    "FullyShardedDataParallelWrapper",
    "get_fsdp_model_optimizer_state_dict_on_rank0",
    "load_fsdp_model_optimizer_state_dict",
]

FSDP_SHARDING_STRATEGY_MAP = {
    flag: ShardingStrategy[name]
    for flag, name in (("full_shard", "FULL_SHARD"), ("no_shard", "NO_SHARD"), ("grad_op_shard", "SHARD_GRAD_OP"))
}
FSDP_DATATYPE_CONVERSION = {name: getattr(torch, name) for name in ("float16", "float32", "bfloat16")}
FSDP_BACKWARD_PREFETCH = {flag: BackwardPrefetch[f"BACKWARD_{flag.upper()}"] for flag in ("pre", "post")}
_LOAD = "load_fsdp_model_optimizer_state_dict()"


class FullyShardedDataParallelWrapper(ShardedModel):
    """Reads the `--fsdp.*` flags from `opts`. The units come from the model's `get_fsdp_wrap_policy()`."""

    def __init__(self, opts: argparse.Namespace, model: nn.Module, **options: Any) -> None:
        super().__init__(model, ShardConfig.from_args(opts, **options))

    @classmethod
    def add_arguments(cls, parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        # CoreNet asks every registered class, and a subclass must not add the flags again.
        return ShardConfig.add_arguments(parser) if cls is FullyShardedDataParallelWrapper else parser


def get_fsdp_model_optimizer_state_dict_on_rank0(
    model: ShardedModel, optimizer: Any
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Both states, whole and by name, on rank 0's CPU. Call it on all ranks; the others get empty dicts."""
    optimizer_state = named_state_dict(
        sharded_state_of(model), optimizer, "get_fsdp_model_optimizer_state_dict_on_rank0()"
    )
    return model.state_dict(rank0_only=True), optimizer_state or {}


def load_fsdp_model_optimizer_state_dict(
    model: ShardedModel, optimizer: Any, model_state: Mapping[str, Any], optimizer_state: Mapping[str, Any]
) -> None:
    """Loads what the function above gave. Call it on all ranks; only rank 0 needs the states."""
    sharded = sharded_state_of(model)
    saved_groups = _from_first(sharded, (optimizer_state or {}).get("param_groups", []))
    with sharded.topology.roll_call.together(_LOAD):
        by_key(optimizer)
        members = groups_of(sharded, optimizer)
        groups = [(_saved_group(saved_groups, [param.name for param in params]), params) for params in members]
    states = (optimizer_state or {}).get("state", {})
    local = local_state_dict(groups, lambda param: _from_first(sharded, states.get(param.name)))
    model.load_state_dict(model_state)
    optimizer.load_state_dict(local)


def _saved_group(saved_groups: list[dict[str, Any]], members: list[str]) -> dict[str, Any]:
    for group in saved_groups:
        if set(group["params"]) == set(members):
            return group
    raise ShardingError(
        f"Rank 0's optimizer state has no group of {some_of(members)}. Pass the state that is keyed by name, and "
        "build the same groups as when it was saved."
    )


def _from_first(sharded: ShardedState, value: Any) -> Any:
    team, box = sharded.topology.everyone, [value]
    if team.size > 1:
        dist.broadcast_object_list(box, team.ranks[0], group=team.group)
    return box[0]
