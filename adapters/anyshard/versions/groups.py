"""Process groups and device meshes."""

from __future__ import annotations

import importlib.util
import inspect
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.versions.release import TORCH, private


def default_store() -> Any:
    return private("torch.distributed.distributed_c10d", "_get_default_store")()


def global_ranks(group: Any) -> tuple[int, ...]:
    if group is dist.group.WORLD:
        return tuple(range(dist.get_world_size()))
    return tuple(dist.distributed_c10d.get_global_rank(group, rank) for rank in range(group.size()))


def group_of_mesh(mesh: Any) -> Any:
    group = private(mesh, "get_group", "get_dim_groups")()
    return group[0] if isinstance(group, list) else group


def split(group: Any, parts: Sequence[Sequence[int]]) -> Any:
    """Make a group of each part's ranks, and return the one that this rank is in."""
    options: dict[str, Any] = {"backend": dist.get_backend(group)}
    if group.size() < dist.get_world_size():
        if "use_local_synchronization" not in inspect.signature(dist.new_group).parameters:
            raise ShardingError(
                f"strategy='hybrid' within a given process group needs torch 2.1, and this is {torch.__version__}, "
                "where only all ranks together can make a group. Use strategy='full', or all ranks."
            )
        parts = [part for part in parts if dist.get_rank() in part]
        options["use_local_synchronization"] = True
    made = [(part, dist.new_group(list(part), **options)) for part in parts]
    return next(new for part, new in made if dist.get_rank() in part)


def needs_wider_reduction(dtype: torch.dtype, device: torch.device) -> bool:
    """Old gloo has no bfloat16."""
    return dtype == torch.bfloat16 and device.type == "cpu" and TORCH < (2, 4)


def all_reduce(tensor: torch.Tensor, op: Any, group: Any) -> None:
    sent = tensor.float() if needs_wider_reduction(tensor.dtype, tensor.device) else tensor
    dist.all_reduce(sent, op, group)
    if sent is not tensor:
        tensor.copy_(sent)


def has_device_mesh() -> bool:
    return importlib.util.find_spec("torch.distributed.device_mesh") is not None
