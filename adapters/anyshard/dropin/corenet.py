"""CoreNet's FSDP wrapper, on any backend."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import nn

from anyshard.checkpoint.live import by_key, group_names
from anyshard.config import ShardConfig
from anyshard.dropin.optimizer_state import cut_state, gather_state
from anyshard.errors import ShardingError, some_of
from anyshard.model import ShardedModel
from anyshard.runtime.engine import Engine

__all__ = [
    "FullyShardedDataParallelWrapper",
    "get_fsdp_model_optimizer_state_dict_on_rank0",
    "load_fsdp_model_optimizer_state_dict",
]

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
    optimizer_state = gather_state(model._engine, optimizer, "get_fsdp_model_optimizer_state_dict_on_rank0()")
    return model.state_dict(rank0_only=True), optimizer_state or {}


def load_fsdp_model_optimizer_state_dict(
    model: ShardedModel, optimizer: Any, model_state: Mapping[str, Any], optimizer_state: Mapping[str, Any]
) -> None:
    """Loads what the function above gave. Call it on all ranks; only rank 0 needs the states."""
    engine = model._engine
    saved_groups = _from_first(engine, (optimizer_state or {}).get("param_groups", []))
    with engine.topology.roll_call.together(_LOAD):
        by_key(optimizer)
        names = group_names(engine, optimizer)
        settings = [_saved_group(saved_groups, members) for members in names]
    weights = {weight.name: weight for weight in engine.weights}
    state, groups, count = {}, [], 0
    for members, saved in zip(names, settings):
        groups.append({**saved, "params": list(range(count, count + len(members)))})
        for index, name in enumerate(members, count):
            whole = _from_first(engine, (optimizer_state or {}).get("state", {}).get(name))
            if whole and weights[name].range.numel():
                state[index] = cut_state(weights[name], whole)
        count += len(members)
    model.load_state_dict(model_state)
    optimizer.load_state_dict({"state": state, "param_groups": groups})


def _saved_group(saved_groups: list[dict[str, Any]], members: list[str]) -> dict[str, Any]:
    for group in saved_groups:
        if set(group["params"]) == set(members):
            return group
    raise ShardingError(
        f"Rank 0's optimizer state has no group of {some_of(members)}. Pass the state that is keyed by name, and "
        "build the same groups as when it was saved."
    )


def _from_first(engine: Engine, value: Any) -> Any:
    team, box = engine.topology.everyone, [value]
    if team.size > 1:
        dist.broadcast_object_list(box, team.ranks[0], group=team.group)
    return box[0]
