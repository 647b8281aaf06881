"""Loads a checkpoint into a live model. Nothing changes until every rank has read and checked its part."""

from __future__ import annotations

import dataclasses
import os
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.background import BACKGROUND
from anyshard.checkpoint.live import buffers_of, by_key, group_names, ignored_of, names_of, stateful_modules
from anyshard.checkpoint.optimizer_state import by_position, groups_in
from anyshard.checkpoint.optimizer_values import finish_loading, own_states
from anyshard.checkpoint.sameness import require_same_save, require_unchanged
from anyshard.config import class_path
from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.formats.contents import Contents, OptimizerRecord, StoredTensor, in_memory
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.equality import same_value
from anyshard.formats.foreign.target import STATE_SUFFIXES
from anyshard.formats.storage import Location, as_location
from anyshard.plan.names import plain_name
from anyshard.state import ShardedParam, ShardedState, skeleton_of

_CALL = "load()"
# How an optimizer runs here, as opposed to what it computes.
_LOCAL_SETTINGS = ("params", "param_names", "fused", "foreach", "capturable", "differentiable")
# Other tools do not save the optimizer's class, but these give it away.
_TELLING_SETTINGS = ("betas", "momentum", "alpha", "rho", "lr_decay")


def load(sharded: ShardedState, source: str | os.PathLike[str], optimizer: Any, with_model: bool = True) -> Any:
    roll_call = sharded.topology.roll_call
    BACKGROUND.finish(roll_call, _CALL)
    with roll_call.sharing_errors(_CALL):
        sharded.settle()
    with roll_call.sharing_errors(_CALL):
        path, optimizers = as_location(source), by_key(optimizer)
        groups = {key: group_names(sharded, each) for key, each in optimizers.items()}
        units = [unit.name for unit in sharded.plan.units if unit.name]
        turn = roll_call.rank, len(roll_call.ranks)
        hints = Hints(lambda: skeleton_of(sharded.root), units, groups, weights_only=not optimizers, turn=turn)
        contents = with_names_of(sharded.root, open_checkpoint(path, hints))
    identity = require_same_save(roll_call, _CALL, contents, path)
    with roll_call.sharing_errors(_CALL):
        warn_of_notes(contents, roll_call.rank)
        extra = in_memory(contents.extras[roll_call.rank if len(contents.extras) == len(roll_call.ranks) else 0])
        buffers = buffers_of(sharded) | {
            name: each for name, each in ignored_of(sharded).items() if name in contents.tensors
        }
        shapes = {param.slot.names: param.shape for param in sharded.params}
        check_fit(contents, shapes | {(name,): buffer.shape for name, buffer in buffers.items()}, path)
        if not with_model:
            contents = dataclasses.replace(contents, tensors={}, module_state={})
        ranges = {w: stored.read(w.start, w.stop) for w in sharded.params if (stored := stored_for(contents, w))}
        whole = {name: contents.tensors[name].whole() for name in buffers if name in contents.tensors}
        for param, data in ranges.items():
            _check_still_tied(contents, param, data)
        states = {
            key: _stage_optimizer(sharded, each, _record(contents, key, path)) for key, each in optimizers.items()
        }
        require_unchanged(contents, identity)
    with roll_call.sharing_errors(_CALL), sharded.writing_shards(_CALL), torch.no_grad():
        for param, data in ranges.items():
            param.local.view(-1).copy_(data)
        for name, data in whole.items():
            buffers[name].copy_(data)
        load_module_state(sharded, contents)
    for state in states.values():
        finish_loading(state)
    with roll_call.sharing_errors(_CALL):
        for key, each in optimizers.items():
            each.load_state_dict(states.pop(key))
    return extra


def with_names_of(root: nn.Module, contents: Contents) -> Contents:
    """The model, or an older checkpoint, may have names with parts from wrappers for recomputation or compiling."""
    modules = root.named_modules(remove_duplicate=False)
    paths = {plain_name(path): path for path, _ in modules}  # a wrapper's child comes after it

    def renamed(name: str) -> str:
        owner, _, last = plain_name(name).rpartition(".")
        return f"{paths[owner]}.{last}".lstrip(".") if owner in paths else name

    contents.tensors = {renamed(name): tensor for name, tensor in contents.tensors.items()}
    contents.module_state = {renamed(name): state for name, state in contents.module_state.items()}
    contents.omitted = [*map(renamed, contents.omitted)]
    for record in contents.optimizers.values():
        record.state = {renamed(name): state for name, state in record.state.items()}
        record.groups = [{**group, "params": [*map(renamed, group["params"])]} for group in record.groups]
    return contents


def warn_of_notes(contents: Contents, rank: int) -> None:
    """Nobody expects a model to load a tokenizer, so only what may hold tensors is named as left out."""
    contents.left_out = [path for path in contents.left_out if path.suffix.lower() in STATE_SUFFIXES]
    for note in contents.all_notes if rank == 0 else ():
        warnings.warn(f"anyshard: {note}", stacklevel=4)


