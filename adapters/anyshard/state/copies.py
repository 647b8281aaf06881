"""Copies of a model with global parameters. They have no units: each operation gathers its own weights."""

from __future__ import annotations

from typing import Any

from torch import nn

#: A front shares these with its module, so that code that walks a parent container finds everything at its plain path.
SHARED = (
    *("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_load_state_dict_post_hooks"),
)


class ModelCopy(nn.Module):
    """What `copy.deepcopy` makes of a `ShardedModel`. Like that, it has `module` and the plain model's names."""

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self).update({name: vars(module)[name] for name in SHARED}, module=module, training=module.training)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.module(*args, **kwargs)

    def train(self, mode: bool = True) -> ModelCopy:
        self.training = self.module.train(mode).training
        return self

    def __getattr__(self, name: str) -> Any:
        if "module" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.module, name)
