"""The `init` option: fills what was built on the meta device, with no rank holding the whole model."""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch

from anyshard.checkpoint.live import ignored_of
from anyshard.checkpoint.loading import check_fit, load_module_state, stored_for, warn_of_notes, with_names_of
from anyshard.checkpoint.sameness import require_same_save, require_unchanged
from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.formats.contents import Contents
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.storage import Location, as_location, is_url
from anyshard.plan.names import plain_name
from anyshard.ranks.agreement import CALL
from anyshard.state import Prepared, ShardedState, broadcast_buffers, is_uninitialised


def plan_filling(prepared: Prepared) -> Callable[[ShardedState], None]:
    """Checks what it can while the model is still untouched, and returns the work to do after sharding."""
    init, root = prepared.config.init, prepared.root
    with prepared.topology.roll_call.sharing_errors(CALL):
        if init is None:
            _refuse_unfilled(list(prepared.blank), "Pass init: a checkpoint's path, a function or a method's name.")
            return lambda sharded: None
        if callable(init):
            return functools.partial(_run_initialiser, prepared, functools.partial(root.apply, init))  # type: ignore[arg-type]
        if callable(getattr(root, init, None)):
            return functools.partial(_run_initialiser, prepared, getattr(root, init))
        if not is_url(init) and not as_location(init).exists():
            raise ShardingError(
                f"init={init!r} is neither a checkpoint's path nor a method of {type(root).__name__}."
                + did_you_mean(init, dir(type(root)))
            )
        path = as_location(init)
        contents = _open(prepared, path)
    return functools.partial(_read, contents, require_same_save(prepared.topology.roll_call, CALL, contents, path))


def _refuse_unfilled(names: list[str], repair: str) -> None:
    if names:
        raise ShardingError(f"{some_of(names, 8)} came from the meta device, and nothing gave them values. {repair}")


def _open(prepared: Prepared, path: Location) -> Contents:
    root, everyone = prepared.root, prepared.topology.everyone
    hints = Hints(root, weights_only=True, turn=(everyone.rank, everyone.size))
    contents = with_names_of(root, open_checkpoint(path, hints))
    warn_of_notes(contents, everyone.rank)
    shapes = {slot.names: slot.shape for bucket in prepared.plan.buckets() for slot in bucket.slots}
    persistent = root.state_dict(keep_vars=True)
    parameters = {plain_name(name) for names in shapes for name in names}
    paths = {plain_name(path): path for path, _ in root.named_buffers()}
    others = ((plain_name(name), value) for name, value in persistent.items() if isinstance(value, torch.Tensor))
    buffers = {(paths.get(name, name),): value.shape for name, value in others if name not in parameters}
    check_fit(contents, shapes | buffers, path)
    stored = {names[0] for names in (*shapes, *buffers) if any(name in contents.tensors for name in names)}
    _refuse_unfilled(
        [name for name in prepared.blank if name not in stored],
        "The checkpoint lacks them, as it does every non-persistent buffer. Build those on the CPU.",
    )
    return contents


@torch.no_grad()
def _read(contents: Contents, identity: str, sharded: ShardedState) -> None:
    with sharded.topology.roll_call.sharing_errors(CALL):
        for param in sharded.params:
            if (stored := stored_for(contents, param)) is not None:
                param.shard.copy_(stored.read(param.start, param.stop))
        for name, buffer in (dict(sharded.root.named_buffers()) | ignored_of(sharded)).items():
            if name in contents.tensors:
                buffer.copy_(contents.tensors[name].whole())
        load_module_state(sharded, contents)
        require_unchanged(contents, identity)


def _run_initialiser(prepared: Prepared, initialise: Callable[[], Any], sharded: ShardedState) -> None:
    """Real tensors keep their values, as a pretrained backbone under a new head must."""
    root, topology, blank = sharded.root, sharded.topology, prepared.blank
    protected = {param for param in sharded.params if blank and param.name not in blank}
    kept = {name: buffer.clone() for name, buffer in root.named_buffers() if blank and name not in blank}
    with (
        topology.roll_call.sharing_errors(CALL),
        sharded.summon("init", writes_back=True, protected=protected),
        torch.no_grad(),
    ):
        initialise()
    for prefix, module in root.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[name] = kept.get(f"{prefix}.{name}".lstrip("."), buffer).to(topology.device)
    tensors = {param.name: param.shard for param in sharded.params} | dict(root.named_buffers())
    mine = [name for name in blank if name in tensors and is_uninitialised(tensors[name])]
    unfilled = {name for names in topology.roll_call.exchange(CALL, mine) for name in names}
    _refuse_unfilled([name for name in blank if name in unfilled], "Make init set every element of them.")
    broadcast_buffers(root, topology)
