"""A moving average of another model's weights."""

from __future__ import annotations

import torch
from torch import nn

from anyshard.errors import ShardingError, some_of
from anyshard.plan.ignored import is_ignored
from anyshard.state import (
    ShardedParam,
    ShardedState,
    find_param,
    parameters_by_name,
    parameters_of,
    sharded_states_among,
)
from anyshard.tensors.dispatch import gathered_if_dtensor
from anyshard.tensors.tensor import GlobalTensor

_Pairs = list[tuple[ShardedParam, "ShardedParam | None", torch.Tensor]]


def _lies_alike(ours: ShardedParam, theirs: ShardedParam) -> bool:
    """Decided from the plans, so that every rank gives the same answer."""
    return ours.layout.shard_size == theirs.layout.shard_size and ours.split == theirs.split


@torch.no_grad()
def update_ema(sharded: ShardedState, source: nn.Module, decay: float) -> None:
    if not 0 <= decay <= 1:
        raise ShardingError(f"decay={decay!r} is not valid: it must lie between 0 and 1.")
    sharded.settle()
    pairs = _pair_weights(sharded, source)
    sharded_names = {name for name, parameter in parameters_by_name(source).items() if find_param(parameter)}
    for other in sharded_states_among(parameter for _, _, parameter in pairs):
        other.require_all("update_ema()")
    for name, parameter in parameters_of(sharded.root).items():
        if is_ignored(parameter) and name in sharded_names:
            raise ShardingError(f"{name!r} is each rank's own here, and sharded in the source. Ignore it in both.")
    copies = [(ours, new) for ours, theirs, new in pairs if theirs is None and isinstance(new, GlobalTensor)]
    if copies:
        raise ShardingError(f"The source's {copies[0][0].name!r} belongs to a copy of a sharded model. Pass the model.")
    with sharded.writing_shards("update_ema()"):
        _update(sharded, source, pairs, decay)
    for inner, prefix in sharded.inner_prefixes().items():
        if inner.outer is sharded:
            update_ema(inner, source.get_submodule(prefix[:-1]), decay)


def _update(sharded: ShardedState, source: nn.Module, pairs: _Pairs, decay: float) -> None:
    is_local = [theirs is None or not theirs.is_split or _lies_alike(ours, theirs) for ours, theirs, _ in pairs]
    if not all(is_local):
        sharded.announce("update_ema()")
    for (ours, theirs, parameter), needs_nothing in zip(pairs, is_local):
        new = gathered_if_dtensor(parameter.detach()) if theirs is None else theirs.shard
        if theirs is not None and not needs_nothing:
            new = theirs.gather(new)
        is_cut = theirs is not None and theirs.is_split and needs_nothing
        _blend(ours.shard, new if is_cut else ours.cut(new), decay)
    ignored = [(name, each) for name, each in parameters_of(sharded.root).items() if is_ignored(each)]
    sources = {**parameters_by_name(source), **dict(source.named_buffers())}
    of_inner = tuple(sharded.inner_prefixes().values())
    for name, own in (*ignored, *sharded.root.named_buffers()):
        if name in sources and not name.startswith(of_inner) and sources[name].shape == own.shape:
            _blend(own, sources[name], decay)


def _pair_weights(sharded: ShardedState, source: nn.Module) -> _Pairs:
    theirs = parameters_by_name(source)
    shapes = {name: (find_param(parameter) or parameter).shape for name, parameter in theirs.items()}
    if unmatched := [param.name for param in sharded.params if shapes.get(param.name) != param.shape]:
        raise ShardingError(
            f"update_ema() finds no parameter of the same name and shape in the source for {some_of(unmatched)}. "
            "Pass a model of the same structure."
        )
    return [(param, find_param(theirs[param.name]), theirs[param.name]) for param in sharded.params]


def _blend(average: torch.Tensor, new: torch.Tensor, decay: float) -> None:
    if average.is_floating_point() or average.is_complex():
        # Unlike a weighted sum, this leaves equal values exactly as they are. Infinities stay too.
        new = new.to(average)
        average.copy_(torch.where(average == new, new, average.lerp(new, 1 - decay)))
    else:
        average.copy_(new)
