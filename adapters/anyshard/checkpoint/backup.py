"""What a load has overwritten, for a model whose own code must run before we know that the load succeeds."""

from __future__ import annotations

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.module_code import behind_fronts, sets_extra_state
from anyshard.plan.packed import is_packed
from anyshard.state import ShardedParam, find_param


class Backup:
    """It keeps the first that it is shown of each thing. Values are in host memory."""

    def __init__(self) -> None:
        self._shards: dict[int, tuple[ShardedParam, torch.Tensor]] = {}
        self._tensors: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
        self._modules: dict[nn.Module, tuple[dict[str, Any], dict[str, Any]]] = {}
        self._extra_states: dict[nn.Module, Any] = {}

    def keep(self, target: ShardedParam | torch.Tensor) -> None:
        if isinstance(target, ShardedParam):
            if id(target.shown) not in self._shards:
                self._shards[id(target.shown)] = target, target.shard.to("cpu", copy=True)
        elif id(target) not in self._tensors and not target.is_meta:
            self._tensors[id(target)] = target, target.detach().to("cpu", copy=True)

    def keep_tree(self, root: nn.Module) -> None:
        """Before its code runs."""
        if behind_fronts(root) in self._modules:
            return
        for module in map(behind_fronts, root.modules()):
            self._modules.setdefault(module, (dict(vars(module)), dict(module._buffers)))
            for tensor in (*dict.values(module._parameters), *module._buffers.values()):
                if tensor is not None and not is_packed(tensor):
                    self.keep(find_param(tensor) or tensor)

    def keep_extra_state(self, module: nn.Module) -> None:
        has_getter = type(module).get_extra_state is not nn.Module.get_extra_state
        if has_getter and sets_extra_state(module) and module not in self._extra_states:
            self._extra_states[module] = copy.deepcopy(module.get_extra_state())

    def params(self) -> list[ShardedParam]:
        return [param for param, _ in self._shards.values()]

    @torch.no_grad()
    def restore_shards(self, params: Iterable[ShardedParam]) -> None:
        for param in params:
            param.local.view(-1).copy_(self._shards[id(param.shown)][1])

    @torch.no_grad()
    def restore_modules(self) -> None:
        for module, (attributes, buffers) in self._modules.items():
            vars(module).update(attributes)
            module._buffers.clear()
            module._buffers.update(buffers)
        for tensor, values in self._tensors.values():
            if (tensor.shape, tensor.dtype) != (values.shape, values.dtype):
                tensor.data = values.to(tensor.device)
            elif tensor.layout is not torch.strided or not torch.equal(tensor.cpu(), values):  # it may be expanded
                tensor.copy_(values)
        for module, state in self._extra_states.items():
            module.set_extra_state(state)
