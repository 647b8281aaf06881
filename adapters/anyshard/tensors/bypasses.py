"""The ways into torch that do not ask a tensor's class, and would find a global tensor's missing memory."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.overrides import handle_torch_function

from anyshard import nested
from anyshard.patching import Function, Patches
from anyshard.plan.packed import is_packed
from anyshard.tensors import protocols, whole
from anyshard.tensors.operators import refuse_transform
from anyshard.tensors.tensor import GlobalTensor, global_tensors_in
from anyshard.versions import works
from anyshard.versions.collective_calls import COLLECTIVES
from anyshard.versions.optim import allow_foreach
from anyshard.versions.subclasses import REFUSES_POINTERS, as_builtin, read_data, write_data
from anyshard.versions.transforms import skip_frame

#: Each hears of every tensor whose `.data` is taken.
DATA_LISTENERS: list[Function] = []


@functools.cache
def patch_bypasses() -> None:
    Patches().set(torch.Tensor, "data", _DataAttribute(skip_frame(_get_data), _set_data))
    allow_foreach(GlobalTensor, also_in_clipping=True)
    if not works.CAN_BOX:
        _patch_collectives()
    if not REFUSES_POINTERS:
        for cls in torch._C.ScriptFunction, torch._C.ScriptMethod:
            Patches().wrap(cls, "__call__", _call_script)


@functools.cache
def patch_for_missing_dispatch() -> None:
    """For a parameter object that could not be given `__torch_dispatch__`, as none can before torch 2.2."""
    patches = Patches()
    _patch_collectives()
    patches.set(torch, "tensor", as_builtin(functools.partial(_tensor, torch.tensor), "aten::tensor"))
    transforms = sys.modules.get("torch._functorch.eager_transforms")
    if transforms is not None:
        patches.set(transforms, "_wrap_for_grad", functools.partial(_wrap_for_grad, transforms._wrap_for_grad))


@functools.cache
def _patch_collectives() -> None:
    patches = Patches()
    for name in (*COLLECTIVES, "send", "recv"):
        if hasattr(dist.ProcessGroup, name):
            patches.wrap(dist.ProcessGroup, name, functools.partial(_collective, name))


def make_copies_plain(root: nn.Module) -> None:
    """For a wrapper that needs plain parameters, in a module whose own are copies of a sharded model's."""
    plain: dict[torch.Tensor, nn.Parameter] = {}
    for module in root.modules():
        for name, parameter in list(dict.items(module._parameters)):
            if (
                isinstance(parameter, GlobalTensor)
                and parameter._anyshard_view.weight is None
                and not is_packed(parameter)
            ):
                if parameter not in plain:
                    plain[parameter] = protocols.become_plain(parameter)
                setattr(module, name, plain[parameter])


class _DataAttribute(property):
    __name__ = "data"  # as the descriptor has that it replaces


def _get_data(tensor: torch.Tensor) -> torch.Tensor:
    for listener in DATA_LISTENERS:
        listener(tensor)
    return read_data(tensor)  # type: ignore[no-any-return]


def _set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    if isinstance(value, GlobalTensor):
        value = whole.shared_copy(value, on_device=True)
    write_data(tensor, value)


def _collective(name: str, stock: Function, group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
    ours = global_tensors_in(args, kwargs)
    if not ours:
        return stock(group, *args, **kwargs)
    with torch.no_grad():
        return whole.run(functools.partial(stock, group), name, args, kwargs, written=ours)


def _call_script(stock: Function, script: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Its fused kernels read the operands' memory, so it runs on gathered values, as any unknown function does."""
    tensors = nested.tensors_in((args, kwargs))
    if not (ours := global_tensors_in(tensors, {})):
        return stock(script, *args, **kwargs)

    def torchscript(*given: torch.Tensor) -> Any:
        plain = dict(zip(map(id, tensors), given))
        plain_args, plain_kwargs = nested.converted((args, kwargs), lambda tensor: plain[id(tensor)])
        return stock(script, *plain_args, **plain_kwargs)

    return handle_torch_function(torchscript, ours, *tensors)


def _tensor(stock: Function, data: object, *args: Any, **kwargs: Any) -> Any:
    if isinstance(data, GlobalTensor):
        data = whole.value_of(data, "torch.tensor()")
    return stock(data, *args, **kwargs)


def _wrap_for_grad(stock: Function, tensor: torch.Tensor, level: int) -> Any:
    if isinstance(tensor, GlobalTensor):
        raise refuse_transform(tensor)
    return stock(tensor, level)
