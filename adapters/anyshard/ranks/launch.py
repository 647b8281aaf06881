"""Joins the job that a launcher has started, and picks this rank's device."""

from __future__ import annotations

import datetime
import os
from typing import Any

import torch
import torch.distributed as dist

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError


def init(device: str | torch.device | None = None, timeout: float | None = None) -> torch.device:
    """Join the launcher's process group, keep one that exists, or start a group of one.

    Returns this rank's device: a GPU if there is one, unless `device` says otherwise.
    `timeout` is the seconds that a new group's collectives wait.
    """
    wanted = ShardConfig(device=device).device
    if dist.is_initialized():
        return _device_of(dist.group.WORLD, wanted)
    chosen = wanted or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if chosen.type == "cuda":
        index = int(os.environ.get("LOCAL_RANK", 0)) if chosen.index is None else chosen.index
        if index >= torch.cuda.device_count():
            raise ShardingError(
                f"This rank needs GPU {index}, but the host has {torch.cuda.device_count()}. "
                "Start one rank per GPU, or call anyshard.init(device='cpu')."
            )
        chosen = torch.device("cuda", index)
        torch.cuda.set_device(chosen)
    options: dict[str, Any] = {} if timeout is None else {"timeout": datetime.timedelta(seconds=timeout)}
    if "RANK" not in os.environ or "WORLD_SIZE" not in os.environ:
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", os.environ.get("OMPI_COMM_WORLD_SIZE", 1))) > 1:
            raise ShardingError(
                "This is one of several tasks, but RANK and WORLD_SIZE are not set, so each would train alone. "
                "Launch with torchrun, or call torch.distributed.init_process_group first."
            )
        options.update(store=dist.HashStore(), rank=0, world_size=1)  # type: ignore[attr-defined]
    dist.init_process_group("nccl" if chosen.type == "cuda" else "gloo", **options)
    return chosen


def _device_of(group: Any, wanted: torch.device | None) -> torch.device:
    has_nccl = "nccl" in str(dist.get_backend(group)) or str(dist.get_backend(group)) == "undefined"
    device = wanted or torch.device("cuda" if has_nccl and torch.cuda.is_available() else "cpu")
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ShardingError(f"device='{device}' needs a GPU, and torch sees none. Pass device='cpu'.")
    if device.type == "cpu" and dist.get_backend(group) == "nccl":
        raise ShardingError("device='cpu' cannot use an NCCL process group. Call anyshard.init(device='cpu') first.")
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def find_device(config: ShardConfig, group: Any, module: torch.nn.Module) -> torch.device:
    wanted = config.device or next((p.device for p in module.parameters() if p.is_cuda), None)
    if wanted is None and config.mesh is not None:
        wanted = torch.device(config.mesh.device_type)
    device = _device_of(group, wanted)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # the backends create their streams on the current device
    return device
