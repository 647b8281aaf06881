"""The entries of an optimizer's state that have a value for each element, and so are split as the parameter is."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from anyshard.state.param import ShardedParam
from anyshard.tensors.tensor import Cell, GlobalTensor, GlobalView, make, storage_behind
from anyshard.tensors.whole import value_of

#: In a group of an optimizer's state dict, this key says that the state is one rank's part, and whose.
STAMP = "anyshard_pieces"
#: Under this key such a state dict may also have the whole state, as the plain model's optimizer keeps it.
WHOLE_STATE = "anyshard_whole_state"


def has_shape(key: str, value: object, shape: torch.Size) -> bool:
    return key != "step" and isinstance(value, torch.Tensor) and value.shape == shape


def split_entries(param: ShardedParam, state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """This rank's elements of those entries. They have the shape of the object that the optimizer holds."""
    return {key: part_of(param, value) for key, value in state.items() if has_shape(key, value, param.shown.shape)}


def part_of(param: ShardedParam, tensor: torch.Tensor) -> torch.Tensor:
    """This rank's elements of a global tensor, of a whole one, or of one that has only those."""
    if not isinstance(tensor, GlobalTensor):
        return param.cut(tensor.detach()) if tensor.shape == param.shape else tensor.detach().reshape(-1)
    storage, own = storage_behind(tensor), storage_behind(param.parameter)
    if (
        storage is not None
        and own is not None
        and (storage.synchronizer, storage.split) == (own.synchronizer, own.split)
    ):
        return storage.part  # type: ignore[no-any-return]
    return param.cut(value_of(tensor, "An optimizer's state"))


def as_global(param: ShardedParam, part: torch.Tensor) -> torch.Tensor:
    """The tensor of which each rank has given its `part`. Only within `writing_shards`."""
    synchronizer = param.parameter._anyshard_view.cell.storage.synchronizer  # type: ignore[attr-defined]
    storage = synchronizer.create_agreed(param.split, part)
    storage.is_state = True
    return make(GlobalView(Cell(storage), param.shape))
