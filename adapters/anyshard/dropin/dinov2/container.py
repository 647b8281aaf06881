"""Saves and loads a plain container of sharded parts as one model."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn

from anyshard.checkpoint import loading, saving
from anyshard.errors import ShardingError
from anyshard.formats.hints import dotted
from anyshard.model import ShardedModel
from anyshard.state import ShardedState, find_param, sharded_state_of


def parts_of(container: nn.Module) -> dict[str, ShardedState]:
    parts = {
        path: sharded_state_of(module) for path, module in container.named_modules() if isinstance(module, ShardedModel)
    }
    if len({sharded.topology.everyone.ranks for sharded in parts.values()}) != 1:
        raise ShardingError(
            "FSDPCheckpointer needs a model with wrapped parts, all on the same ranks. Wrap them with get_fsdp_wrapper "
            "first."
        )
    return parts


def save(container: nn.Module, folder: Path, optimizer: Any, extra: Any) -> None:
    with _as_one_model(container) as sharded:
        saving.save(sharded, folder, optimizer, extra, blocking=True, trained_only=False)


def load(container: nn.Module, path: Path, optimizer: Any) -> Any:
    with _as_one_model(container) as sharded:
        return loading.load(sharded, path, optimizer)


@contextlib.contextmanager
def _as_one_model(container: nn.Module) -> Iterator[ShardedState]:
    """The parts' shards under the container's names."""
    parts = parts_of(container)
    first = next(iter(parts.values()))
    units = [dataclasses.replace(u, name=dotted(p, u.name)) for p, part in parts.items() for u in part.plan.units]
    plan = dataclasses.replace(first.plan, units=tuple(units))
    whole = ShardedState(parts[""].root if "" in parts else container, first.config, plan, first.topology)
    for path, part in parts.items():
        part.settle()
        whole.params += [param.with_prefix(f"{path}." if path else "") for param in part.params]
        whole.buffer_dtypes.update({dotted(path, name): dtype for name, dtype in part.buffer_dtypes.items()})
    with contextlib.ExitStack() as stack:
        for module in list(container.modules()):
            for name, child in module._modules.items():
                if isinstance(child, ShardedModel):
                    stack.callback(module._modules.update, {name: child})
                    module._modules[name] = child.module
            # A parameter outside the parts is whole on every rank, like a buffer.
            plain = {n: p for n, p in module._parameters.items() if p is not None and find_param(p) is None}
            if plain:
                stack.callback(vars(module).update, _parameters=module._parameters, _buffers=module._buffers)
                vars(module).update(_parameters={}, _buffers={**module._buffers, **plain})
        yield whole
