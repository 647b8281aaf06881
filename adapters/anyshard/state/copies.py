"""Copies of a model with global parameters. They have no units: each operation gathers its own weights."""

from __future__ import annotations

from typing import Any

from torch import nn

from anyshard.front import Front


class ModelCopy(Front):
    """What `copy.deepcopy` makes of a `ShardedModel`. Like that, it has `module` and the plain model's names."""

    module: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module
        self._stand_in_front_of(module)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._stand_in_front_of(self.module)
