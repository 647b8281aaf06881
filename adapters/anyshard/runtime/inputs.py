"""`autograd.grad` and `backward(inputs=...)` name parameters, whose place in the graph the unsharded weights have."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.state.param import ShardedParam, find_param
from anyshard.tensors.protocols import graph_input
from anyshard.versions.one_thread import Pass


def run_for_inputs(run: Pass, inputs: Sequence[Any], allows_unused: bool, accumulates: bool) -> Any:
    inputs = [graph_input(each) for each in inputs]
    # A loss may use a plain shard both as it is and through its unit, so both are asked for.
    shards = {at: param for at, each in enumerate(inputs) if (param := find_param(each)) and each is param.local}
    for param in shards.values():
        param.sync_requires_grad()
    results = run([*inputs, *(param.unsharded for param in shards.values())], allows_unused or bool(shards))
    if accumulates or not shards:
        return results
    gradients = list(results[: len(inputs)])
    for (at, param), whole in zip(shards.items(), results[len(inputs) :]):
        if whole is not None:
            gradients[at] = _joined(param, gradients[at], whole)
    if not allows_unused and any(gradient is None for gradient in gradients):
        raise RuntimeError("One of the differentiated tensors was not used in the graph. Pass allow_unused=True.")
    return tuple(gradients)


def _joined(param: ShardedParam, direct: torch.Tensor | None, whole: torch.Tensor) -> torch.Tensor:
    if param.is_split:
        raise ShardingError(
            f"torch.autograd.grad has no piece to give for {param.name!r}, since pieces come from averaging over the "
            "ranks. Call backward(inputs=...) and read .grad, or drop parameters='local'."
        )
    whole = whole.to(param.shard)
    return whole if direct is None else whole + direct
