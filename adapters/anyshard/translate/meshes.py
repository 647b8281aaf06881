"""The device meshes of FSDP1 and FSDP2."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.versions.groups import global_ranks, group_of_mesh, of_ranks


def options_for_mesh(mesh: Any) -> dict[str, Any]:
    """Two axes mean (replicate, shard)."""
    if getattr(mesh, "ndim", 1) == 1:
        return {"mesh": mesh}
    ranks = mesh.mesh.flatten().tolist()
    if mesh.ndim != 2 or ranks != sorted(ranks):
        raise ShardingError(
            f"{mesh!r} is not two axes with their ranks in order. Pass one axis that spans the data-parallel ranks as "
            "mesh, with strategy='hybrid' and shard_size."
        )
    group = of_ranks(tuple(ranks), group_of_mesh(mesh, axis=1), torch.device(mesh.device_type))
    return {"strategy": "hybrid", "shard_size": mesh.size(1), "device": mesh.device_type, "process_group": group}


def options_for_groups(shard: Any, replicas: Any) -> dict[str, Any]:
    """FSDP1's pair of process groups."""
    size = shard.size()
    first = dist.get_rank() // size * size
    if size * replicas.size() != dist.get_world_size() or global_ranks(shard) != tuple(range(first, first + size)):
        raise ShardingError(
            "process_group is a pair of groups, which must span all ranks and shard over neighbours. Pass the group "
            "of all their ranks, and shard_size."
        )
    return {"strategy": "hybrid", "shard_size": size}
