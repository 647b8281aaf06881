"""torch's NCCL groups, whose class is a new one from torch 2.15 on."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard.tracing import LOG
from anyshard.versions.release import TORCH, private

CAN_ABORT = TORCH >= (2, 6)
#: Given no device, a new group binds itself to that of LOCAL_RANK, or else to that of its rank.
_BINDS_ITSELF = hasattr(dist.distributed_c10d, "_nccl2_device")


def options_for(device: torch.device) -> dict[str, Any]:
    """For `init_process_group`. Binding changes how later groups are made, so we ask for it only where it must be."""
    return {"device_id": device} if _BINDS_ITSELF else {}


def bound_gpu(group: Any) -> torch.device | None:
    device: torch.device | None = getattr(group, "bound_device_id", None)
    return device if device is not None and device.type == "cuda" else None


def has_context(index: int) -> bool:
    """Whether this process has used that GPU. Asking for its properties is no use."""
    return bool(private(torch._C, "_cuda_hasPrimaryContext")(index))


def abort(backends: Sequence[Any]) -> None:
    """All at once, since one communicator's end may wait for another's kernel."""
    first, *others = backends
    if hasattr(first, "_group_start"):
        first._group_start()
        for backend in backends:
            _abort(backend)
        first._group_end()
        return
    for backend in others:
        threading.Thread(target=_abort, args=(backend,), name="anyshard-abort", daemon=True).start()
    _abort(first)


def _abort(backend: Any) -> None:
    try:
        backend.abort()
    except RuntimeError as error:  # the other groups' waits must still end
        LOG.error("anyshard: NCCL did not end its waits: %s", error)
