"""Loads a checkpoint into a live model. If it fails on any rank, it fails on all, and the model is as it was."""

from __future__ import annotations

import collections
import dataclasses
import os
import warnings
from collections.abc import Mapping
from typing import Any

from torch import nn

from anyshard.checkpoint.background import BACKGROUND
from anyshard.checkpoint.backup import Backup
from anyshard.checkpoint.fit import Reach, check_fit
from anyshard.checkpoint.live import buffers_of, by_key, group_names, ignored_of, names_of, params_of
from anyshard.checkpoint.optimizer_state import by_position, groups_in
from anyshard.checkpoint.optimizer_values import finish_loading, own_states
from anyshard.checkpoint.owned import Holders
from anyshard.checkpoint.packed import take_packed
from anyshard.checkpoint.place import group_for
from anyshard.checkpoint.sameness import require_same_save, require_unchanged
from anyshard.checkpoint.walk import Walk
from anyshard.checkpoint.writes import Writes
from anyshard.config import class_path
from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import Contents, OptimizerRecord, StoredTensor, in_memory
from anyshard.formats.detect import Hints, open_checkpoint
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
        for model in sharded.family():
            model.settle()
    with roll_call.sharing_errors(_CALL):
        path, optimizers = as_location(source), by_key(optimizer)
        groups = {key: group_names(sharded, each) for key, each in optimizers.items()}
        units = [unit.name for unit in sharded.plan.units if unit.name]
        turn = roll_call.rank, len(roll_call.ranks)
        team = group_for(sharded.topology.everyone)
        hints = Hints(lambda: skeleton_of(sharded.root), units, groups, not optimizers, turn=turn, group=team)
        contents = with_names_of(sharded.root, open_checkpoint(path, hints))
    identity = require_same_save(roll_call, _CALL, contents, path)
    with roll_call.sharing_errors(_CALL):
        warn_of_notes(contents, roll_call.rank)
        extra = in_memory(contents.extras[roll_call.rank if len(contents.extras) == len(roll_call.ranks) else 0])
        whole = contents
        contents, packed = take_packed(sharded.root, Holders.of(sharded).select(whole, path), path)
        buffers = buffers_of(sharded) | {
            name: each for name, each in ignored_of(sharded).items() if name in contents.tensors
        }
        shapes = {param.slot.names: param.shape for param in params_of(sharded)}
        reach = Reach(sharded.root, contents)
        check_fit(contents, shapes | {(name,): buffer.shape for name, buffer in buffers.items()}, reach, path)
        records = {key: _record(contents, key, path) for key in optimizers}
    writes = Writes(sharded, _CALL, Backup() if reach.has_code else None, reads_first=not reach.has_code)
    with writes.all_or_nothing():
        walk = Walk(sharded, contents, reach, writes)
        if with_model:
            walk.run(path)
            for target, stored in packed:
                writes.add(target, stored)
        writes.read()
        renamed = _new_names(contents, walk.origins) if optimizers and reach.edits_keys else {}
        states = {
            key: _stage_optimizer(sharded, each, _follow(records[key], renamed)) for key, each in optimizers.items()
        }
        require_unchanged(whole, identity)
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


def _new_names(contents: Contents, origins: Mapping[ShardedParam, StoredTensor | None]) -> dict[str, str]:
    """For each stored tensor that the modules' code has loaded into a parameter of another name, that name."""
    takers: dict[int, list[ShardedParam]] = {}
    for param, stored in origins.items():
        takers.setdefault(id(stored), []).append(param)
    renamed = {}
    for name, stored in contents.tensors.items():
        params = takers.get(id(stored), [])
        if len(params) == 1 and name not in params[0].slot.names:
            renamed[name] = params[0].name
    return renamed


def _follow(record: OptimizerRecord, renamed: Mapping[str, str]) -> OptimizerRecord:
    """An optimizer's state goes where its weight went."""
    if not renamed:
        return record
    groups = [{**group, "params": [renamed.get(name, name) for name in group["params"]]} for group in record.groups]
    counts = collections.Counter(name for group in groups for name in group["params"])
    if doubled := [name for name, count in counts.items() if count > 1]:
        raise ShardingError(
            f"The model's load hooks have renamed weights, so that the saved optimizer has two states for "
            f"{some_of(doubled)}. Pass no optimizer."
        )
    state = {renamed.get(name, name): each for name, each in record.state.items()}
    return dataclasses.replace(record, groups=groups, state=state)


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
    first_name = {name: names[0] for names in names_of(sharded).values() for name in names}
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
