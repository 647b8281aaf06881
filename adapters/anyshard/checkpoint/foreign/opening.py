"""From another tool's files to `Contents`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from anyshard.checkpoint.contents import Contents, StoredTensor, in_memory
from anyshard.checkpoint.equality import same_value
from anyshard.checkpoint.foreign import fairscale_shards, local
from anyshard.checkpoint.foreign.holders import StoredFlat
from anyshard.checkpoint.foreign.locate import Saved, read_saved
from anyshard.checkpoint.foreign.optimizers import Namer, SavedOptimizer
from anyshard.checkpoint.foreign.rankfiles import RankFiles
from anyshard.checkpoint.foreign.records import is_unreadable_tensor
from anyshard.checkpoint.foreign.sections import Sections, flattened, split, unwrapped
from anyshard.checkpoint.foreign.spread import Spread
from anyshard.checkpoint.foreign.table import NameTable
from anyshard.checkpoint.hints import Hints, Outline, dotted, is_within
from anyshard.checkpoint.manifest import reading
from anyshard.errors import ShardingError, some_of

# Every rank of one save has the same value under these keys.
_COUNTERS = ("iteration", "iterations", "iter", "step", "global_step", "epoch", "num_updates", "last_epoch")


def read_foreign(path: Path, hints: Hints) -> Contents:
    with reading(path):
        saved = read_saved(path)
    with reading(saved.ranks.paths[0]):
        return _contents_of(saved, [split(tree) for tree in saved.trees], hints)


def _contents_of(saved: Saved, by_rank: list[Sections], hints: Hints) -> Contents:
    files, first = saved.ranks, by_rank[0]
    _check_one_save(by_rank, files)
    optimizers = {key: SavedOptimizer([each.optimizers[key] for each in by_rank], files) for key in first.optimizers}
    prefixes = first.containers if len(first.containers) > 1 else [""]
    states = _state_dicts(by_rank, hints, saved)
    rows = {
        key: [state[key] for state in states] for key, value in states[0].items() if isinstance(value, StoredTensor)
    }
    table = NameTable(rows, files)
    if first.fairscale_metadata is not None and fairscale_shards.is_sharded(table, first.fairscale_metadata):
        fairscale_shards.read_shards(table, [each.fairscale_metadata for each in by_rank], hints.outline)
    local.read_flat(table, hints)
    local.read_rest(table, hints)
    extras = [_tidied(each.extra) for each in by_rank]
    contents = Contents(
        _in_order(table, hints.outline),
        extras=extras[:1] if all(same_value(extras[0], extra) for extra in extras[1:]) else extras,
        module_state={
            key: in_memory(value)
            for key, value in states[0].items()
            if key not in table.keys_saved or key.endswith("_extra_state")
        },
        format=_format(saved, first, table, states[0]),
        ranks=len(files.paths),
        files=saved.files,
        notes=saved.notes,
    )
    if list(first.extra) == ["extra", "extra_by_rank"]:
        contents.extras = list(first.extra["extra_by_rank"]) or [None]
    for key, problem in table.unresolved.items():
        unit = local.flat_unit(key)
        if is_within(key, hints.select) or (unit is not None and is_within(hints.select, unit)):
            contents.weights_problem = contents.weights_problem or ShardingError(problem)
    if hints.weights_only or not optimizers:
        return contents
    contents.optimizer_problem = contents.weights_problem
    if contents.optimizer_problem is None:
        holders, known = _holders(table, hints.outline)
        is_ordered = hints.outline is not None or saved.format is None
        namer = Namer(holders, known, is_ordered, prefixes, first.fairscale_metadata, hints, files.paths[0])
        try:
            _add_optimizers(contents, optimizers, namer)
        except ShardingError as error:
            contents.optimizers, contents.optimizer_problem = {}, error
    return contents


def _check_one_save(by_rank: list[Sections], files: RankFiles) -> None:
    first = by_rank[0]
    for rank, other in enumerate(by_rank[1:], 1):
        if odd := first.weights.keys() ^ other.weights.keys():
            raise files.disagree(rank, f"having {some_of(sorted(odd), 3)}")
        if first.optimizers.keys() != other.optimizers.keys():
            raise files.disagree(rank, "which optimizers they have")
        ours, theirs = _counters(first.extra, ""), _counters(other.extra, "")
        for key in ours.keys() & theirs.keys():
            if ours[key] != theirs[key]:
                raise files.disagree(rank, f"{key!r} ({theirs[key]} and {ours[key]})")


def _counters(extra: Any, prefix: str) -> dict[str, int]:
    found = {dotted(prefix, key): extra[key] for key in _COUNTERS if type(extra.get(key)) is int}
    for key in () if prefix else ("meta", "lr_scheduler", "scheduler", "optimizer_history"):
        inner = extra.get(key)
        inner = inner[-1] if type(inner) is list and inner else inner
        found.update(_counters(inner, key) if type(inner) is dict else {})
    return found


def _state_dicts(by_rank: list[Sections], hints: Hints, saved: Saved) -> list[dict[str, Any]]:
    """Each rank's, under the plain model's names."""
    first, path = by_rank[0], str(saved.ranks.paths[0])
    states = [{unwrapped(key): value for key, value in each.weights.items()} for each in by_rank]
    if len(states[0]) != len(first.weights):
        raise ValueError("it has one weight under two wrappers' names")
    selected = hints.select.partition(".")[0]
    if hints.select and type(first.extra.get(selected)) is dict and not any(is_within(k, selected) for k in states[0]):
        states = [flattened(each.extra[selected], selected) for each in by_rank]  # such as an EMA beside the model
        return [{unwrapped(key): value for key, value in state.items()} for state in states]
    if not any(isinstance(value, StoredTensor) for value in states[0].values()) or any(
        map(is_unreadable_tensor, states[0].values())
    ):
        if odd := [key for key, value in states[0].items() if is_unreadable_tensor(value)]:
            raise ShardingError(
                f"In {path!r}, {some_of(odd)} are sparse, quantised, on the meta device or of a tensor subclass. Only "
                "dense tensors can be read without running the file's code."
            )
        keys = f" Its keys are {some_of(first.extra, 8)}." if first.extra else ""
        raise ShardingError(f"{path!r} holds no state dict.{keys} Pass the file or folder with the model's weights.")
    modules = hints.outline.modules if hints.outline else {}
    if all(key.startswith("module.") for key in states[0]) and "module" not in modules:  # DistributedDataParallel's
        states = [{key.removeprefix("module."): value for key, value in state.items()} for state in states]
    if len(first.containers) == 1:
        (container,) = first.containers
        is_child = container == selected or container in modules
        if is_child and not any(is_within(key, container) for key in states[0]):
            states = [{dotted(container, key): value for key, value in state.items()} for state in states]
    return states


def _tidied(extra: dict[Any, Any]) -> Any:
    """`convert` writes the extra under that key."""
    inner = extra["extra"] if list(extra) == ["extra"] else extra
    return None if type(inner) is dict and not inner else inner


def _in_order(table: NameTable, outline: Outline | None) -> dict[str, StoredTensor]:
    """As saved, with a flat parameter's contents in its place."""
    inner = {holder.key: holder.shapes for holder in table.holders}
    names = [name for key in table.keys_saved for name in inner.get(key, [key]) if name in table.tensors]
    tensors = {name: table.tensors[name] for name in (*names, *table.tensors) if not name.endswith("_extra_state")}
    # mmcv saves buffers that no state dict has.
    return {name: tensor for name, tensor in tensors.items() if outline is None or name not in outline.transient}


