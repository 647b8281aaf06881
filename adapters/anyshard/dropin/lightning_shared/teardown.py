"""After each run a `Trainer` moves the model and its optimizers to the CPU, which would make them whole."""

from __future__ import annotations

import functools
from typing import Any

from anyshard.patching import Function, Patches
from anyshard.state import sharded_states_in


def _teardown(stock: Function, strategy: Any) -> None:
    if all(sharded.config.exposes_shards for sharded in sharded_states_in(strategy.lightning_module)):
        stock(strategy)
        return
    for part in strategy.precision_plugin, strategy.accelerator, strategy.checkpoint_io:
        part.teardown()


@functools.cache
def keep_shards_in_place() -> None:
    patches = Patches()
    for package in "lightning.pytorch", "pytorch_lightning":
        patches.after_import(
            f"{package}.strategies.strategy", lambda m: patches.wrap(m.Strategy, "teardown", _teardown)
        )
