"""Saves a live model. Each range is written once, by a rank that holds it."""

from __future__ import annotations

import concurrent.futures
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint import values, writer
from anyshard.checkpoint.live import buffers_of, by_key, group_names, stateful_modules
from anyshard.checkpoint.tensorfile import memory_of, plain
from anyshard.config import class_path
from anyshard.rollcall import RollCall
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight, weight_of

_CALL = "save()"


class Background:
    """At most one save runs behind the training loop, so that saves finish in order."""

    def __init__(self) -> None:
        self._running: concurrent.futures.Future[None] | None = None

    def wait(self) -> None:
        running, self._running = self._running, None
        if running is not None:
            running.result()

    def start(self, *arguments: Any) -> concurrent.futures.Future[None]:
        pool = concurrent.futures.ThreadPoolExecutor(1, "anyshard-save")
        self._running = pool.submit(_write, *arguments)
        pool.shutdown(wait=False)
        return self._running


BACKGROUND = Background()


def save(
    engine: Engine, folder: Path, optimizer: Any, extra: Any, blocking: bool, trained_only: bool
) -> concurrent.futures.Future[None] | None:
    roll_call = engine.topology.roll_call
    with roll_call.together(_CALL):
        BACKGROUND.wait()
        engine.settle()
        digest = _digest(extra)
    save_ids, digests = zip(*roll_call.exchange(_CALL, (writer.new_save_id(), digest)))
    with roll_call.together(_CALL):
        share = writer.Share(save_ids[0], roll_call.rank, copies=not blocking)
        _add_model(share, engine, trained_only)
        for key, each in by_key(optimizer).items():
            share.index["optimizers"][key] = _optimizer_entry(share, engine, each, key)
        if roll_call.rank == 0 or len(set(digests)) > 1:
            share.index["extras"] = [share.encode(extra, "extra")]
    if not blocking:
        return BACKGROUND.start(share, folder.absolute(), save_ids[0], roll_call.on_channel("background"))
    _write(share, folder, save_ids[0], roll_call)
    return None


def _write(share: writer.Share, folder: Path, save_id: str, roll_call: RollCall) -> None:
    with roll_call.together(_CALL):
        if roll_call.rank == 0:
            writer.prepare(folder)
    with roll_call.together(_CALL):
        folder.mkdir(parents=True, exist_ok=True)
        share.write(folder)
    with roll_call.together(_CALL):
        if roll_call.rank == 0:
            writer.commit(folder, save_id, len(roll_call.ranks))


def _digest(extra: Any) -> str:
    def describe(tensor: torch.Tensor) -> str:
        return f"{tensor.dtype} {tensor.shape} {hashlib.sha256(memory_of(plain(tensor))).hexdigest()}"

    return hashlib.sha256(json.dumps(values.encode(extra, "extra", describe)).encode()).hexdigest()


def _writes(engine: Engine, weight: Weight) -> bool:
    return engine.topology.everyone.rank < weight.bucket.plan.shard_size


def _add_model(share: writer.Share, engine: Engine, trained_only: bool) -> None:
    names: dict[str, str] = {}
    omitted: list[str] = []
    for weight in engine.weights:
        if trained_only and not weight.piece.requires_grad:
            omitted += weight.slot.names
            continue
        names.update(dict.fromkeys(weight.slot.names, weight.name))
        if _writes(engine, weight):
            share.index["tensors"][weight.name] = share.add_range(weight.name, weight.shape, weight.start, weight.range)
    if engine.topology.everyone.rank == 0:
        first_names: dict[int, str] = {}
        for name, buffer in buffers_of(engine).items():
            names[name] = first_names.setdefault(id(buffer), name)
            if names[name] == name:
                data = buffer.to(engine.buffer_dtypes.get(name, buffer.dtype))
                share.index["tensors"][name] = share.add_range(name, buffer.shape, 0, data)
        state = {key: module.get_extra_state() for key, module in stateful_modules(engine).items()}
        share.index.update(names=names, omitted=omitted, module_state=share.encode(state, "module_state"))


def _optimizer_entry(share: writer.Share, engine: Engine, optimizer: Any, key: str) -> dict[str, Any]:
    where = f"optimizer[{key!r}]" if key else "optimizer"
    groups = [
        {**group, "params": names} for group, names in zip(optimizer.param_groups, group_names(engine, optimizer))
    ]
    states = {}
    for group in optimizer.param_groups:
        for weight in map(weight_of, group["params"]):
            state: Mapping[str, Any] = optimizer.state.get(weight.piece, {})
            if state and weight.range.numel() and _writes(engine, weight):
                ranged = {name: value for name, value in state.items() if weight.is_per_element(name, value)}
                states[weight.name] = {
                    "values": share.encode({name: state[name] for name in state if name not in ranged}, where),
                    "tensors": {
                        name: share.add_range(f"{where}/{weight.name}/{name}", weight.shape, weight.start, value)
                        for name, value in ranged.items()
                    },
                }
    encoded = share.encode(groups, f"{where}.param_groups") if engine.topology.everyone.rank == 0 else None
    return {"class": class_path(type(optimizer)), "groups": encoded, "state": states}
