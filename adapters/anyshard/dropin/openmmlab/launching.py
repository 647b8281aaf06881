"""Lets the stock launchers start on a host without GPUs, and the CPU then stand in for the GPU that scripts ask for."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from anyshard.patching import Function, Patches

#: They last as long as the process does.
_ON_THE_CPU = Patches()


def join_torchrun(stock: Function, backend: str, **options: Any) -> None:
    """In place of `_init_dist_pytorch`, which picks a GPU even where there is none."""
    if torch.cuda.is_available():
        stock(backend, **options)
    else:
        options.pop("init_backend", None)
        dist.init_process_group("gloo", **options)
        warnings.warn("anyshard: torch finds no GPU, so this job runs on the CPU.", stacklevel=2)
        use_cpu_for_gpu()


def use_cpu_for_gpu() -> None:
    """`torch.cuda.is_available()` stays false, so code that has a way for the CPU takes it."""
    if not _ON_THE_CPU:
        _CudaMeansCpu().__enter__()  # type: ignore[no-untyped-call]
        for owner in (torch.Tensor, torch.UntypedStorage):
            _ON_THE_CPU.set(owner, "cuda", lambda self, *args, **kwargs: self)
        _ON_THE_CPU.set(torch.cuda, "current_device", lambda: -1)  # the CPU's index, also to mmcv's scatter
        for name in ("set_device", "synchronize"):
            _ON_THE_CPU.set(torch.cuda, name, lambda device=None: None)
        _ON_THE_CPU.set(nn.SyncBatchNorm, "forward", _sync_batch_norm)
        _ON_THE_CPU.after_import("mmcv", _keep_the_way_to_ddp_open)


class _CudaMeansCpu(TorchFunctionMode):
    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        if function is torch.Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        return function(*args, **kwargs)


def _on_cpu(device: Any) -> Any:
    is_cuda = isinstance(device, (str, torch.device)) and str(device).startswith("cuda")
    return "cpu" if is_cuda or isinstance(device, int) else device


def _keep_the_way_to_ddp_open(mmcv: Any) -> None:
    """Scripts on mmcv 1.x note the device that they found in `cfg.device`, and refuse to wrap a model for "cpu"."""

    def note(stock: Function, config: Any, name: str, value: Any) -> None:
        stock(config, name, "cuda" if name == "device" and value == "cpu" else value)

    if hasattr(mmcv, "Config"):
        _ON_THE_CPU.wrap(mmcv.Config, "__setattr__", note)


def _sync_batch_norm(norm: Any, x: torch.Tensor) -> Any:
    """torch has kernels for the GPU only. This normalises all ranks' values as one batch, and keeps its own."""
    if not norm.training:
        return _BatchNorm.forward(norm, x)
    rows = x.movedim(1, -1).flatten(0, -2)
    counts = [0] * dist.get_world_size(norm.process_group)
    dist.all_gather_object(counts, len(rows), norm.process_group)
    rank = dist.get_rank(norm.process_group)
    before, after = sum(counts[:rank]), sum(counts[rank + 1 :])
    batch = _Sum.apply(nn.functional.pad(rows, (0, 0, before, after)), norm.process_group)  # type: ignore[no-untyped-call]
    rows = _BatchNorm.forward(norm, batch)[before : before + len(rows)]
    return rows.view(x.movedim(1, -1).shape).movedim(-1, 1).contiguous()


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        context.group, total = group, x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        return _Sum.apply(gradient, context.group), None  # type: ignore[no-untyped-call]
