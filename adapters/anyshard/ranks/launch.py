"""Joins the job that a launcher has started, and picks this rank's device."""

from __future__ import annotations

import datetime
import itertools
import os
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.versions import groups, nccl


class _TaskVariables(NamedTuple):
    """Where a launcher other than torchrun tells a process its place."""

    size: str
    rank: str
    local_rank: str


# mpirun comes first, since within a Slurm job it starts its own daemons with srun.
_TASK_VARIABLES = (
    _TaskVariables("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    _TaskVariables("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)


def init(device: str | torch.device | None = None, timeout: float | None = None) -> torch.device:
    """Join the launcher's process group, keep one that exists, or start a group of one.

    Returns this rank's device: a GPU if there is one, unless `device` says otherwise. That GPU becomes the current one.
    `timeout` is the seconds that a new group's collectives wait.
    """
    wanted = ShardConfig(device=device).device
    if dist.is_initialized():
        return _take_device(dist.group.WORLD, wanted)
    rank, size = _place_in_job()
    options: dict[str, Any] = {"rank": rank, "world_size": size}
    if timeout is not None:
        options["timeout"] = datetime.timedelta(seconds=timeout)
    if size == 1 and not _has_torchs_variables():
        options["store"] = dist.HashStore()  # type: ignore[attr-defined]
    chosen = wanted or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if chosen.type == "cpu":
        dist.init_process_group("gloo", **options)
        return chosen
    _require_gpu(chosen)
    if chosen.index is None:
        # Nobody has chosen GPU 0 just because it is the current one.
        chosen = torch.device("cuda", torch.cuda.current_device() or _gpu_for_new_group(rank, size))
    torch.cuda.set_device(chosen)
    dist.init_process_group("nccl", **options, **nccl.options_for(chosen))
    return chosen


def find_device(config: ShardConfig, group: Any, module: nn.Module) -> torch.device:
    for name, tensor in itertools.chain(module.named_parameters(), module.named_buffers()):
        if tensor.device.type not in ("cpu", "cuda", "meta"):
            raise _refuse_device(f"{name!r} is on {tensor.device}")
    wanted = config.device or gpu_of_module(module)
    if wanted is None and config.mesh is not None:
        if config.mesh.device_type not in ("cpu", "cuda"):
            raise _refuse_device(f"The mesh is on {config.mesh.device_type}")
        wanted = torch.device(config.mesh.device_type)
    return _take_device(group, wanted)


def gpu_of_module(module: nn.Module) -> torch.device | None:
    return next((parameter.device for parameter in module.parameters() if parameter.is_cuda), None)


def _refuse_device(finding: str) -> ShardingError:
    return ShardingError(
        f"{finding}, and anyshard runs only on CUDA GPUs and on the CPU. To train on the CPU, move it there first."
    )


def _has_torchs_variables() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _task_variables() -> _TaskVariables | None:
    return next((names for names in _TASK_VARIABLES if names.size in os.environ), None)


def _place_in_job() -> tuple[int, int]:
    """This process's rank, and the number of ranks."""
    if _has_torchs_variables():
        return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    names = _task_variables()
    if names is None or int(os.environ[names.size]) == 1:
        return 0, 1
    # Tasks may be unrelated jobs. A common address says that they are one, and we could only guess a free port.
    if "MASTER_ADDR" not in os.environ or "MASTER_PORT" not in os.environ:
        raise ShardingError(
            f"This is one of {os.environ[names.size]} tasks, and nothing says where they meet. Export MASTER_ADDR, "
            "the host of the first task, and MASTER_PORT, a free port there. Or launch with torchrun."
        )
    return int(os.environ[names.rank]), int(os.environ[names.size])


def _local_rank(rank: int, size: int) -> int:
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    names = _task_variables()
    if names is not None and int(os.environ[names.size]) == size:  # or else each task has started several ranks
        return int(os.environ.get(names.local_rank, rank))
    return rank


def _gpu_for_new_group(rank: int, size: int) -> int:
    local_rank, count = _local_rank(rank, size), torch.cuda.device_count()
    # Slurm or a wrapper script may show each rank only its own GPUs. torchrun shows all of them the same.
    may_see_only_its_own = count == 1 and "CUDA_VISIBLE_DEVICES" in os.environ
    if local_rank >= count and dist.is_torchelastic_launched() and not may_see_only_its_own:
        raise _refuse_index(local_rank)
    return local_rank % count


def _require_gpu(device: torch.device) -> None:
    if not torch.cuda.is_available():
        raise ShardingError(f"device='{device}' needs a GPU, and torch sees none. Pass device='cpu'.")
    if device.index is not None and device.index >= torch.cuda.device_count():
        raise _refuse_index(device.index)


def _refuse_index(index: int) -> ShardingError:
    return ShardingError(
        f"This rank needs GPU {index}, but torch sees {torch.cuda.device_count()}. "
        "Start one rank per GPU, or call anyshard.init(device='cpu')."
    )


def _take_device(group: Any, wanted: torch.device | None) -> torch.device:
    backends = groups.backend_names(group)
    has_nccl = "nccl" in backends.get("cuda", "") and torch.cuda.is_available()
    device = wanted or torch.device("cuda" if has_nccl else "cpu")
    if device.type == "cpu":
        if "cpu" not in backends:
            raise ShardingError(
                f"device='cpu' cannot use a process group of {dist.get_backend(group)}. "
                "Call anyshard.init(device='cpu') in place of init_process_group."
            )
        return device
    _require_gpu(device)
    bound = nccl.bound_gpu(group) if has_nccl else None
    if device.index is None:
        device = bound or torch.device("cuda", _gpu_for_existing_group())
    if bound is not None and device != bound:
        raise ShardingError(
            f"This rank is to run on {device}, but its process group is bound to {bound}. "
            f"Use {bound}, or pass device_id=torch.device('{device}') to init_process_group."
        )
    torch.cuda.set_device(device)  # the backends create their streams on the current device
    return device


def _gpu_for_existing_group() -> int:
    current = torch.cuda.current_device()
    if current != 0 or nccl.has_context(0):  # the script has chosen it, or the group may have used it
        return current
    return _local_rank(dist.get_rank(), dist.get_world_size()) % torch.cuda.device_count()
