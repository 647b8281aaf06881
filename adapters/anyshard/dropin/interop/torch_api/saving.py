"""`save`, `async_save` and `load` of torch.distributed.checkpoint. Each rank writes and reads only its ranges."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Collection, Iterator, Mapping, MutableMapping
from typing import Any

import torch.distributed as dist
from torch.distributed._shard.sharded_tensor.api import ShardedTensor

from anyshard.checkpoint.boxes import in_boxes, on_cpu
from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.local.pieces import split_piece
from anyshard.patching import Function, Patches
from anyshard.ranks.topology import Team, roll_call_of
from anyshard.state import STAMP
from anyshard.tensors.tensor import GlobalTensor, storage_behind
from anyshard.tensors.whole import value_of
from anyshard.versions.release import private

_PACKAGE = "torch.distributed.checkpoint"


def _places(tree: Any) -> Iterator[tuple[Any, Any, Any]]:
    """Each leaf, after its container and its key."""
    for key, value in list(tree.items() if isinstance(tree, MutableMapping) else enumerate(tree)):
        if isinstance(value, (MutableMapping, list)):
            yield from _places(value)
        else:
            yield tree, key, value


def with_global_tensors(tree: Any, change: Function) -> Any:
    """`tree` with `change` applied to each. Only the containers that have one are copied."""
    if isinstance(tree, GlobalTensor):
        return change(tree)
    if isinstance(tree, (MutableMapping, list)) and any(isinstance(leaf, GlobalTensor) for _, _, leaf in _places(tree)):
        tree = copy.copy(tree)
        for key in list(tree) if isinstance(tree, Mapping) else range(len(tree)):
            tree[key] = with_global_tensors(tree[key], change)
    return tree


def _refuse_pieces(state: Any) -> None:
    for _, key, value in _places(state):
        if key == STAMP or split_piece(value) is not None:
            raise ShardingError(
                "This state dict has one rank's pieces, which torch would take for the same on all ranks. Get it "
                "from torch.distributed.checkpoint.state_dict.get_state_dict(model, optimizer)."
            )


@contextlib.contextmanager
def _meeting(call: str, arguments: Mapping[str, Any]) -> Iterator[Collection[Any]]:
    """Gives the synchronizers of the state dict's global tensors, if all their ranks make this call."""
    state = arguments["state_dict"]
    _refuse_pieces(state)
    storages = [leaf._anyshard_view.cell.storage for _, _, leaf in _places(state) if isinstance(leaf, GlobalTensor)]
    is_alone = not storages or arguments.get("no_dist") or not dist.is_initialized()
    callers = set(() if is_alone else Team.of(arguments.get("process_group") or dist.group.WORLD).ranks)
    met = {
        each.synchronizer: None
        for each in storages
        if each.synchronizer and callers >= {*each.split.topology.everyone.ranks}
    }
    with contextlib.ExitStack() as stack:
        for synchronizer in met:
            stack.enter_context(
                synchronizer.writing_shards(call, {each.model for each in storages}, needs_gradients=False)
            )
        yield met


def _as_boxes(leaf: object, synchronizers: Collection[Any]) -> Any:
    """Over the same memory. None for what is not split over the ranks that have met."""
    storage = storage_behind(leaf)
    if storage is None or storage.synchronizer not in synchronizers or not isinstance(leaf, GlobalTensor):
        return None
    split = storage.split
    is_reshaped = split.order is not None and split.order.shape != leaf.shape
    return in_boxes(storage.part, leaf.shape, split) if leaf.dim() and split.numel and not is_reshaped else None


def _save(call: str, stock: Function, *args: Any, **kwargs: Any) -> Any:
    bound, stateful = inspect.signature(stock).bind(*args, **kwargs), private(f"{_PACKAGE}.stateful", "Stateful")
    given = bound.arguments["state_dict"].items()
    state = {key: each.state_dict() if isinstance(each, stateful) else each for key, each in given}
    with _meeting(call, {**bound.arguments, "state_dict": state}) as synchronizers:
        state = with_global_tensors(
            state, lambda leaf: leaf if (boxes := _as_boxes(leaf, synchronizers)) is None else boxes
        )
    bound.arguments["state_dict"] = with_global_tensors(state, lambda leaf: value_of(leaf, call))
    return stock(*bound.args, **bound.kwargs)


def _require_one_save(arguments: Mapping[str, Any]) -> None:
    """Each rank reads its own ranges, so two saves would be joined without a word. From torch 2.4 each has an id."""
    leaves = (leaf for *_, leaf in _places(arguments["state_dict"]))
    if arguments.get("no_dist") or not any(isinstance(leaf, (GlobalTensor, ShardedTensor)) for leaf in leaves):
        return
    save_id = None
    with contextlib.suppress(Exception):  # torch will say what is wrong
        save_id = arguments["storage_reader"].read_metadata().storage_meta.save_id
    team = Team.of(arguments.get("process_group") or dist.group.WORLD)
    ids = roll_call_of(team, ShardConfig(), "dcp.load()").exchange("dcp.load()", save_id)
    if len(set(filter(None, ids))) > 1:
        first, second = (team.ranks[ids.index(each)] for each in list(dict.fromkeys(filter(None, ids)))[:2])
        raise ShardingError(
            f"dcp.load() reads one save on rank {first} and another on rank {second}. Let rank 0 choose the "
            "checkpoint, and put it where all ranks see the same files."
        )


def _load(stock: Function, *args: Any, **kwargs: Any) -> Any:
    """torch fills the caller's own containers, so the boxes stand in those for a while."""
    bound = inspect.signature(stock).bind(*args, **kwargs)
    arguments = bound.arguments
    with _meeting("dcp.load()", arguments) as synchronizers, contextlib.ExitStack() as stack:
        _require_one_save(arguments)
        for container, key, leaf in _places(arguments["state_dict"]):
            if (boxes := _as_boxes(leaf, synchronizers)) is not None:
                storage = leaf._anyshard_view.cell.storage
                storage.announce_write()
                stack.callback(container.__setitem__, key, leaf)
                container[key] = boxes
        leaves = (leaf for *_, leaf in _places(arguments["state_dict"]))
        if any(isinstance(leaf, ShardedTensor) and not leaf.local_shards() for leaf in leaves):
            # The planner would drop those keys, miss them, and take the checkpoint for one from torch 2.3.
            planner = arguments["planner"] = arguments.get("planner") or private(_PACKAGE, "DefaultLoadPlanner")()
            planner.flatten_sharded_tensors = False
        return stock(*bound.args, **bound.kwargs)


def _stage(stock: Function, stager: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(tensor, ShardedTensor):
        return stock(stager, tensor, *args, **kwargs)
    return on_cpu(tensor, lambda box: stock(stager, box, *args, **kwargs))


@functools.cache
def _patch_stager() -> None:
    """It stays, since the copies may be made in another thread, after `async_save` has returned."""
    module = sys.modules.get(f"{_PACKAGE}._state_dict_stager")
    if module is not None:
        Patches().wrap(module.StateDictStager, "_offload_tensor", _stage)


def _async_save(stock: Function, *args: Any, **kwargs: Any) -> Any:
    _patch_stager()
    return _save("dcp.async_save()", stock, *args, **kwargs)


def patch(patches: Patches, package: Any) -> None:
    patches.wrap(package.state_dict_saver, "_save_state_dict", functools.partial(_save, "dcp.save()"))
    patches.wrap(package.state_dict_loader, "_load_state_dict", _load)
    if hasattr(package, "async_save"):
        patches.wrap(package.state_dict_saver, "async_save", _async_save)
