"""Puts the ranks of one host on its GPUs, several to a GPU if there are too few. That checks results, not speed."""

from __future__ import annotations

import os

import torch

from anyshard.errors import ShardingError

#: NCCL refuses two ranks whose GPU and host are both the same, so each rank poses as a host of its own. These keep the
#: traffic between such hosts on loopback sockets.
_ONE_MACHINE = {"NCCL_NET": "Socket", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "NCCL_MNNVL_ENABLE": "0"}


def is_shared(ranks: int) -> bool:
    return 0 < torch.cuda.device_count() < ranks


def is_simulated() -> bool:
    """Only a simulator can give a GPU to a build of torch that has no code for one."""
    return torch.cuda.is_available() and torch.version.cuda is None and torch.version.hip is None


def gpu_of(rank: int) -> torch.device:
    """In turn, which is also where torch's barrier looks for a rank."""
    if not torch.cuda.device_count():
        raise ShardingError("A CUDA rank needs a GPU, and torch sees none. Use --device cpu, or device='cpu'.")
    return torch.device("cuda", rank % torch.cuda.device_count())


def take_gpu(rank: int, ranks: int) -> torch.device:
    """Make this rank's GPU the current one. Call it before the first process group: NCCL reads its settings once."""
    device = gpu_of(rank)
    if is_shared(ranks):
        os.environ.update(_ONE_MACHINE, NCCL_HOSTID=f"anyshard-rank{rank}")
    torch.cuda.set_device(device)
    return device
