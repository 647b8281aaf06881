"""Saves and loads a plain container of sharded parts as one model."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from anyshard.checkpoint import loading, saving
from anyshard.checkpoint.hints import dotted
from anyshard.errors import ShardingError
from anyshard.model import ShardedModel
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import find_weight


def parts_of(container: nn.Module) -> dict[str, Engine]:
    parts = {path: module._engine for path, module in container.named_modules() if isinstance(module, ShardedModel)}
    if len({engine.topology.everyone.ranks for engine in parts.values()}) != 1:
        raise ShardingError(
            "FSDPCheckpointer needs a model with wrapped parts, all on the same ranks. Wrap them with get_fsdp_wrapper "
            "first."
        )
    return parts


def save(container: nn.Module, folder: Path, optimizer: Any, extra: Any) -> None:
    with _as_one_model(container) as engine:
        saving.save(engine, folder, optimizer, extra, blocking=True, trained_only=False)


def load(container: nn.Module, path: Path, optimizer: Any) -> Any:
    with _as_one_model(container) as engine:
        return loading.load(engine, path, optimizer)


@contextlib.contextmanager
def _as_one_model(container: nn.Module) -> Iterator[Engine]:
    """An engine to describe the container, not to run it. Meanwhile the weights have the container's names."""
    parts = parts_of(container)
    for engine in parts.values():
        engine.settle()
    first = next(iter(parts.values()))
    whole = copy.copy(first)
    vars(whole)["settle"] = lambda: None
    whole.root = parts[""].root if "" in parts else container
    whole.weights = [weight for engine in parts.values() for weight in engine.weights]
    whole.buffer_dtypes = {dotted(p, name): dtype for p, e in parts.items() for name, dtype in e.buffer_dtypes.items()}
    units = [dataclasses.replace(u, name=dotted(p, u.name).rstrip(".")) for p, e in parts.items() for u in e.plan.units]
    whole.plan = dataclasses.replace(first.plan, units=tuple(units))
    with contextlib.ExitStack() as stack:
        for path, engine in parts.items():
            for weight in engine.weights:
                stack.callback(vars(weight).update, slot=weight.slot, name=weight.name)
                weight.slot = dataclasses.replace(weight.slot, names=tuple(dotted(path, n) for n in weight.slot.names))
                weight.name = weight.slot.name
        for module in list(container.modules()):
            for name, child in module._modules.items():
                if isinstance(child, ShardedModel):
                    stack.callback(module._modules.update, {name: child})
                    module._modules[name] = child.module
            # A parameter outside the parts is whole on every rank, like a buffer.
            plain = {n: p for n, p in module._parameters.items() if p is not None and find_weight(p) is None}
            if plain:
                stack.callback(vars(module).update, _parameters=module._parameters, _buffers=module._buffers)
                vars(module).update(_parameters={}, _buffers={**module._buffers, **plain})
        yield whole
