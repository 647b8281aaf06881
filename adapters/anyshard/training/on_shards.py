"""Runs an elementwise optimizer on the shards of global parameters. Nothing is gathered."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.state import ShardedParam, as_global
from anyshard.tensors.protocols import try_becoming_global
from anyshard.tensors.shared_memory import mirror_in, watch_memory
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tensor import GlobalTensor, storage_behind
from anyshard.training.stand_ins import standing_in
from anyshard.versions.optim import empty_ones_first


def step_on_shards(optimizer: Any, step: Callable[[Any], object], params: Sequence[ShardedParam]) -> None:
    """On all ranks, within `writing_shards`. The state must be split as the parameters are."""
    # By id, since a tensor's hash runs Python.
    state, param_of = optimizer.state, dict(zip(map(id, [param.parameter for param in params]), params))
    shown: Any = collections.defaultdict(dict)
    given: dict[ShardedParam, dict[str, Any]] = {}
    known = list(state.items())  # another thread's look at it may add an entry
    for (key, entries), identity in zip(known, map(id, [key for key, _ in known])):
        if identity not in param_of:
            shown[key] = entries
        elif isinstance(entries, dict):
            parts = given[param_of[identity]] = {
                name: value._anyshard_view.cell.storage.part if isinstance(value, GlobalTensor) else value
                for name, value in entries.items()
            }
            shown[param_of[identity].local] = {**parts}
        else:
            raise ShardingError(
                f"{type(optimizer).__name__} keeps a {type(entries).__name__} as the state of "
                f"{param_of[identity].name!r}, and only a dict can be run on the shards. Build it without "
                "elementwise=True."
            )

    def replace(members: list[Any]) -> dict[int, Any]:
        pairs = zip(map(id, members), members)
        return empty_ones_first(
            [param_of[identity].local if identity in param_of else each for identity, each in pairs]
        )

    try:
        with standing_in(optimizer, shown, replace) as stand_in:
            step(stand_in)
    finally:
        left = {id(key): (key, entries) for key, entries in shown.items()}
        for param in params:  # not in the state's order, since all ranks must make new global tensors in the same
            before = given.get(param, {})
            for name, value in left.pop(id(param.local), (None, before))[1].items():
                if name not in before or value is not before[name]:
                    is_part = param.is_split and name != "step" and isinstance(value, torch.Tensor) and value.dim() == 1
                    state[param.parameter][name] = as_global(param, value) if is_part else value
        state.update(left.values())


def shard_state(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """Splits the entries that have a parameter's shape as that is split, and returns them.

    With them come the numbers in the state, such as Adam's `step`, of which each rank has its own.
    """
    found, numbers = list[Any](), list[Any]()
    for parameter, entries in list(optimizer.state.items()):
        own = storage_behind(parameter)
        if own is None and isinstance(parameter, torch.Tensor):  # a whole weight is its rank's own affair
            continue
        can_split = own is not None and isinstance(entries, dict)
        for name, value in entries.items() if can_split or isinstance(entries, dict) else [("", entries)]:
            if type(value) is torch.Tensor and not value.ndim:
                numbers += [value]
            elif can_split and name != "step" and _is_split_alike(value, own):
                found += [value]
            elif isinstance(value, (int, float)):
                numbers += [value]
            elif can_split and name != "step" and isinstance(value, torch.Tensor) and value.shape == parameter.shape:
                entries[name] = _split_in_place(parameter, value)
                found += [entries[name]]
    return found, numbers


def values_of(numbers: list[Any], synchronizer: Synchronizer) -> list[Any]:
    """Those on a GPU are compared later, so that the host need not wait."""
    tensors = [each for each in numbers if type(each) is torch.Tensor]
    if on_gpu := [each for each in tensors if each.is_cuda]:
        synchronizer.assumed_equal.note(torch.stack(on_gpu), synchronizer.round, "optimizer.step()")
    plain = [each for each in numbers if type(each) is not torch.Tensor]
    return [*plain, *map(torch.Tensor.item, [each for each in tensors if not each.is_cuda])]


def _split_in_place(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Whoever else has the entry, as an earlier `state_dict()` may, goes on seeing its values."""
    split: Any = split_like(parameter, value)
    if type(value) is not torch.Tensor or value.requires_grad or value.layout != torch.strided:
        return split  # type: ignore[no-any-return]
    if value.device == split.device and isinstance(split, GlobalTensor):
        memory, view = watch_memory(value.detach()), split._anyshard_view
        if try_becoming_global(value, view):
            split = value
        if (old := memory()) is not None:
            mirror_in(view.cell.storage, old)
    return split  # type: ignore[no-any-return]


def _is_split_alike(value: object, own: Any) -> bool:
    storage = storage_behind(value)
    if storage is None or storage.synchronizer is not own.synchronizer:
        return False
    return storage.split is own.split or bool(storage.split == own.split)  # the first is much quicker


def split_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    split = torch.zeros_like(parameter.data, dtype=value.dtype).copy_(value.detach())
    mark_as_state(split)
    return split


def mark_as_state(value: object) -> None:
    if isinstance(value, GlobalTensor):
        value._anyshard_view.cell.storage.is_state = True
