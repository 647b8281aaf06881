"""Saves a live model. Each range is written once, by a rank that holds it."""

from __future__ import annotations

import concurrent.futures
import functools
import hashlib
import json
import os
from typing import Any

import torch

from anyshard.checkpoint import last_save
from anyshard.checkpoint.background import BACKGROUND
from anyshard.checkpoint.live import (
    by_key,
    group_names,
    module_state_of,
    modules_entry,
    names_of,
    params_of,
    whole_tensors,
)
from anyshard.checkpoint.optimizer_state import by_name, groups_in, packed_state
from anyshard.checkpoint.owned import Holders
from anyshard.checkpoint.packed import packed_names, packed_tensors
from anyshard.checkpoint.place import place_of_next_save
from anyshard.checkpoint.sameness import checksum_of
from anyshard.config import class_path
from anyshard.errors import ShardingError
from anyshard.formats import destination, values, writer
from anyshard.formats.groups import Group
from anyshard.formats.manifest import writing
from anyshard.formats.memory import memory_of, plain
from anyshard.formats.storage import Location, as_location
from anyshard.plan.names import plain_name
from anyshard.ranks.rollcall import RollCall
from anyshard.ranks.signals import SIGNALS
from anyshard.state import ShardedParam, ShardedState, has_shape, param_behind, split_entries

_CALL = "save()"


def save(
    sharded: ShardedState, path: str | os.PathLike[str], optimizer: Any, extra: Any, blocking: bool, trained_only: bool
) -> concurrent.futures.Future[None] | None:
    with SIGNALS:  # a handler may save too
        if not last_save.is_needed(sharded, _CALL, f"{path} {bool(blocking)} {type(sharded.root).__name__}"):
            return _save_together(sharded, path, optimizer, extra, blocking, trained_only)
        last_save.save(sharded, _CALL, as_location(path), optimizer, extra, trained_only)
    if blocking:
        return None
    done: concurrent.futures.Future[None] = concurrent.futures.Future()
    done.set_result(None)
    return done


def _save_together(
    sharded: ShardedState, path: str | os.PathLike[str], optimizer: Any, extra: Any, blocking: bool, trained_only: bool
) -> concurrent.futures.Future[None] | None:
    roll_call = sharded.topology.roll_call
    for each in sharded.family():
        each.require_all(_CALL)
    BACKGROUND.finish(roll_call, _CALL)
    with roll_call.sharing_errors(_CALL):
        folder, group = place_of_next_save(sharded.topology.everyone, as_location(path))
        for each in sharded.family():
            each.settle()
        digest = _digest(extra)
        request = f"blocking={bool(blocking)}, trained_only={bool(trained_only)}, optimizer={sorted(by_key(optimizer))}"
        tensors = whole_tensors(sharded) | dict(() if trained_only else packed_tensors(sharded.root))
        holders, module_state = Holders.of(sharded), module_state_of(sharded, trained_only)
        checksums = _checksums_of_own(sharded, holders, tensors | module_state, optimizer)
    everyones = roll_call.exchange(_CALL, checksums)
    holders.equal = {name for name, own in checksums.items() if all(each.get(name) == own for each in everyones)}
    save_id = None if roll_call.rank else writer.new_save_id()
    save_ids, digests, requests = zip(*roll_call.exchange(_CALL, (save_id, digest, request)))
    with roll_call.sharing_errors(_CALL):
        if request != requests[0]:
            raise ShardingError(f"{_CALL} got {request}, and on the first rank {requests[0]}. Pass the same on all.")
        share = writer.Share(save_ids[0], roll_call.rank, copies=not blocking)
        _add_model(share, sharded, holders, tensors, trained_only)
        state = {holders.stored_name(key): each for key, each in module_state.items() if holders.is_written_here(key)}
        share.index["module_state"] = share.encode(state, "module_state")
        for key, each in by_key(optimizer).items():
            share.index["optimizers"][key] = _optimizer_entry(share, sharded, holders, each, key)
        if roll_call.rank == 0 or len(set(digests)) > 1:
            share.index["extras"] = [share.encode(extra, "extra")]
    if not blocking:
        arguments = (share, folder.absolute(), save_ids[0], roll_call.for_background(), group)
        return BACKGROUND.start(functools.partial(_write, *arguments), str(folder))
    _write(share, folder, save_ids[0], roll_call, group)
    return None


def _write(share: writer.Share, folder: Location, save_id: str, roll_call: RollCall, group: Group | None) -> None:
    with roll_call.sharing_errors(_CALL), writing(folder):
        if roll_call.rank == 0:
            writer.prepare(folder)
    _check_destination(share, folder, save_id, roll_call)
    with roll_call.sharing_errors(_CALL), writing(folder):
        share.write(folder)
    with roll_call.sharing_errors(_CALL), writing(folder):
        if roll_call.rank == 0:
            writer.commit(folder, save_id, len(roll_call.ranks), group)


