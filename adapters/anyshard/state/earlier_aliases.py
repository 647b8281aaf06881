"""Tensors from before the wrap that share a weight's memory, as those of a `state_dict()` do. They keep its value."""

from __future__ import annotations

import collections
import gc
from collections.abc import Mapping
from typing import Callable

import torch

from anyshard.state.global_parameter import weight_of
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.tensors.shared_memory import Mirror
from anyshard.tensors.tensor import VIEW, GlobalTensor, GlobalView, Window, make
from anyshard.versions.storages import is_resizable, storage_id, storage_of
from anyshard.versions.subclasses import as_plain_tensors, try_swapping, write_data

#: For each parameter, what gives its former memory while anything has that.
FormerMemory = Mapping[ShardedParam, Callable[[], "torch.Tensor | None"]]


@torch.no_grad()
def keep_earlier_aliases(sharded: ShardedState) -> None:
    """Those that can, become global tensors. For any others a whole copy is kept in step."""
    former, sharded.former_memory = sharded.former_memory, {}
    for param in _convert_aliases(former):
        old, storage = former[param](), weight_of(param).storage
        if old is None:
            continue
        if param.is_split:
            Mirror(storage, old.view(-1) if old.is_contiguous() else old, is_behind=True).follow()
        else:
            param.assign(old.copy_(param.local))


def _convert_aliases(former: FormerMemory) -> list[ShardedParam]:
    """Returns the parameters that may have other aliases."""
    olds = {param: old for param, revive in former.items() if (old := revive()) is not None and old.numel()}
    tensors, left = _tensors_sharing(list(olds.values())) if olds else {}, []
    for param, old in olds.items():
        aliases = [each for each in tensors[storage_id(old)] if _overlaps(each, old)]
        converted = [_try_converting(alias, old, param) for alias in aliases]
        # A larger storage, such as a mapped file, also lives on for what else lies in it.
        is_alone_in_storage = storage_of(old).nbytes() == old.numel() * old.element_size()
        if is_alone_in_storage or not all(converted):
            left.append(param)
    return left


def _tensors_sharing(olds: list[torch.Tensor]) -> dict[int, list[torch.Tensor]]:
    found: dict[int, list[torch.Tensor]] = collections.defaultdict(list)
    wanted, own = set(map(storage_id, olds)), set(map(id, olds))
    for each in gc.get_objects():
        if type(each) in (torch.Tensor, torch.nn.Parameter) and id(each) not in own:
            try:
                key = storage_id(each)
            except RuntimeError:  # it is sparse, say
                continue
            if key in wanted:
                found[key].append(each)
    return found


def _bytes_reached(tensor: torch.Tensor) -> range:
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size())


def _overlaps(first: torch.Tensor, second: torch.Tensor) -> bool:
    ours, theirs = _bytes_reached(first), _bytes_reached(second)
    return bool(first.numel()) and ours.start < theirs.stop and theirs.start < ours.stop


def _try_converting(alias: torch.Tensor, old: torch.Tensor, param: ShardedParam) -> bool:
    reach, room = _bytes_reached(alias), _bytes_reached(old)
    is_within = alias.dtype == old.dtype and room.start <= reach.start and reach.stop <= room.stop
    is_whole = (reach, alias.shape, alias.stride()) == (room, old.shape, old.stride())
    if type(alias) is not torch.Tensor or alias.requires_grad or not is_within or not (is_whole or old.is_contiguous()):
        return False
    if not is_resizable(storage_of(alias)):  # a NumPy array may depend on this very object
        return False
    window = None if is_whole else Window(alias.shape, alias.stride(), (reach.start - room.start) // old.element_size())
    own = param.parameter._anyshard_view  # type: ignore[attr-defined]
    view = GlobalView(own.cell, alias.shape, window, own.base)
    if not param.is_split:
        write_data(alias, view.of(param.shard))
        param.track_alias(alias)
        return True
    with as_plain_tensors():
        if not try_swapping(alias, make(view)):
            return False
    vars(alias)[VIEW], alias.__class__ = view, GlobalTensor
    return True
