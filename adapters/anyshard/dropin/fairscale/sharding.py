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
from anyshard.runtime.pieces import Weight, find_weight, weight_of
from anyshard.runtime.viewer import collect

_ABSENT = object()

#: Hollow parameters, each with the weight whose shards still hold its values.
Parked = Mapping[nn.Parameter, Weight]


def _hooks_of(module: nn.Module) -> Iterable[dict[int, Any]]:
    return (value for name, value in vars(module).items() if name.endswith("_hooks") and isinstance(value, dict))


class Sharding:
    """A `ShardedModel`, with a record of what it changed in the modules."""

    def __init__(self, root: nn.Module, config: ShardConfig) -> None:
        before = {module: dict(vars(module)) for module in root.modules()}
        known_hooks = {key for module in before for hooks in _hooks_of(module) for key in hooks}
        self.model = ShardedModel(root, config)
        self.engine = self.model._engine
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
        engine = self.engine
        engine.settle()
        self.model.reshard()
        for module, name, original, _ in self._replaced:
            if original is _ABSENT:
                vars(module).pop(name, None)
            else:
                vars(module)[name] = dict(dict.items(module._parameters)) if name == "_parameters" else original
        for hooks, keys in self._hooks:
            for key in keys:
                hooks.pop(key, None)
        for path, dtype in engine.buffer_dtypes.items():
            owner, _, name = path.rpartition(".")
            buffers: Any = engine.root.get_submodule(owner)._buffers
            buffers[name] = buffers[name].to(dtype)
        for weight in engine.weights:
            parameter = weight.piece
            parameter.__class__ = nn.Parameter
            del parameter._anyshard_weight
            (parameter._backward_hooks or {}).clear()
            parameter.grad = None
            parameter.data = hollow(weight.shape, weight.range.dtype, engine.topology.device)
        return {weight.piece: weight for weight in engine.weights}


@torch.no_grad()
def refill(parked: Parked) -> None:
    """Give each parameter its values back, one at a time: its new range, or all of it if it is not sharded now."""
    for parameter, old in parked.items():
        whole = collect(old.bucket.engine.topology, old, old.range)
        if find_weight(parameter) is None:
            parameter.data = whole.to(parameter.dtype)
        else:
            new = weight_of(parameter)
            new.range.copy_(whole.view(-1)[new.start : new.stop])
