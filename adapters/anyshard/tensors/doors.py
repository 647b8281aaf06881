"""The ways into torch that do not ask `__torch_function__`, and would find a global tensor's missing memory."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

from anyshard.patching import Patches
from anyshard.tensors import protocols, whole
from anyshard.tensors.tensor import GlobalTensor, tensors_in
from anyshard.versions import one_thread
from anyshard.versions.optim import allow_foreach
from anyshard.versions.subclasses import read_data, write_data

_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "allgather", "_allgather_base", "gather", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "alltoall", "alltoall_base", "send", "recv"),
)


class _Attribute(property):
    __name__ = "data"  # as the descriptor has that it replaces


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    write_data(tensor, whole.value_of(value, ".data").clone() if isinstance(value, GlobalTensor) else value)


def _collective(name: str, stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    ours = [tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, GlobalTensor)]
    if not ours:
        return stock(group, *args, **kwargs)
    with torch.no_grad():
        return whole.run(functools.partial(stock, group), name, args, kwargs, ours)


@functools.cache
def guard_doors() -> None:
    patches = Patches()
    patches.set(torch.Tensor, "data", _Attribute(read_data, _set_data))
    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            patches.wrap(dist.ProcessGroup, name, functools.partial(_collective, name))
    one_thread.translate_inputs(protocols.graph_input)
    allow_foreach(GlobalTensor, also_in_clipping=True)
