"""The plain model's structure, from a sharded one."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import nn

from anyshard.plan.packed import is_packed
from anyshard.state.param import find_param


def skeleton_of(root: nn.Module) -> nn.Module:
    """A copy for looking at names, shapes and ties. Its weights are on the meta device, and it is not meant to run."""
    copies: dict[int, Any] = {id(None): None}

    def parameter_of(local: Any) -> Any:
        if id(local) not in copies and is_packed(local):  # its layer may need its attributes for a state dict
            copies[id(local)] = local
        if id(local) not in copies:
            blank = torch.empty((find_param(local) or local).shape, dtype=local.dtype, device="meta")
            copies[id(local)] = nn.Parameter(blank, local.requires_grad)
        return copies[id(local)]

    def module_of(module: Any) -> Any:
        if id(module) not in copies:
            attributes = vars(copies.setdefault(id(module), object.__new__(type(module))))
            attributes.update(vars(module), _buffers=dict(module._buffers))
            for hooks in ("_state_dict_hooks", "_load_state_dict_pre_hooks"):
                attributes[hooks] = collections.OrderedDict()
            attributes["_parameters"] = {name: parameter_of(local) for name, local in dict.items(module._parameters)}
            attributes["_modules"] = {name: module_of(child) for name, child in module._modules.items()}
        return copies[id(module)]

    return module_of(root)  # type: ignore[no-any-return]