def load_module_state(sharded: ShardedState, contents: Contents) -> None:
    for key, module in stateful_modules(sharded).items():
        if key in contents.module_state:
            module.set_extra_state(contents.module_state[key])


def stored_for(contents: Contents, param: ShardedParam) -> StoredTensor | None:
    """A tied weight may be stored under any one of its names."""
    return next((contents.tensors[name] for name in param.slot.names if name in contents.tensors), None)


def check_fit(contents: Contents, shapes: Mapping[tuple[str, ...], Collection[int]], path: Location) -> None:
    """`shapes` has each of the model's tensors under all its names."""
    known = {name: tuple(shape) for names, shape in shapes.items() for name in names}
    present = {*contents.tensors, *contents.omitted}
    missing = [names[0] for names in shapes if present.isdisjoint(names)]
    unexpected = [name for name in contents.tensors if name not in known]
    reshaped = [name for name, stored in contents.tensors.items() if known.get(name, stored.shape) != stored.shape]
    problems = []
    if missing:
        problems.append(f"It lacks {some_of(missing)}.{did_you_mean(missing[0], unexpected)}")
    if unexpected:
        problems.append(f"It has {some_of(unexpected)}, which the model lacks.")
    for name in reshaped[:3]:
        problems.append(f"Its {name!r} has shape {contents.tensors[name].shape}, and the model's has {known[name]}.")
    if problems:
        raise ShardingError(
            f"{str(path)!r} is a checkpoint of another model. {' '.join(problems)} Build the model as it was when "
            "saved, or load a part with load_state_dict(strict=False)."
        )


def _check_still_tied(contents: Contents, param: ShardedParam, data: torch.Tensor) -> None:
    first = stored_for(contents, param)
    for name in param.slot.names:
        stored = contents.tensors.get(name, first)
        if stored is not None and stored is not first and not same_value(stored.read(param.start, param.stop), data):
            raise ShardingError(
                f"The model ties {some_of(param.slot.names)}, but the checkpoint has different values for them. "
                "Build the model without that tie."
            )


def _record(contents: Contents, key: str, path: Location) -> OptimizerRecord:
    if key in contents.optimizers:
        return contents.optimizers[key]
    if not contents.optimizers:
        raise ShardingError(f"{str(path)!r} has no optimizer state. To load only its weights, pass no optimizer.")
    saved = "one optimizer, not a dict" if "" in contents.optimizers else f"a dict of {some_of(contents.optimizers)}"
    asked = f"the optimizer {key!r}" if key else "one optimizer"
    raise ShardingError(f"load() was given {asked}, but {str(path)!r} was saved with {saved}. Pass the same here.")


def _stage_optimizer(sharded: ShardedState, optimizer: Any, record: OptimizerRecord) -> dict[str, Any]:
    """This rank's part of its state dict."""
    ours, theirs = class_path(type(optimizer)), record.class_path or ""
    if ours != theirs and ours.startswith("torch.optim.") and theirs.startswith("torch.optim."):
        raise ShardingError(f"The checkpoint has the state of {theirs}, not of {ours}. Use that, or pass no optimizer.")
    first_name = {name: param.name for param in sharded.params for name in param.slot.names}
    unmatched = [({first_name.get(name, name) for name in group["params"]}, group) for group in record.groups]
    groups = []
    for index, (group, names) in enumerate(zip(optimizer.param_groups, group_names(sharded, optimizer))):
        saved = _take_group(unmatched, set(names), index)
        odd = [key for key in _TELLING_SETTINGS if (key in saved) != (key in group)]
        if odd and not theirs and "lr" in saved:
            raise ShardingError(
                f"Only one of the saved optimizer and {ours} has {odd[0]!r}, so they are of different kinds. Use the "
                "kind that was saved, or pass no optimizer."
            )
        settings = {key: value for key, value in saved.items() if key not in _LOCAL_SETTINGS}
        groups.append({**group, **settings, "params": names})
    if left := sorted(name for names, _ in unmatched for name in names):
        raise ShardingError(f"The saved optimizer also trained {some_of(left)}. Build the same groups as when saving.")
    packed = by_position(groups_in(optimizer), names_of(sharded), {"state": record.state, "param_groups": groups})
    return own_states(groups_in(optimizer), packed, "Pass no optimizer.")


def _take_group(unmatched: list[tuple[set[str], dict[str, Any]]], names: set[str], index: int) -> dict[str, Any]:
    for position, (saved_names, _) in enumerate(unmatched):
        if saved_names == names:
            return unmatched.pop(position)[1]
    closest = min((saved_names ^ names for saved_names, _ in unmatched), key=len, default=names)
    raise ShardingError(
        f"Group {index} of the optimizer matches no saved group: the closest differs in {some_of(sorted(closest))}. "
        "Build the same groups as when saving, or pass no optimizer."
    )
