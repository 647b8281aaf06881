"""Finds what sharding has left whole on this rank, and says why."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from anyshard.backends.wrapping import FlatModule
from anyshard.plan.cost import reduce_dtype_of
from anyshard.plan.layout import BucketPlan, item_size
from anyshard.plan.names import unwrapped
from anyshard.state import ShardedState, find_param, sharded_states_among
from anyshard.verification.watching import living, outermost_modules, own_parameters
from anyshard.versions.storages import storage_id

#: Bytes, and what they are.
Whole = tuple[int, str]
#: As shares of the sharded weights: the least that is worth a line, and the least that makes a unit large.
_WORTH_A_LINE, _LARGE_UNIT = 0.02, 1 / 3


def find_whole(known: list[ShardedState]) -> list[Whole]:
    """The largest first."""
    roots = [root for root in outermost_modules() if not any(isinstance(each, FlatModule) for each in root.modules())]
    # An outer wrap may have taken some over, and no module has their parameters then.
    models = [each for each in dict.fromkeys(state for root in roots for state in _models_in(root)) if each in known]
    found = [*(each for model in models for each in _by_plan(model)), *_PlainTensors(models).find(roots)]
    least = _WORTH_A_LINE * sum(_stored(bucket) for model in models for bucket in model.plan.buckets())
    return sorted((each for each in found if each[0] > least), reverse=True)


def _parameters_of(root: nn.Module) -> dict[str, torch.Tensor]:
    places = ((path, own_parameters(module)) for path, module in root.named_modules())
    return {f"{path}.{name}".lstrip("."): each for path, own in places for name, each in own.items()}


def _models_in(root: nn.Module) -> list[ShardedState]:
    return sharded_states_among(_parameters_of(root).values())


def _stored(bucket: BucketPlan) -> int:
    return bucket.length * item_size(bucket.dtype)


def _gathered(buckets: Iterable[BucketPlan]) -> int:
    return sum(each.length * item_size(each.compute_dtype) for each in buckets if each.shard_size > 1)


def _name_of(module: nn.Module) -> str:
    return type(unwrapped(module)).__name__


def _by_plan(model: ShardedState) -> Iterator[Whole]:
    plan, name = model.plan, _name_of(model.root)
    kept: collections.Counter[str] = collections.Counter()
    for bucket in plan.buckets():
        if bucket.shard_size == 1:
            alone = "there is one rank" if plan.world_size == 1 else "this backend or strategy does not shard"
            kept[bucket.whole_because or alone] += _stored(bucket)
    for reason, size in kept.items():
        yield size, f"{name}'s weights, besides their gradients and optimizer state: {reason}"
    if model.has_set_aside:
        split = (each for each in plan.buckets() if each.trainable and each.shard_size > 1)
        size = sum(each.length * item_size(reduce_dtype_of(each, model.config)) for each in split)
        yield size, f"{name}'s gradients, which add up under no_sync. Without it, each backward shards them"
    if plan.strategy == "grad_op":
        yield _gathered(plan.buckets()), f"{name}'s weights from forward to backward, as strategy grad_op asks"
        return
    budgeted = [bucket for unit in plan.units if unit.name in plan.budgeted for bucket in unit.buckets]
    yield _gathered(budgeted), f"{name}'s weights, which memory_budget keeps gathered"
    unit = max(plan.units, key=lambda each: _gathered(each.buckets))
    if (size := _gathered(unit.buckets)) > _LARGE_UNIT * _gathered(plan.buckets()) and unit.name not in plan.budgeted:
        which = f"the unit {unit.label!r}" if unit.label else "the root unit"
        share = size / _gathered(plan.buckets())
        yield size, f"weights while {which} runs, which has {share:.0%} of {name}. The option `units` can split it"


def _is_plain(tensor: Any) -> bool:
    is_dense = type(tensor) in (torch.Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_nested
    return is_dense and not tensor.is_meta and find_param(tensor) is None


def _shapes(named: Iterable[tuple[str, Any]]) -> set[tuple[str, tuple[int, ...]]]:
    """With the last two parts of each name, since an average may have the model as a child."""
    return {(".".join(name.split(".")[-2:]), tuple(shape)) for name, shape in named}


class _PlainTensors:
    """Each piece of memory counts once."""

    def __init__(self, models: list[ShardedState]) -> None:
        self._models = models
        self._seen = {storage_id(group.shard) for model in models for group in model.groups}
        optimizers = (each for each in living(torch.optim.Optimizer) if "state" in vars(each))
        self._states = {id(key): state for each in optimizers for key, state in each.state.items()}

    def _take(self, tensors: Iterable[Any]) -> int:
        new = {storage_id(each): each for each in filter(_is_plain, tensors) if storage_id(each) not in self._seen}
        self._seen.update(new)
        return sum(each.numel() * each.element_size() for each in new.values())

    def _take_trained(self, parameters: Iterable[Any]) -> int:
        """With their gradients and optimizer state."""
        tensors = []
        for parameter in filter(_is_plain, parameters):
            state = self._states.get(id(parameter))
            tensors += [parameter, parameter.grad, *(state.values() if isinstance(state, dict) else ())]
        return self._take(tensors)

    def find(self, roots: list[nn.Module]) -> Iterator[Whole]:
        for model in self._models:
            name = _name_of(model.root)
            yield self._take(model.root.buffers()), f"{name}'s buffers, which are never sharded"
            yield self._take_trained(_parameters_of(model.root).values()), f"{name}'s parameters that the wrap ignores"
        has_gpu = any(model.topology.device.type == "cuda" for model in self._models)
        for root in roots:
            for module in _never_wrapped(root):
                size = self._take_trained(_parameters_of(module).values()) + self._take(module.buffers())
                is_aside = has_gpu and not any(each.is_cuda for each in _parameters_of(module).values())
                yield size, "host memory for " * is_aside + self._describe(module)
        yield from self._loose_copies()

    def _describe(self, module: nn.Module) -> str:
        shapes = _shapes((name, each.shape) for name, each in _parameters_of(module).items())
        for model in self._models:
            if (own := _shapes((each.name, each.shape) for each in model.params if "." in each.name)) and own <= shapes:
                return (
                    f"a second {_name_of(model.root)}, such as an average, from before the wrap or built apart. A copy "
                    "of the wrapped model is sharded"
                )
        return f"{_name_of(module)}, which was never wrapped"

    def _loose_copies(self) -> Iterator[Whole]:
        """Tensors in no module that have the shapes of most of a model's weights."""
        for model in self._models:
            for each in model.params:
                state = self._states.get(id(each.shown))
                self._take([each.gradient_part(), *(state.values() if isinstance(state, dict) else ())])
        by_shape = collections.defaultdict(list)
        for tensor in filter(_is_plain, living(torch.Tensor)):
            if tensor._base is None and storage_id(tensor) not in self._seen:
                by_shape[tensor.shape].append(tensor)
        for model in self._models:
            split = [each for each in model.params if each.layout.shard_size > 1]
            wanted = collections.Counter(each.shape for each in split)
            found = sum(min(count, len(by_shape[shape])) * shape.numel() for shape, count in wanted.items())
            if found > 0.9 * sum(each.slot.numel for each in split):
                largest = max(wanted, key=lambda shape: shape.numel())  # an input may have the shape of a bias
                copies = max(len(by_shape[largest]) // wanted[largest], 1)
                yield (
                    self._take(each for shape, count in wanted.items() for each in by_shape[shape][: count * copies]),
                    f"tensors with the shapes of {_name_of(model.root)}'s weights, such as an average or a loaded "
                    "state dict. Copy them after the wrap, or delete them",
                )


def _never_wrapped(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that have no sharded parameter."""
    if not _models_in(module):
        yield module
    elif any(map(_is_plain, _parameters_of(module).values())):
        for child in module.children():
            yield from _never_wrapped(child)
