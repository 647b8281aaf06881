"""Activation checkpointing and torch.compile for a unit's forward. No module is wrapped, so no name changes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from anyshard import nested
from anyshard.config import ShardConfig
from anyshard.patching import Function
from anyshard.versions import transforms
from anyshard.versions.subclasses import outside_modes

_Buffers = list[tuple[dict[str, Any], str, torch.Tensor]]


def transform(config: ShardConfig, unit: nn.Module, forward: Function) -> Function:
    def compiled(function: Function) -> Function:
        if not config.compile or not transforms.can_compile():
            return function
        return torch.compile(function, **(config.compile if isinstance(config.compile, dict) else {}))  # type: ignore[no-any-return]

    plain = compiled(forward)
    if config.activation_checkpointing is None:
        return plain
    options = transforms.selective_checkpoint_options() if config.activation_checkpointing == "selective" else {}
    parameters, modules = list(unit.parameters()), list(unit.modules())

    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        return checkpoint(forward, *args, use_reentrant=False, **options, **kwargs)

    traced = compiled(checkpointed)

    def run(*args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() or not any(local.requires_grad for local in parameters):
            return plain(*args, **kwargs)
        buffers = [
            (m._buffers, name, value) for m in modules for name, value in m._buffers.items() if value is not None
        ]
        has_objects = any(
            hasattr(value, "__dict__") and not torch.is_tensor(value) for value in (*args, *kwargs.values())
        )
        if traced is not checkpointed and not buffers and not has_objects:
            return traced(*args, **kwargs)
        return _checkpoint_with_state(plain, buffers, args, kwargs, options)

    return run


def _checkpoint_with_state(
    forward: Function, buffers: _Buffers, args: tuple[Any, ...], kwargs: dict[str, Any], options: dict[str, Any]
) -> Any:
    """The second run starts from the buffers and arguments that the first one found, and its edits are dropped.

    Otherwise batch statistics would move twice, and an attention cache would get its keys twice.
    """
    earlier_buffers = [(table, name, value.clone()) for table, name, value in buffers]
    earlier_arguments, first = nested.snapshot((args, kwargs)), [(args, kwargs)]

    def body(*_: torch.Tensor) -> Any:
        if first:
            args, kwargs = first.pop()
            return forward(*args, **kwargs)
        args, kwargs = outside_modes(nested.snapshot)(earlier_arguments)
        with _swapped(earlier_buffers):
            return forward(*args, **kwargs)

    # torch looks at the tensors to learn whose random state to keep.
    return checkpoint(body, *nested.tensors_in((args, kwargs)), use_reentrant=False, **options)


@contextlib.contextmanager
def _swapped(buffers: _Buffers) -> Iterator[None]:
    current = [table[name] for table, name, _ in buffers]
    for table, name, value in buffers:
        table[name] = outside_modes(torch.clone)(value)
    try:
        yield
    finally:
        for (table, name, _), value in zip(buffers, current):
            table[name] = value