def _check_destination(share: writer.Share, folder: Location, save_id: str, roll_call: RollCall) -> None:
    rank, size = roll_call.ranks[roll_call.rank], sum(roll_call.exchange(_CALL, share.nbytes))
    try:
        with roll_call.sharing_errors(_CALL), writing(folder):
            destination.mark(folder, save_id, rank, share.nbytes)
        with roll_call.sharing_errors(_CALL), writing(folder):
            if roll_call.rank == 0:
                destination.require_marks(folder, save_id, roll_call.ranks)
                destination.require_room(folder, size)
    finally:
        destination.unmark(folder, save_id, rank)


def _digest(extra: Any) -> str:
    def describe(tensor: torch.Tensor) -> str:
        return f"{tensor.dtype} {tensor.shape} {hashlib.sha256(memory_of(plain(tensor))).hexdigest()}"

    return hashlib.sha256(json.dumps(values.encode(extra, "extra", describe)).encode()).hexdigest()


def _checksums_of_own(sharded: ShardedState, holders: Holders, state: dict[str, Any], optimizer: Any) -> dict[str, int]:
    """Of each value that this rank has for itself, together with its optimizers' state."""
    own = {name: [value] for name, value in state.items() if holders.is_own(name)}
    for parameter, names in names_of(sharded).items() if own else ():
        for name in own.keys() & map(plain_name, names):
            own[name] += [each.state.get(parameter, {}) for each in by_key(optimizer).values()]
    return {name: checksum_of(values) if sharded.topology.everyone.size > 1 else 0 for name, values in own.items()}


def _add_model(
    share: writer.Share, sharded: ShardedState, holders: Holders, tensors: dict[str, torch.Tensor], trained_only: bool
) -> None:
    """`tensors` are all but the sharded parameters."""
    names: dict[str, str] = {}
    omitted = packed_names(sharded.root) if trained_only else []
    for param in params_of(sharded):
        if trained_only and not param.local.requires_grad:
            omitted += map(plain_name, param.slot.names)
        else:
            names.update(dict.fromkeys(param.slot.names, holders.stored_name(param.name)))
            _add_shard(share, names[param.name], param)
    first_names: dict[object, str] = {}
    for path, tensor in tensors.items():
        name, payload = holders.stored_name(path), param_behind(tensor)
        names[path] = first_names.setdefault(payload or id(tensor), name)
        if names[path] == name and payload is not None:
            _add_shard(share, name, payload)
        elif names[path] == name and holders.is_written_here(path):
            share.index["tensors"][name] = share.add_range(name, tensor.shape, 0, tensor.detach())
    written = {holders.stored_name(path): name for path, name in names.items() if holders.is_written_here(path)}
    share.index.update(names=written, omitted=[*filter(holders.is_written_here, omitted)])
    if sharded.topology.everyone.rank == 0:
        share.index["modules"] = modules_entry(sharded)


def _add_shard(share: writer.Share, name: str, param: ShardedParam) -> None:
    # The first rank lists all. With many ranks, each other one has few of them.
    if param.is_first_copy and (param.shard.numel() or param.topology.everyone.rank == 0):
        share.index["tensors"][name] = share.add_range(name, param.shape, param.start, param.shard, param.split.order)


def _optimizer_entry(
    share: writer.Share, sharded: ShardedState, holders: Holders, optimizer: Any, key: str
) -> dict[str, Any]:
    where = f"optimizer[{key!r}]" if key else "optimizer"
    group_names(sharded, optimizer)  # which refuses other parameters
    params = {param.name: param for param in params_of(sharded)}
    names = names_of(sharded)
    shapes = {own[0]: parameter.shape for parameter, own in names.items()}
    named, states = by_name(groups_in(optimizer), names, packed_state(optimizer)), {}
    for path, state in named["state"].items():
        name, param = holders.stored_name(path), params.get(path)
        if param is not None and param.shard.numel() and param.is_first_copy:
            parts, shape, start, order = split_entries(param, state), param.shape, param.start, param.split.order
        elif holders.is_own(plain_name(path)) and holders.is_written_here(path):
            parts = {field: value for field, value in state.items() if has_shape(field, value, shapes[path])}
            shape, start, order = shapes[path], 0, None
        else:  # a packed weight has no state that a step has used
            continue
        states[name] = {
            "values": share.encode({field: value for field, value in state.items() if field not in parts}, where),
            "tensors": {
                field: share.add_range(f"{where}/{name}/{field}", shape, start, part, order)
                for field, part in parts.items()
            },
        }
    groups = [
        {**group, "params": [holders.stored_name(path) for path in group["params"] if holders.is_written_here(path)]}
        for group in named["param_groups"]
    ]
    has_any = sharded.topology.everyone.rank == 0 or any(group["params"] for group in groups)
    encoded = share.encode(groups, f"{where}.param_groups") if has_any else None
    return {"class": class_path(type(optimizer)), "groups": encoded, "state": states}
