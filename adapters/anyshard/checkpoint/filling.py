"""The `init` option: fills what was built on the meta device, with no rank holding the whole model."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Callable, NamedTuple

import torch
from torch import nn

from anyshard.checkpoint.fit import Reach, check_fit, own_buffers
from anyshard.checkpoint.loading import warn_of_notes, with_names_of
from anyshard.checkpoint.owned import Holders
from anyshard.checkpoint.place import group_for
from anyshard.checkpoint.sameness import require_same_save, require_unchanged
from anyshard.checkpoint.walk import Walk
from anyshard.checkpoint.writes import Writes
from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.formats.contents import Contents
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.storage import Location, as_location, is_url
from anyshard.plan.names import plain_name
from anyshard.plan.packed import packed_in
from anyshard.ranks.agreement import CALL
from anyshard.state import Prepared, ShardedState, broadcast_buffers, is_uninitialised, parameters_by_name

_NOT_STORED = "The checkpoint lacks them, as it does every non-persistent buffer. Build those on the CPU."


class Filling(NamedTuple):
    after_sharding: Callable[[ShardedState], None] = lambda sharded: None
    #: A checkpoint goes through the modules' own code, which needs the finished model.
    after_wrapping: Callable[[ShardedState], None] = lambda sharded: None


def is_checkpoint(init: Any, root: nn.Module) -> bool:
    return not (init is None or callable(init) or callable(getattr(root, init, None)))


def plan_filling(prepared: Prepared) -> Filling:
    """Checks what it can while the model is still untouched, and returns the work to do later."""
    init, root = prepared.config.init, prepared.root
    with prepared.topology.roll_call.sharing_errors(CALL):
        if init is None:
            _refuse_unfilled(list(prepared.blank), "Pass init: a checkpoint's path, a function or a method's name.")
            return Filling()
        if callable(init):
            return Filling(functools.partial(_run_initialiser, prepared, functools.partial(root.apply, init)))  # type: ignore[arg-type]
        if callable(getattr(root, init, None)):
            return Filling(functools.partial(_run_initialiser, prepared, getattr(root, init)))
        if not is_url(init) and not as_location(init).exists():
            raise ShardingError(
                f"init={init!r} is neither a checkpoint's path nor a method of {type(root).__name__}."
                + did_you_mean(init, dir(type(root)))
            )
        path = as_location(init)
        whole, contents = _open(prepared, path)
    identity = require_same_save(prepared.topology.roll_call, CALL, whole, path)
    return Filling(after_wrapping=functools.partial(_read, prepared, contents, path, identity))


def _refuse_unfilled(names: list[str], repair: str) -> None:
    if names:
        raise ShardingError(f"{some_of(names, 8)} came from the meta device, and nothing gave them values. {repair}")


def _open(prepared: Prepared, path: Location) -> tuple[Contents, Contents]:
    """All of it, and what this rank takes."""
    root, everyone = prepared.root, prepared.topology.everyone
    hints = Hints(root, weights_only=True, turn=(everyone.rank, everyone.size), group=group_for(everyone))
    whole = with_names_of(root, open_checkpoint(path, hints))
    warn_of_notes(whole, everyone.rank)
    inner = {
        each: f"{where}.{prefix}"
        for where, model in prepared.inner.items()
        for each, prefix in {model: "", **model.inner_prefixes()}.items()
    }
    contents = Holders(root, everyone, inner).select(whole, path)
    if any(map(packed_in, root.modules())):
        raise ShardingError("init cannot fill a model with quantised weights. Wrap it, and call model.load().")
    shapes = {slot.names: slot.whole_shape for bucket in prepared.plan.buckets() for slot in bucket.slots}
    managed = {name for names in shapes for name in names}
    shapes |= {(name,): each.shape for name, each in parameters_by_name(root).items() if name not in managed}
    for prefix, module in root.named_modules(remove_duplicate=False):
        shapes |= {(f"{prefix}.{name}".lstrip("."),): each.shape for name, each in own_buffers(module).items()}
    reach = Reach(root, contents)
    # The inner models are out of their places now. Theirs are checked as they are read.
    starts = tuple(map(plain_name, inner.values()))
    outer = {name: each for name, each in contents.tensors.items() if not plain_name(name).startswith(starts)}
    check_fit(dataclasses.replace(contents, tensors=outer), shapes, reach, path)
    if not reach.has_code:  # which may fill anything
        stored = {names[0] for names in shapes if any(name in contents.tensors for name in names)}
        here = {*parameters_by_name(root), *dict(root.named_buffers())}
        _refuse_unfilled([name for name in prepared.blank if name in here and name not in stored], _NOT_STORED)
    return whole, contents


def _read(prepared: Prepared, contents: Contents, path: Location, identity: str, sharded: ShardedState) -> None:
    reach, writes = Reach(sharded.root, contents), Writes(sharded, CALL, None, reads_first=False)
    with writes.all_or_nothing():
        sharded.settle()
        for prefix, module in sharded.root.named_modules() if reach.edits_keys else ():
            # Without a stored count a batch norm keeps its own, or starts at 0 if that is on the meta device.
            is_norm = isinstance(module, nn.modules.batchnorm._NormBase)
            if is_norm and f"{prefix}.num_batches_tracked".lstrip(".") in prepared.blank:
                module.num_batches_tracked.zero_()
        walk = Walk(sharded, contents, reach, writes)
        walk.run(path)
        writes.read()
        require_unchanged(contents, identity)
    if reach.has_code:
        loaded = {param.name for param, stored in walk.origins.items() if stored is not None}
        loaded.update(name for name, _ in sharded.root.named_buffers() if name in contents.tensors)
        _require_filled(sharded, [name for name in prepared.blank if name not in loaded], _NOT_STORED)


def _require_filled(sharded: ShardedState, names: list[str], repair: str) -> None:
    tensors = {param.name: param.shard for param in sharded.params} | dict(sharded.root.named_buffers())
    tensors |= {name: each.detach() for name, each in parameters_by_name(sharded.root).items() if each in sharded.owned}
    mine = [name for name in names if name in tensors and is_uninitialised(tensors[name])]
    unfilled = {name for each in sharded.topology.roll_call.exchange(CALL, mine) for name in each}
    _refuse_unfilled([name for name in names if name in unfilled], repair)


def _run_initialiser(prepared: Prepared, initialise: Callable[[], Any], sharded: ShardedState) -> None:
    """Real tensors keep their values, as a pretrained backbone under a new head must."""
    root, topology, blank = sharded.root, sharded.topology, prepared.blank
    protected = {param for param in sharded.params if blank and param.name not in blank}
    named = parameters_by_name(root).items()
    kept_own = {each: each.detach().clone() for name, each in named if each in sharded.owned and name not in blank}
    kept = {name: buffer.clone() for name, buffer in root.named_buffers() if blank and name not in blank}
    with (
        topology.roll_call.sharing_errors(CALL),
        sharded.summon("init", writes_back=True, protected=protected),
        torch.no_grad(),
    ):
        initialise()
        for parameter, values in kept_own.items() if blank else ():
            parameter.copy_(values)
    for prefix, module in root.named_modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and not buffer.is_meta:
                module._buffers[name] = kept.get(f"{prefix}.{name}".lstrip("."), buffer).to(topology.device)
    _require_filled(sharded, list(blank), "Make init set every element of them.")
    broadcast_buffers(root, topology)
