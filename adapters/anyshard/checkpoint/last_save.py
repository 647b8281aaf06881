"""A save after a signal that has found the ranks at different moments, or one of them stuck in a collective.

The first rank to come saves its own view of the model. That needs only the others' side channel.
"""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from anyshard.checkpoint.background import BACKGROUND
from anyshard.checkpoint.live import by_key, group_names, module_state_of, modules_entry, whole_tensors
from anyshard.checkpoint.lone_save import LoneSave
from anyshard.checkpoint.optimizer_state import groups_in, packed_state
from anyshard.checkpoint.packed import packed_names, packed_tensors
from anyshard.checkpoint.place import SaveFolder, place_of_next_save
from anyshard.errors import ShardingError
from anyshard.formats.storage import Location
from anyshard.plan.ignored import is_ignored
from anyshard.plan.names import plain_name
from anyshard.state import ShardedState
from anyshard.tracing import LOG


def is_needed(sharded: ShardedState, call: str, request: str) -> bool:
    """`request` tells a handler's save from one that another rank's loop is making."""
    if sharded.config.exposes_shards:  # no rank can read those alone
        return False
    edits = None if sharded.synchronizer is None else sharded.synchronizer.edits_since_meeting()
    return not sharded.topology.roll_call.is_regular_save(call, request, edits)


def save(sharded: ShardedState, call: str, folder: Location, optimizer: Any, extra: Any, trained_only: bool) -> None:
    roll_call = sharded.topology.roll_call
    assert roll_call.rendezvous is not None
    BACKGROUND.join()
    place = place_of_next_save(sharded.topology.everyone, folder, is_interrupted=True)
    work = functools.partial(_write, sharded, place, optimizer, extra, trained_only)
    roll_call.one_does(call, (str(folder), roll_call.rendezvous.count), work)


def _write(sharded: ShardedState, place: SaveFolder, optimizer: Any, extra: Any, trained_only: bool) -> None:
    members = (member for each in by_key(optimizer).values() for group in groups_in(each) for member in group)
    if sharded.has_own or sharded.config.ignore or any(map(is_ignored, members)):
        raise ShardingError(
            "A signal has found the ranks at different moments, and one cannot save what the others own. Let the "
            "handler set a flag, and save on all ranks after the step."
        )
    LOG.warning("anyshard: a signal has found the ranks apart. This one saves for all, with its own `extra`.")
    save, synchronizer = LoneSave(), sharded.synchronizer
    with contextlib.nullcontext() if synchronizer is None else synchronizer.acting_alone():
        sharded.settle()
        for param in sharded.params:
            for name in map(plain_name, param.slot.names):
                if trained_only and not param.local.requires_grad:
                    save.omit(name)
                else:
                    save.add_tensor(name, param.parameter)
        for name in packed_names(sharded.root) if trained_only else ():
            save.omit(name)
        for name, tensor in () if trained_only else packed_tensors(sharded.root):
            save.add_tensor(name, tensor)
        for name, tensor in whole_tensors(sharded).items():
            save.add_tensor(name, tensor)
        for key, each in by_key(optimizer).items():
            group_names(sharded, each)  # which refuses other parameters
            packed = packed_state(each)
            save.add_optimizer(key, sharded.root, each, packed["param_groups"], packed["state"])
        save.describe_modules(modules_entry(sharded))
        save.write(place.folder, module_state_of(sharded, trained_only), extra, place.group)
