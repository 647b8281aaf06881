"""Lightning's checkpoints, with no rank holding all of the weights: its own file, mapped, or a folder of ours.

A folder has what `model.save` writes. Its `extra` is Lightning's file, less what the folder has itself.
"""

from __future__ import annotations

import io
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import fsspec
import torch
from torch import nn

from anyshard import nested
from anyshard.errors import ShardingError, some_of
from anyshard.formats.groups import parts_in
from anyshard.formats.manifest import MANIFEST
from anyshard.formats.reader import read_first_extra
from anyshard.formats.storage import as_location, for_reading
from anyshard.state import ShardedState, find_param, sharded_states_in
from anyshard.tensors.tensor import storage_behind


def the_model_among(objects: Iterable[object]) -> ShardedState:
    states = list(dict.fromkeys(sharded for each in objects for sharded in sharded_states_in(each)))
    if len(states) != 1:
        raise ShardingError(
            f"A sharded checkpoint holds one sharded model, and this one would hold {len(states)}. Save each by "
            "itself, or drop sharded_checkpoints."
        )
    return states[0]


def without_weights_of(sharded: ShardedState, state: Mapping[str, Any]) -> dict[str, Any]:
    """What a hook has put in place of a weight stays, and is loaded over it."""
    own = {storage_behind(param.parameter) for param in sharded.params} - {None}
    return {key: value for key, value in state.items() if storage_behind(value) not in own}


def save_folder(sharded: ShardedState, path: Any, optimizers: Mapping[str, Any], rest: Mapping[str, Any]) -> None:
    """As in Lightning's file, the first rank's `rest` counts."""
    extra = None
    with sharded.topology.roll_call.sharing_errors("Saving a checkpoint"):
        if sharded.topology.everyone.rank == 0:
            torch.save(rest, file := io.BytesIO())
            extra = torch.frombuffer(file.getbuffer(), dtype=torch.uint8)
    sharded.front.save(path, optimizers, extra)


def is_folder(path: Any) -> bool:
    system, name = fsspec.core.url_to_fs(str(path))
    return bool(system.exists(f"{name}/{MANIFEST}") or parts_in(as_location(path)))


def read_rest(folder: Any, weights_only: bool | None) -> Any:
    file = read_first_extra(for_reading(as_location(folder)))
    if not isinstance(file, torch.Tensor):
        raise ShardingError(f"Lightning did not save {str(folder)!r}. To start from its weights, pass it as init.")
    return torch.load(io.BytesIO(file.numpy().tobytes()), map_location="cpu", weights_only=weights_only is not False)


def load_rest(module: nn.Module, rest: Mapping[str, Any], strict: bool) -> None:
    """What `without_weights_of` has left."""
    missing, unexpected = module.load_state_dict(rest, strict=False)
    sharded = {name for name, each in module.named_parameters(remove_duplicate=False) if find_param(each)}
    if strict and (odd := [*(name for name in missing if name not in sharded), *unexpected]):
        raise ShardingError(f"Only one of the model and the checkpoint has {some_of(odd)}. Build it as it was saved.")


def map_file(path: Any, weights_only: bool | None, large: Collection[str] | None) -> Any:
    """The entries in `large`, or else all, stay on disk. Keep none of them, since the file may be written again."""
    checkpoint = torch.load(path, map_location="cpu", weights_only=weights_only, mmap=True)
    for key in checkpoint.keys() - large if large is not None else ():
        checkpoint[key] = nested.converted(checkpoint[key], torch.clone)
    return checkpoint


def load_optimizer(optimizer: Any, mapped: Any) -> None:
    optimizer.load_state_dict(mapped)  # which keeps the very tensors, unless it splits them
    for state in optimizer.state.values():
        state.update(nested.converted(state, lambda each: each.clone() if type(each) is torch.Tensor else each))
