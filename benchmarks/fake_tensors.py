"""Runs a model of any size in little memory: large tensors have their real shapes, and no kernel touches them.

torch's `FakeTensor` cannot serve. anyshard changes the class of each parameter and compares addresses, and a fake
tensor is fake only by its class. These are plain tensors, on pages that the system never has to supply.
"""

from __future__ import annotations

import time
from typing import Any

import torch
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from anyshard.tensors.tensor import GlobalTensor

_MOST_REAL_ELEMENTS = 4096


def _is_large(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.numel() > _MOST_REAL_ELEMENTS


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _on_cpu(tensor: torch.Tensor) -> torch.Tensor:
    result = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return result if _is_large(result) else result.zero_()


class FakeTensors(TorchDispatchMode):
    #: The CPU time spent in place of kernels.
    seconds = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if FakeTensor in types:  # DTensor finds its shapes with those
            return func(*args, **kwargs or {})
        if any(issubclass(each, (DTensor, GlobalTensor)) for each in types):  # it comes back with its plain parts
            return NotImplemented
        started = time.thread_time()
        try:
            return self._run(func, args, kwargs or {})
        finally:
            self.seconds += time.thread_time() - started

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        moves_no_data = func.is_view or torch.Tag.inplace_view in func.tags or func.namespace in ("c10d", "profiler")
        is_small = not any(map(_is_large, tensors))
        if moves_no_data or (tensors and is_small and func is not torch.ops.aten.new_zeros.default):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            return kwargs.get("out", args[0]) if func._schema.returns else None
        meta_args, meta_kwargs = tree_map_only(torch.Tensor, _on_meta, (args, kwargs))
        result = func(*meta_args, **{**meta_kwargs, **({"device": "meta"} if "device" in kwargs else {})})
        if is_small and not any(map(_is_large, tree_leaves(result))):
            return func(*args, **kwargs)
        return tree_map_only(torch.Tensor, _on_cpu, result)
