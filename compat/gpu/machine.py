"""Adds the GPU and the versions to the result file. It is a process of its own, since a faulty driver can hang it."""

from __future__ import annotations

import platform
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from anyshard.ranks import shared_gpu
from compat.gpu import journal


def main(path: Path) -> None:
    if not (torch.cuda.is_available() and dist.is_nccl_available()):
        sys.exit(f"torch {torch.__version__} sees no GPU with NCCL. Without one, run `make gpu-check-simulated`.")
    is_simulated = shared_gpu.is_simulated()
    journal.append(
        path,
        "machine",
        torch=torch.__version__,
        python=platform.python_version(),
        simulated=is_simulated,
        gpu=torch.cuda.get_device_name(),
        gpus=torch.cuda.device_count(),
        free_bytes=None if is_simulated else torch.cuda.mem_get_info()[0],
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
