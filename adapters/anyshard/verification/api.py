"""Trains the user's model on each backend beside the unsharded one, and compares."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.verification.comparing import STEPS, WORLD_SIZE, compare_backends, make_config
from anyshard.verification.setup import Setup


def verify(
    model: Callable[[], nn.Module] | nn.Module,
    loss: Callable[[Any, int, int], torch.Tensor],
    *,
    backends: Sequence[str] | None = None,
    world_size: int = WORLD_SIZE,
    steps: int = STEPS,
    optimizer: Callable[..., Any] = torch.optim.AdamW,
    **options: Any,
) -> dict[str, Any]:
    """Raise a `ShardingError` unless each backend trains, saves and resumes as the unsharded model does.

    It starts the ranks itself. `model` is a factory, or a module to copy. `loss(model, step, rank)` returns that rank's
    loss, and `optimizer` is called with the parameters. `options` are those of `ShardedModel`.
    Returns the report.
    """
    for name, function in (("model", model), ("loss", loss), ("optimizer", optimizer)):
        if not callable(function):
            raise ShardingError(f"{name}={function!r} is not valid: it must be a function or a class.")
    factory = functools.partial(copy.deepcopy, model) if isinstance(model, nn.Module) else model
    setup = Setup(factory, loss, optimizer, make_config(options), steps)
    report = compare_backends(setup, [backends] if isinstance(backends, str) else backends, world_size, lambda _: None)
    if not report["same"]:
        raise ShardingError("\n".join(run["message"] for run in report["runs"] if run["message"]))
    return report
