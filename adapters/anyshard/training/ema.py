"""A moving average of another model's weights."""

from __future__ import annotations

import torch
from torch import nn

from anyshard.errors import ShardingError, some_of
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight, find_weight
from anyshard.runtime.viewer import collect


def _lies_alike(ours: Weight, theirs: Weight) -> bool:
    """Decided from the plans, so that every rank gives the same answer."""
    a, b = ours.bucket, theirs.bucket
    if a.engine.topology.shard.ranks != b.engine.topology.shard.ranks or a.plan.shard_size != b.plan.shard_size:
        return False
    if (ours.slot.offset, a.plan.length) == (theirs.slot.offset, b.plan.length):
        return True
    return all(a.plan.span(ours.slot, rank) == b.plan.span(theirs.slot, rank) for rank in range(a.plan.shard_size))


@torch.no_grad()
def update_ema(engine: Engine, source: nn.Module, decay: float) -> None:
    if not 0 <= decay <= 1:
        raise ShardingError(f"decay={decay!r} is not valid: it must lie between 0 and 1.")
    engine.settle()
    pairs = _pair_weights(engine, source)
    is_local = [theirs is None or not theirs.is_split or _lies_alike(ours, theirs) for ours, theirs, _ in pairs]
    if not all(is_local):
        engine.announce("update_ema()")
    for (ours, theirs, parameter), needs_nothing in zip(pairs, is_local):
        new = parameter.detach() if theirs is None else theirs.piece.detach()
        if theirs is not None and not needs_nothing:
            new = collect(theirs.bucket.engine.topology, theirs, new)
        is_cut = theirs is not None and theirs.is_split and needs_nothing
        _blend(ours.range, new.reshape(-1) if is_cut else new.reshape(-1)[ours.start : ours.stop], decay)
    buffers = dict(source.named_buffers())
    for name, buffer in engine.root.named_buffers():
        if name in buffers and buffers[name].shape == buffer.shape:
            _blend(buffer, buffers[name], decay)


def _pair_weights(engine: Engine, source: nn.Module) -> list[tuple[Weight, Weight | None, torch.Tensor]]:
    theirs = {
        f"{prefix}.{name}".lstrip("."): parameter
        for prefix, module in source.named_modules(remove_duplicate=False)
        for name, parameter in dict.items(module._parameters)
        if parameter is not None
    }
    shapes = {name: (find_weight(parameter) or parameter).shape for name, parameter in theirs.items()}
    if unmatched := [weight.name for weight in engine.weights if shapes.get(weight.name) != weight.shape]:
        raise ShardingError(
            f"update_ema() finds no parameter of the same name and shape in the source for {some_of(unmatched)}. "
            "Pass a model of the same structure."
        )
    return [(weight, find_weight(theirs[weight.name]), theirs[weight.name]) for weight in engine.weights]


def _blend(average: torch.Tensor, new: torch.Tensor, decay: float) -> None:
    if average.is_floating_point() or average.is_complex():
        # Unlike a weighted sum, this leaves equal values exactly as they are. Infinities stay too.
        new = new.to(average)
        average.copy_(torch.where(average == new, new, average.lerp(new, 1 - decay)))
    else:
        average.copy_(new)
