"""Lets the backends, which were written for CUDA, run on the CPU.

No sharding logic is replaced. While a backend runs for a CPU model, its modules see stand-ins for
streams and two collectives. Nothing stays in place between calls, and a CUDA model never gets here.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import types
from typing import Any

import torch
import torch.distributed as dist

from anyshard.patching import Overlay, Swaps, rebind
from anyshard.versions import gloo
from anyshard.versions.release import TORCH

#: Before, the streams of `torch.cpu` are incomplete, and some calls still name `torch.cuda`.
_HAS_CPU_STREAMS = TORCH >= (2, 8)


class _Idle:
    """A stream or event whose work is always done."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    wait = wait_event = wait_stream = record = synchronize = __init__

    def record_event(self, event: Any = None) -> _Idle:
        return self

    def query(self) -> bool:
        return True

    def __eq__(self, other: object) -> bool:  # fairscale asserts which stream is current
        return isinstance(other, _Idle)

    def __hash__(self) -> int:
        return 0


_IDLE_DEVICE = types.SimpleNamespace(
    Stream=_Idle,
    Event=_Idle,
    current_stream=_Idle,
    synchronize=_Idle,
    stream=contextlib.nullcontext,
    is_available=lambda: True,
    is_initialized=lambda: True,
    current_device=lambda: "cpu",
    device_count=lambda: 1,
)


_DIST = Overlay(
    dist,
    all_gather=gloo.all_gather_list,
    reduce_scatter=gloo.reduce_scatter_list,
    **dict.fromkeys(("_all_gather_base", "all_gather_into_tensor", "all_gather_single"), gloo.all_gather),
    **dict.fromkeys(("_reduce_scatter_base", "reduce_scatter_tensor", "reduce_scatter_single"), gloo.reduce_scatter),
)
_TORCH = Overlay(torch, cuda=_IDLE_DEVICE, cpu=_IDLE_DEVICE)


def _tensor_methods(*, record_stream: bool, pin_memory: bool) -> list[tuple[Any, str, Any]]:
    swaps: list[tuple[Any, str, Any]] = []
    if record_stream:
        swaps.append((torch.Tensor, "record_stream", lambda tensor, stream: None))
    if pin_memory:
        # A copy, like the real one: code that loses track of a shard must fail on the CPU too.
        swaps.append((torch.Tensor, "pin_memory", lambda tensor, *args, **kwargs: tensor.clone()))
        # FSDP2 asks this of the shard that it has pinned. After a no, it would keep a second copy.
        swaps.append((torch.Tensor, "is_pinned", lambda tensor, *args, **kwargs: True))
    return swaps


@functools.cache
def for_fairscale(offload: bool) -> Swaps:
    """Its reductions need nothing here, since the backend gives it a reducer of ours."""
    swaps = rebind(("fairscale.nn.data_parallel.fully_sharded_data_parallel",), torch=_TORCH, dist=_DIST)
    return Swaps(swaps + _tensor_methods(record_stream=True, pin_memory=offload))


def for_stock_fairscale() -> Swaps:
    """To compare with fairscale itself, whose own reducer needs the stand-ins too."""
    packages = ("fairscale.nn.data_parallel.fully_sharded_data_parallel", "fairscale.internal.reduce_scatter_bucketer")
    swaps = rebind(packages, torch=_TORCH, dist=_DIST, enable_nccl_base_collectives=False)
    return Swaps(swaps + _tensor_methods(record_stream=True, pin_memory=False))


@functools.cache
def for_fsdp1(offload: bool) -> Swaps:
    if _HAS_CPU_STREAMS:
        swaps = rebind(("torch.distributed.fsdp._flat_param", "torch.distributed.fsdp._runtime_utils"), dist=_DIST)
        return Swaps(swaps + _tensor_methods(record_stream=False, pin_memory=offload))
    packages = ("torch.distributed.fsdp", "torch.distributed.algorithms._comm_hooks.default_hooks")
    swaps = [swap for swap in rebind(packages, torch=_TORCH, dist=_DIST) if "._fully_shard" not in swap[0].__name__]
    if TORCH < (2, 1):  # knows no compute device but CUDA
        cpu = torch.device("cpu")
        swaps += rebind(
            packages,
            _get_compute_device=lambda *args, **kwargs: cpu,
            _to_kwargs=lambda args, kwargs, *rest: ((args,), (kwargs,)),
        )
        wrapper = sys.modules[packages[0]].FullyShardedDataParallel
        swaps.append((wrapper, "_get_compute_device", lambda *args, **kwargs: cpu))
    return Swaps(swaps + _tensor_methods(record_stream=TORCH < (2, 1), pin_memory=offload))


@functools.cache
def for_fsdp2(package: str, offload: bool) -> Swaps:
    if _HAS_CPU_STREAMS:
        swaps = rebind((f"{package}._fsdp_collectives",), dist=_DIST)
    else:
        swaps = rebind((package,), dist=_DIST, torch=_TORCH, _get_device_handle=lambda device_type: _IDLE_DEVICE)
    return Swaps(swaps + _tensor_methods(record_stream=False, pin_memory=offload))
