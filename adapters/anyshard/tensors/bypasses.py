"""The ways into torch that do not ask `__torch_function__`, and would find a global tensor's missing memory."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyshard.patching import Patches
from anyshard.tensors import protocols, whole
from anyshard.tensors.dispatch import refuse_transform
from anyshard.tensors.tensor import GlobalTensor, tensors_in
from anyshard.versions.optim import allow_foreach
from anyshard.versions.subclasses import as_builtin, can_swap, read_data, write_data

_COLLECTIVES = (
    *("allreduce", "allreduce_coalesced", "broadcast", "reduce", "allgather", "_allgather_base", "gather", "scatter"),
    *("reduce_scatter", "_reduce_scatter_base", "alltoall", "alltoall_base", "send", "recv"),
)


class _Attribute(property):
    __name__ = "data"  # as the descriptor has that it replaces


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    write_data(tensor, whole.shared_copy(value, on_device=True) if isinstance(value, GlobalTensor) else value)


def _collective(name: str, stock: Any, group: Any, *args: Any, **kwargs: Any) -> Any:
    ours = [tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, GlobalTensor)]
    if not ours:
        return stock(group, *args, **kwargs)
    with torch.no_grad():
        return whole.run(functools.partial(stock, group), name, args, kwargs, ours)


def make_copies_plain(root: nn.Module) -> None:
    """For a wrapper that needs plain parameters, in a module whose own come from those of a sharded model."""
    plain: dict[Any, nn.Parameter] = {}
    for module in root.modules():
        for name, parameter in list(dict.items(module._parameters)):
            if isinstance(parameter, GlobalTensor) and parameter._anyshard_view.weight is None:
                if parameter not in plain:
                    plain[parameter] = protocols.become_plain(parameter)
                setattr(module, name, plain[parameter])


def _tensor(stock: Any, data: Any, *args: Any, **kwargs: Any) -> Any:
    """Where the parameter object could not be given `__torch_dispatch__`."""
    return stock(whole.value_of(data, "torch.tensor()") if isinstance(data, GlobalTensor) else data, *args, **kwargs)


def _refusing(stock: Any, tensor: torch.Tensor, level: int) -> Any:
    if isinstance(tensor, GlobalTensor):
        raise refuse_transform(tensor)
    return stock(tensor, level)


@functools.cache
def patch_bypasses() -> None:
    patches = Patches()
    patches.set(torch.Tensor, "data", _Attribute(read_data, _set_data))
    for name in _COLLECTIVES:
        if hasattr(dist.ProcessGroup, name):
            patches.wrap(dist.ProcessGroup, name, functools.partial(_collective, name))
    if transforms := sys.modules.get("torch._functorch.eager_transforms"):
        patches.set(transforms, "_wrap_for_grad", functools.partial(_refusing, transforms._wrap_for_grad))
    if not can_swap():
        patches.set(torch, "tensor", as_builtin(functools.partial(_tensor, torch.tensor), "aten::tensor"))
    allow_foreach(GlobalTensor, also_in_clipping=True)