def _holders(table: NameTable, outline: Outline | None) -> tuple[list[StoredFlat], dict[str, StoredFlat]]:
    """What an optimizer may have had, in the order of the wrapped model's `parameters()`."""
    holders = [holder for holder in table.holders if outline is None or holder.key not in outline.buffers]
    if outline is not None:
        modules = {path: position for position, path in enumerate(outline.modules)}
        order = {name: position for position, name in enumerate(outline.parameters)}
        holders.sort(
            key=lambda holder: (modules.get(holder.key.rpartition(".")[0], len(modules)), order.get(holder.key, -1))
        )
    elif not any(holder.is_flat for holder in holders):
        order = {key: position for position, key in enumerate(table.keys_saved)}
        holders.sort(key=lambda holder: order[holder.key])
    by_tensor = {id(table.tensors[name]): holder for holder in holders for name in holder.shapes}
    known = {name: by_tensor[id(tensor)] for name, tensor in table.tensors.items() if id(tensor) in by_tensor}
    if outline is not None:
        by_first: dict[str, StoredFlat] = {}
        for name, first in outline.first_name.items():
            if name in known and not known[name].is_flat:
                known[name] = by_first.setdefault(first, known[name])
        known = {name: by_first[first] for name, first in outline.first_name.items() if first in by_first} | known
    kept = set(known.values())
    return [holder for holder in holders if holder in kept], {holder.key: holder for holder in holders} | known


def _add_optimizers(contents: Contents, optimizers: dict[str, SavedOptimizer], namer: Namer) -> None:
    wanted = namer.hints.groups
    if wanted is None or isinstance(wanted, str):
        contents.optimizers = {key: namer.record(saved, None) for key, saved in optimizers.items()}
        return
    if len(wanted) == len(optimizers) == 1:  # whatever the trainer called it
        optimizers = dict(zip(wanted, optimizers.values()))
    if unknown := [key for key in wanted if key not in optimizers]:
        asked = f"the optimizer {unknown[0]!r}" if unknown[0] else "one optimizer"
        has = "one optimizer" if "" in optimizers else f"the optimizers {some_of(optimizers)}"
        raise ShardingError(
            f"{str(namer.path)!r} has {has}, not {asked}. Give optimizers, or --groups, under those keys."
        )
    contents.optimizers = {key: namer.record(optimizers[key], groups) for key, groups in wanted.items()}
    if left := [key for key in optimizers if key not in wanted]:
        contents.notes.append(f"The optimizers {some_of(left)} are left out, as no groups were given for them.")


def _format(saved: Saved, first: Sections, table: NameTable, state: dict[str, Any]) -> str:
    flat = [state[key] for key in table.keys_saved if local.flat_unit(key) is not None]
    if saved.format:
        return saved.format
    if any(isinstance(value, Spread) for value in flat):
        return "FSDP1 local"
    if flat or any(holder.sizes for holder in table.holders):
        return "fairscale shards"
    if any(isinstance(value, Spread) for value in state.values()):
        return "per-rank distributed tensors"
    if first.fairscale_metadata or any("param_id_map" in optimizer for optimizer in first.optimizers.values()):
        return "fairscale consolidated"
    meta = first.extra.get("meta")
    return next(
        (name for name in ("mmengine", "mmcv") if type(meta) is dict and f"{name}_version" in meta), "torch.save"
    )
