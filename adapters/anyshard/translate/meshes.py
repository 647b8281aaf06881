"""The device meshes of FSDP1 and FSDP2."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from anyshard.errors import ShardingError


def options_for_mesh(mesh: Any) -> dict[str, Any]:
    """Two axes mean (replicate, shard)."""
    if getattr(mesh, "ndim", 1) == 1:
        return {"mesh": mesh}
    if mesh.ndim != 2 or mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise ShardingError(
            f"{mesh!r} is not two axes over all ranks in order. Pass one axis that spans the data-parallel ranks as "
            "mesh, with strategy='hybrid' and shard_size."
        )
    return {"strategy": "hybrid", "shard_size": mesh.size(1), "device": mesh.device_type}
