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
    buffers_of,
    by_key,
    ignored_of,
    modules_entry,
    names_of,
    params_by_group,
    stateful_modules,
)
from anyshard.checkpoint.optimizer_state import by_name, groups_in, packed_state
from anyshard.checkpoint.packed import ignored_tensors, packed_names, packed_settings, packed_tensors
from anyshard.checkpoint.sameness import require_same_ignored
from anyshard.config import class_path
from anyshard.errors import ShardingError
from anyshard.formats import destination, values, writer
from anyshard.formats.manifest import writing
from anyshard.formats.memory import memory_of, plain
from anyshard.formats.storage import Location, as_location
from anyshard.plan.names import plain_name
from anyshard.ranks.rollcall import RollCall
from anyshard.ranks.signals import SIGNALS
from anyshard.state import ShardedParam, ShardedState, param_behind, split_entries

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
    sharded.require_all(_CALL)
    BACKGROUND.finish(roll_call, _CALL)
    with roll_call.sharing_errors(_CALL):
        sharded.settle()
        folder, digest = as_location(path), _digest(extra)
        request = f"blocking={bool(blocking)}, trained_only={bool(trained_only)}, optimizer={sorted(by_key(optimizer))}"
        ignored = ignored_of(sharded) | ({} if trained_only else ignored_tensors(sharded.root))
    require_same_ignored(roll_call, _CALL, ignored)
    save_id = None if roll_call.rank else writer.new_save_id()
    save_ids, digests, requests = zip(*roll_call.exchange(_CALL, (save_id, digest, request)))
    with roll_call.sharing_errors(_CALL):
        if request != requests[0]:
            raise ShardingError(f"{_CALL} got {request}, and on the first rank {requests[0]}. Pass the same on all.")
        share = writer.Share(save_ids[0], roll_call.rank, copies=not blocking)
        _add_model(share, sharded, trained_only)
        for key, each in by_key(optimizer).items():
            share.index["optimizers"][key] = _optimizer_entry(share, sharded, each, key)
        if roll_call.rank == 0 or len(set(digests)) > 1:
            share.index["extras"] = [share.encode(extra, "extra")]
    if not blocking:
        arguments = (share, folder.absolute(), save_ids[0], roll_call.for_background())
        return BACKGROUND.start(functools.partial(_write, *arguments), str(folder))
    _write(share, folder, save_ids[0], roll_call)
    return None


def _write(share: writer.Share, folder: Location, save_id: str, roll_call: RollCall) -> None:
    with roll_call.sharing_errors(_CALL), writing(folder):
        if roll_call.rank == 0:
            writer.prepare(folder)
    _check_destination(share, folder, save_id, roll_call)
    with roll_call.sharing_errors(_CALL), writing(folder):
        share.write(folder)
    with roll_call.sharing_errors(_CALL), writing(folder):
        if roll_call.rank == 0:
            writer.commit(folder, save_id, len(roll_call.ranks))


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


def _add_model(share: writer.Share, sharded: ShardedState, trained_only: bool) -> None:
    names: dict[str, str] = {}
    omitted: list[str] = []
    for param in sharded.params:
        name, aliases = plain_name(param.name), map(plain_name, param.slot.names)
        if trained_only and not param.local.requires_grad:
            omitted += aliases
            continue
        names.update(dict.fromkeys(aliases, name))
        _add_shard(share, name, param)
    whole = buffers_of(sharded) | ignored_of(sharded)
    omitted += packed_names(sharded.root) if trained_only else ()
    first_payloads: dict[ShardedParam, str] = {}
    for name, tensor in () if trained_only else packed_tensors(sharded.root):
        if (payload := param_behind(tensor)) is None:
            whole[name] = tensor
        elif names.setdefault(name, first_payloads.setdefault(payload, name)) == name:
            _add_shard(share, name, payload)
    if sharded.topology.everyone.rank == 0:
        first_names: dict[int, str] = {}
        for path, buffer in whole.items():
            name = plain_name(path)
            names[name] = first_names.setdefault(id(buffer), name)
            if names[name] == name:
                data = buffer.detach().to(sharded.buffer_dtypes.get(path, buffer.dtype))
                share.index["tensors"][name] = share.add_range(name, buffer.shape, 0, data)
        state = {plain_name(key): module.get_extra_state() for key, module in stateful_modules(sharded).items()}
        state.update({} if trained_only else packed_settings(sharded.root))
        share.index.update(names=names, omitted=omitted, module_state=share.encode(state, "module_state"))
        share.index["modules"] = modules_entry(sharded)


def _add_shard(share: writer.Share, name: str, param: ShardedParam) -> None:
    # The first rank lists all. With many ranks, each other one has few of them.
    if param.is_first_copy and (param.shard.numel() or param.topology.everyone.rank == 0):
        share.index["tensors"][name] = share.add_range(name, param.shape, param.start, param.shard, param.split.order)


def _optimizer_entry(share: writer.Share, sharded: ShardedState, optimizer: Any, key: str) -> dict[str, Any]:
    where = f"optimizer[{key!r}]" if key else "optimizer"
    params = {plain_name(param.name): param for members in params_by_group(sharded, optimizer) for param in members}
    names = {parameter: [plain_name(names[0])] for parameter, names in names_of(sharded).items()}
    named, states = by_name(groups_in(optimizer), names, packed_state(optimizer)), {}
    for name, state in named["state"].items():
        param = params.get(name)  # a packed weight has no state that a step has used
        if param is not None and param.shard.numel() and param.is_first_copy:
            parts = split_entries(param, state)
            states[name] = {
                "values": share.encode({field: value for field, value in state.items() if field not in parts}, where),
                "tensors": {
                    field: share.add_range(f"{where}/{name}/{field}", param.shape, param.start, part, param.split.order)
                    for field, part in parts.items()
                },
            }
    is_first = sharded.topology.everyone.rank == 0
    groups = share.encode(named["param_groups"], f"{where}.param_groups") if is_first else None
    return {"class": class_path(type(optimizer)), "groups": groups, "state": states}
