"""Runs an elementwise optimizer on the shards of global parameters. Nothing is gathered."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.state import ShardedParam, as_global
from anyshard.tensors.protocols import try_becoming_global
from anyshard.tensors.shared_memory import mirror_in, watch_memory
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tensor import GlobalTensor, storage_behind
from anyshard.training.stand_ins import standing_in
from anyshard.versions.optim import empty_ones_first


def step_on_shards(optimizer: Any, step: Callable[[Any], object], params: Mapping[Any, ShardedParam]) -> None:
    """On all ranks, within `writing_shards`. The state must be split as the parameters are."""
    state, param_of = optimizer.state, {id(parameter): param for parameter, param in params.items()}
    shown: Any = collections.defaultdict(dict)
    given = {}
    for key, entries in list(state.items()):  # another thread's look at it may add an entry
        if (param := param_of.get(id(key))) is None:
            shown[key] = entries
        elif not isinstance(entries, dict):
            raise ShardingError(
                f"{type(optimizer).__name__} keeps a {type(entries).__name__} as the state of {param.name!r}, and only "
                "a dict can be run on the shards. Build it without elementwise=True."
            )
        else:
            given[param] = _parts(entries)
            shown[param.local] = given[param].copy()

    def replace(members: list[Any]) -> dict[int, Any]:
        return empty_ones_first([param_of[id(each)].local if id(each) in param_of else each for each in members])

    try:
        with standing_in(optimizer, shown, replace) as stand_in:
            step(stand_in)
    finally:
        for parameter, param in params.items():
            before = given.get(param, {})
            for name, value in shown.pop(param.local, before).items():
                if name not in before or value is not before[name]:
                    is_part = param.is_split and name != "step" and isinstance(value, torch.Tensor) and value.dim() == 1
                    state[parameter][name] = as_global(param, value) if is_part else value
        state.update(shown)


def _parts(entries: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value._anyshard_view.cell.storage.part if isinstance(value, GlobalTensor) else value
        for name, value in entries.items()
    }


def shard_state(optimizer: Any) -> list[Any]:
    """Splits the entries that have a parameter's shape as that is split, and returns them."""
    found = []
    for parameter, entries in list(optimizer.state.items()):
        if (own := storage_behind(parameter)) is None or not isinstance(entries, dict):
            continue
        for name, value in entries.items():
            if name == "step":
                continue
            if not _is_split_alike(storage_behind(value), own):
                if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
                    continue
                entries[name] = _split_in_place(parameter, value)
            found.append(entries[name])
    return found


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


def scalars_of(optimizer: Any, synchronizer: Synchronizer) -> list[Any]:
    """The numbers in the state, such as Adam's `step`, of which each rank has its own. It does not wait for a GPU."""
    found, on_gpu = [], []
    for key, entries in list(optimizer.state.items()):
        if isinstance(key, torch.Tensor) and storage_behind(key) is None:  # a whole weight is its rank's own affair
            continue
        for value in entries.values() if isinstance(entries, dict) else [entries]:
            if isinstance(value, (int, float)):
                found.append(value)
            elif type(value) is torch.Tensor and not value.dim():
                if value.is_cuda:
                    on_gpu.append(value)
                else:
                    found.append(value.item())
    if on_gpu:
        synchronizer.assumed_equal.note(torch.stack(on_gpu), synchronizer.round, "optimizer.step()")
    return found


def _is_split_alike(storage: GlobalStorage | None, own: GlobalStorage) -> bool:
    if storage is None or storage.synchronizer is not own.synchronizer:
        return False
    return storage.split is own.split or storage.split == own.split  # the first is much quicker


def split_like(parameter: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    split = torch.zeros_like(parameter.data, dtype=value.dtype).copy_(value.detach())
    mark_as_state(split)
    return split


def mark_as_state(value: object) -> None:
    if isinstance(value, GlobalTensor):
        value._anyshard_view.cell.storage.is_state = True
