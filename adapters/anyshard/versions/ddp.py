"""A way into the constructor of torch's `DistributedDataParallel`, also into a call that has begun already."""

from __future__ import annotations

from typing import Any, Callable

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anyshard.patching import Function, Patches


def check_in_constructor(patches: Patches, check: Callable[[DistributedDataParallel, nn.Module], None]) -> None:
    """`check` gets each new wrapper and its module, before the reducer is made. torch 1.13 has no hook for that."""

    def on_new_child(parent: nn.Module, name: str, child: nn.Module) -> None:
        if not isinstance(parent, DistributedDataParallel) or name != "module" or name in parent._modules:
            return
        if "_join_config" in vars(parent):  # else a subclass has skipped torch's constructor, and makes no reducer
            check(parent, child)

    def build_params_for_reducer(stock: Function, wrapper: DistributedDataParallel) -> Any:
        check(wrapper, wrapper.module)
        return stock(wrapper)

    if hasattr(nn.modules.module, "register_module_module_registration_hook"):
        nn.modules.module.register_module_module_registration_hook(on_new_child)
    else:
        patches.wrap(DistributedDataParallel, "_build_params_for_reducer", build_params_for_reducer)
