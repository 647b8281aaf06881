"""Sharding that can be undone, so that an outer wrap can take over what inner wraps have sharded."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.config import ShardConfig
from anyshard.dropin.hollow import hollow
from anyshard.errors import ShardingError
from anyshard.model import ShardedModel
from anyshard.state import ShardedParam, find_param, param_of, sharded_state_of

_ABSENT = object()

#: Hollow parameters, each with the `ShardedParam` whose shards still hold its values.
Parked = Mapping[nn.Parameter, ShardedParam]


def _hooks_of(module: nn.Module) -> Iterable[dict[int, Any]]:
    return (value for name, value in vars(module).items() if name.endswith("_hooks") and isinstance(value, dict))


class Sharding:
    """A `ShardedModel`, with a record of what it changed in the modules."""

    def __init__(self, root: nn.Module, config: ShardConfig) -> None:
        before = {module: dict(vars(module)) for module in root.modules()}
        known_hooks = {key for module in before for hooks in _hooks_of(module) for key in hooks}
        self.model = ShardedModel(root, config)
        self.sharded = sharded_state_of(self.model)
        self._replaced = [
            (module, name, attributes.get(name, _ABSENT), value)
            for module, attributes in before.items()
            for name, value in vars(module).items()
            if value is not attributes.get(name, _ABSENT)
        ]
        self._hooks = [(hooks, set(hooks) - known_hooks) for module in before for hooks in _hooks_of(module)]

    def check_undoable(self) -> None:
        for module, name, _, ours in self._replaced:
            if callable(ours) and vars(module).get(name) is not ours:
                raise ShardingError(
                    f"{type(module).__name__}.{name} was replaced after that module was wrapped, so it cannot be "
                    "wrapped again. Apply checkpoint_wrapper and the like first."
                )

    def undo(self) -> Parked:
        """Leaves plain modules with hollow parameters. No rank gathers anything."""
        sharded = self.sharded
        sharded.settle()
        self.model.reshard()
        for module, name, original, _ in self._replaced:
            if original is _ABSENT:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = dict(dict.items(module._parameters)) if name == "_parameters" else original
        for hooks, keys in self._hooks:
            for key in keys:
                hooks.pop(key, None)
        for path, dtype in sharded.buffer_dtypes.items():
            owner, _, name = path.rpartition(".")
            buffers: Any = sharded.root.get_submodule(owner)._buffers
            buffers[name] = buffers[name].to(dtype)
        for param in sharded.params:
            parameter = param.local
            parameter.__class__ = nn.Parameter
            del parameter._anyshard_param
            (parameter._backward_hooks or {}).clear()
            parameter.grad = None
            parameter.data = hollow(param.shape, param.shard.dtype, sharded.topology.device)
        return {param.local: param for param in sharded.params}


@torch.no_grad()
def refill(parked: Parked) -> None:
    """Give each parameter its values back, one at a time: its new range, or all of it if it is not sharded now."""
    for parameter, old in parked.items():
        whole = old.gather()
        if find_param(parameter) is None:
            parameter.data = whole.to(parameter.dtype)
        else:
            new = param_of(parameter)
            new.shard.copy_(new.cut(whole))
