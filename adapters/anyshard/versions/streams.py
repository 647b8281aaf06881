"""What we need of CUDA's streams beyond torch's pools."""

from __future__ import annotations

import ctypes

import torch

from anyshard.errors import ShardingError

#: CU_STREAM_NON_BLOCKING. The streams that torch's `cudart()` makes lack it, and so wait for the default stream.
_NON_BLOCKING = 1


def unshared_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that nobody else has. `torch.cuda.Stream()` deals 32 of each priority in turn, to NCCL too.

    It is never destroyed, since torch's allocator may keep blocks that name it.
    """
    try:
        create = ctypes.CDLL("libcuda.so.1").cuStreamCreate
    except OSError:  # not NVIDIA's driver on Linux
        return torch.cuda.Stream(device, -1)  # unless it is told otherwise, NCCL takes the other priority
    handle = ctypes.c_void_p()
    with torch.cuda.device(device):
        torch.cuda.current_stream().query()  # the driver needs a current context, which torch makes only on use
        status = create(ctypes.byref(handle), _NON_BLOCKING)
    if status != 0:
        return torch.cuda.Stream(device, -1)
    return torch.cuda.ExternalStream(handle.value, device)


def refuse_capture(call: str) -> None:
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise ShardingError(
            f"A CUDA graph cannot capture {call} of a sharded model, since a replay would skip what the ranks agree on "
            "and which memory they free. Run it outside the capture."
        )
