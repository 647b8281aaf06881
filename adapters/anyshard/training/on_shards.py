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
from anyshard.tensors.tensor import GlobalTensor, storages_behind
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
        elif type(entries) is dict or isinstance(entries, dict):
            parts = given[param_of[identity]] = {**entries}
            for name in parts:
                cls = type(parts[name])  # quicker than isinstance, and nearly always one of these two
                if cls is GlobalTensor or (cls is not torch.Tensor and issubclass(cls, GlobalTensor)):
                    parts[name] = parts[name]._anyshard_view.cell.storage.part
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
        _take_back(state, shown, given, params)


def _take_back(state: Any, shown: Any, given: dict[ShardedParam, Any], params: Sequence[ShardedParam]) -> None:
    """What the step has added to the state, or replaced there."""
    left = dict(zip(map(id, shown), shown.items()))
    # Not in the state's order, since all ranks must make new global tensors in the same.
    for param, identity in zip(params, map(id, [param.local for param in params])):
        if identity not in left:
            continue
        entries, before = left[identity][1], given[param] if param in given else {}  # noqa: SIM401, which is slower
        del left[identity]
        for name in entries:
            if name not in before or entries[name] is not before[name]:
                value = entries[name]
                is_part = param.is_split and name != "step" and isinstance(value, torch.Tensor) and value.dim() == 1
                state[param.parameter][name] = as_global(param, value) if is_part else value
    state.update(left.values())


def shard_state(optimizer: Any) -> tuple[list[Any], list[Any]]:
    """Splits the entries that have a parameter's shape as that is split, and returns them.

    With them come the numbers in the state, such as Adam's `step`, of which each rank has its own.
    """
    found, numbers = list[Any](), list[Any]()
    state, rows = list(optimizer.state.items()), []
    for (parameter, entries), own in zip(state, storages_behind([parameter for parameter, _ in state])):
        if own is None and isinstance(parameter, torch.Tensor):  # a whole weight is its rank's own affair
            continue
        if type(entries) is dict or isinstance(entries, dict):
            for name in entries:
                rows += [(entries[name], None if name == "step" else own, parameter, entries, name)]
        else:
            rows += [(entries, None, parameter, entries, "")]
    for (value, own, parameter, entries, name), storage in zip(rows, storages_behind([row[0] for row in rows])):
        if storage is not None and own is not None and storage.synchronizer is own.synchronizer:
            is_alike = storage.split is own.split or storage.split == own.split  # the first is much quicker
        else:
            is_alike = False
        if is_alike:
            found += [value]
        elif (type(value) is torch.Tensor and not value.ndim) or isinstance(value, (int, float)):
            numbers += [value]
        elif own is not None and isinstance(value, torch.Tensor) and value.shape == parameter.shape:
            entries[name] = _split_in_place(parameter, value)
            found += [entries[name]]
    return found, numbers


def split_plain_state(parameter: torch.Tensor, entries: dict[str, Any]) -> None:
    """As `shard_state`, for one parameter and in the middle of a step."""
    for name, value in list(entries.items()):
        if type(value) is torch.Tensor and name != "step" and value.shape == parameter.shape:
            entries[name] = _split_in_place(parameter, value)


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


def split_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    split = torch.zeros_like(parameter.data, dtype=value.dtype).copy_(value.detach())
    mark_as_state(split)
    return split


def mark_as_state(value: object) -> None:
    if isinstance(value, GlobalTensor):
        value._anyshard_view.cell.storage.is_state = True
