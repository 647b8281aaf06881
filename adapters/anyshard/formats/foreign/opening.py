"""From another tool's files to `Contents`."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

from anyshard.errors import ShardingError, some_of
from anyshard.formats import adapters
from anyshard.formats.contents import Contents, OptimizerRecord, StateDict, StoredTensor, in_memory
from anyshard.formats.equality import same_value
from anyshard.formats.foreign import fairscale_shards, local
from anyshard.formats.foreign.companions import add_companions, is_state
from anyshard.formats.foreign.entries import WITHOUT
from anyshard.formats.foreign.holders import StoredFlat
from anyshard.formats.foreign.optimizers import Namer, SavedOptimizer
from anyshard.formats.foreign.pairing import named_optimizer, paired
from anyshard.formats.foreign.pretrained import WEIGHTS
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.records import is_unreadable_tensor
from anyshard.formats.foreign.sections import Sections, flattened, split, tidied, unwrapped
from anyshard.formats.foreign.spread import Spread
from anyshard.formats.foreign.table import NameTable
from anyshard.formats.foreign.target import Saved, Target
from anyshard.formats.hints import Hints, Outline, dotted, is_within
from anyshard.formats.manifest import reading

# Every rank of one save has the same value under these keys.
_COUNTERS = ("iteration", "iterations", "iter", "step", "global_step", "epoch", "num_updates", "last_epoch")


def read_foreign(saved: Saved, target: Target) -> Contents:
    with reading(saved.ranks.paths[0]):
        saved = paired(saved)
        saved.notes += target.notes
        by_rank = [split(tree) for tree in saved.trees]
        saved.writers = saved.writers or len(saved.trees)
        add_companions(saved, by_rank[0])
        contents = _contents_of(saved, by_rank, target.hints)
    contents.folder = (saved.home or target).folder
    if saved.optimizer_doubt and not (contents.optimizer_problem or target.hints.weights_only):
        if _needs_optimizer(saved.home or target) and not contents.optimizers:
            contents.optimizer_problem = saved.optimizer_doubt
        else:
            _leave_out_optimizer(contents, saved)
    if not target.named and target.given and target.given.is_file():
        contents.left_out += {target.given} - {*contents.files, *contents.left_out}
    # The copy that a trainer left for transformers belongs to its folder. A named file may be converted into it.
    contents.protected = [
        path for path in contents.left_out if is_state(path.name) or (not target.named and WEIGHTS.fullmatch(path.name))
    ]
    return contents


def _needs_optimizer(home: Target) -> bool:
    """Whether the user asked for it, or it is the Trainer's. Any other may lie beside the weights by chance."""
    names = {path.name.lower() for path in home.entries}
    is_trainers = "optimizer.pt" in names and ("config.json" in names or (adapters.CONFIG in names and not home.named))
    return home.hints.groups is not None or named_optimizer(home) is not None or is_trainers


def _leave_out_optimizer(contents: Contents, saved: Saved) -> None:
    contents.notes.append(f"An optimizer is left out. {str(saved.optimizer_doubt).removesuffix(WITHOUT).strip()}")
    if not contents.optimizers:
        contents.skips_optimizer = True
        contents.files = [path for path in contents.files if path not in saved.optimizer_files]
        contents.left_out += dict.fromkeys(
            path if path.parent == contents.folder else path.parent for path in saved.optimizer_files
        )


def _contents_of(saved: Saved, by_rank: list[Sections], hints: Hints) -> Contents:
    files, first = saved.ranks, by_rank[0]
    _check_one_save(by_rank, files)
    optimizers = {key: SavedOptimizer([each.optimizers[key] for each in by_rank], files) for key in first.optimizers}
    optimizers |= {key: SavedOptimizer(*each) for key, each in saved.optimizers.items()}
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
    extras = _extras(by_rank, saved)
    contents = Contents(
        _in_order(table, hints.outline),
        extras=extras[:1] if all(same_value(extras[0], extra) for extra in extras[1:]) else extras,
        module_state={
            key: in_memory(value)
            for key, value in states[0].items()
            if key not in table.keys_saved or key.endswith("_extra_state")
        },
        format=_format(saved, first, table, states[0]),
        ranks=saved.writers,
        files=saved.files,
        notes=saved.notes,
        left_out=saved.left_out,
        omitted=saved.omitted,
        versions=states[0].versions,
        metadata=states[0].metadata,
        weights_problem=saved.weights_problem,
    )
    if table.drifted:
        contents.notes.append(
            f"The ranks have different values for the buffers {some_of(table.drifted, 3)}. These are rank 0's."
        )
    is_adapter = adapters.is_adapter_alone(contents.tensors)
    if (is_adapter or saved.drops_frozen) and hints.outline and not hints.select:
        absent = adapters.frozen_and_absent(contents.tensors, hints.outline, is_adapter)
        contents.omitted = list(dict.fromkeys(contents.omitted + absent))
    for key, problem in table.unresolved.items():
        unit = local.flat_unit(key)
        if is_within(key, hints.select) or (unit is not None and is_within(hints.select, unit)):
            contents.weights_problem = contents.weights_problem or ShardingError(problem)
    if hints.weights_only:
        contents.skips_optimizer = bool(optimizers or saved.optimizer_doubt)
        if saved.optimizer_problem:
            contents.notes.append(f"The weights are read, but not all that is beside them. {saved.optimizer_problem}")
        return contents
    contents.optimizer_problem = saved.optimizer_problem or (contents.weights_problem if optimizers else None)
    if optimizers and contents.optimizer_problem is None:
        holders, known = _holders(table, hints.outline, contents.omitted)
        is_ordered = hints.outline is not None or saved.format is None
        namer = Namer(holders, known, is_ordered, prefixes, first.fairscale_metadata, hints, files.paths[0])
        try:
            _add_optimizers(contents, optimizers, namer, saved)
        except ShardingError as error:
            contents.optimizers = {}
            if saved.optimizer_files:
                saved.optimizer_doubt = error
            else:
                contents.optimizer_problem = error
    return contents


def _extras(by_rank: list[Sections], saved: Saved) -> list[Any]:
    inner, beside = [tidied(each.extra) for each in by_rank], saved.extras
    if by_rank[0].extra.keys() == {"extra", "extra_by_rank"}:
        inner = list(by_rank[0].extra["extra_by_rank"]) or [None]
    count = max(len(inner), len(beside))
    if not any(beside):
        return inner
    inner = [each if isinstance(each, dict) else {} if each is None else {"extra": each} for each in inner]
    return [{**beside[rank % len(beside)], **inner[rank % len(inner)]} for rank in range(count)]


def _check_one_save(by_rank: list[Sections], files: RankFiles) -> None:
    first = by_rank[0]
    for rank, other in enumerate(by_rank[1:], 1):
        if odd := first.weights.keys() ^ other.weights.keys():
            raise files.disagree(rank, f"having {some_of(sorted(odd), 3)}")
        if first.optimizers.keys() != other.optimizers.keys():
            raise files.disagree(rank, "which optimizers they have")
        ours, theirs = counters_in(first.extra), counters_in(other.extra)
        for key in ours.keys() & theirs.keys():
            if ours[key] != theirs[key]:
                raise files.disagree(rank, f"{key!r} ({theirs[key]} and {ours[key]})")


def counters_in(extra: Any, prefix: str = "") -> dict[str, int]:
    found = {dotted(prefix, key): extra[key] for key in _COUNTERS if type(extra.get(key)) is int}
    for key in () if prefix else ("meta", "lr_scheduler", "scheduler", "optimizer_history"):
        inner = extra.get(key)
        inner = inner[-1] if type(inner) is list and inner else inner
        found.update(counters_in(inner, key) if isinstance(inner, dict) else {})
    return found


def _renamed(states: list[StateDict], rename: Callable[[str], str]) -> list[StateDict]:
    renamed = [StateDict((rename(key), value) for key, value in state.items()) for state in states]
    # A wrapper comes before the module in it, which then has the last word under their common name.
    renamed[0].versions = {rename(path): each for path, each in states[0].versions.items()}
    renamed[0].metadata = states[0].metadata
    return renamed


def _state_dicts(by_rank: list[Sections], hints: Hints, saved: Saved) -> list[StateDict]:
    """Each rank's, under the plain model's names."""
    first, path = by_rank[0], str(saved.ranks.paths[0])
    states = _renamed([each.weights for each in by_rank], unwrapped)
    if len(states[0]) != len(first.weights):
        raise ValueError("it has one weight under two wrappers' names")
    selected = hints.select.partition(".")[0]
    if hints.select and not any(is_within(key, selected) for key in states[0]):
        extras = _extras(by_rank, saved)[: len(by_rank)]
        if isinstance(extras[0], dict) and isinstance(extras[0].get(selected), dict):  # such as an EMA beside the model
            return _renamed([flattened(extra[selected], selected) for extra in extras], unwrapped)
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
        states = _renamed(states, lambda key: key.partition(".")[2])
    if len(first.containers) == 1:
        (container,) = first.containers
        is_child = container == selected or container in modules
        if is_child and not any(is_within(key, container) for key in states[0]):
            states = _renamed(states, lambda key: dotted(container, key))
    in_model = adapters.names_in_model(states[0], hints)
    return _renamed(states, lambda key: in_model.get(key, key))


def _in_order(table: NameTable, outline: Outline | None) -> dict[str, StoredTensor]:
    """As saved, with a flat parameter's contents in its place."""
    inner = {holder.key: holder.shapes for holder in table.holders}
    names = [name for key in table.keys_saved for name in inner.get(key, [key]) if name in table.tensors]
    tensors = {name: table.tensors[name] for name in (*names, *table.tensors) if not name.endswith("_extra_state")}
    # mmcv saves buffers that no state dict has.
    return {name: tensor for name, tensor in tensors.items() if outline is None or name not in outline.transient}


def _holders(
    table: NameTable, outline: Outline | None, omitted: list[str]
) -> tuple[list[StoredFlat], dict[str, StoredFlat]]:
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
    if outline is not None:  # an optimizer may have been given the frozen model too
        absent = {outline.first_name[name]: name for name in reversed(omitted) if name in outline.parameters}
        known |= {name: StoredFlat(name, {name: outline.shape(name)}, (0,), frozen=True) for name in absent.values()}
    kept = set(known.values())
    return [holder for holder in holders if holder in kept], {holder.key: holder for holder in holders} | known


def _record(optimizer: SavedOptimizer, given: list[list[str]] | None, namer: Namer, saved: Saved) -> OptimizerRecord:
    ranks = tuple(range(len(optimizer.files.paths)))
    is_named = all(type(entry.label) is str for entry in optimizer.entries)
    # Saved in another way than the weights, its state is whole however they were cut.
    if optimizer.files is not saved.ranks and (is_named or len(ranks) != len(saved.trees)):
        whole = {name: StoredFlat(name, {name: s}, ranks) for each in namer.holders for name, s in each.shapes.items()}
        known = {name: whole.get(name, whole.get(each.key, each)) for name, each in namer.known.items()}
        namer = dataclasses.replace(namer, holders=list(whole.values()), known=known)
    record = dataclasses.replace(namer, path=optimizer.files.paths[0]).record(optimizer, given)
    if saved.drops_frozen and given is not None:
        _add_untrained(record, given, namer)
    return record


def _add_untrained(record: OptimizerRecord, given: list[list[str]], namer: Namer) -> None:
    """Gives each group its frozen parameters back, and the optimizer its groups that had no others."""
    trained = {namer.known[name] for group in record.groups for name in group["params"]}
    parameters = namer.hints.outline.parameters if namer.hints.outline else {}
    for names in given:
        ours = {namer.known.get(name) for name in names}
        frozen = [name for name in names if namer.known.get(name) not in trained]
        if not any(name in parameters and parameters[name].requires_grad for name in frozen):
            same = [each for each in record.groups if set(map(namer.known.get, each["params"])) == ours & trained]
            if not same and not ours & trained:
                record.groups.append({**record.groups[0], "params": frozen})
            elif same:
                same[0]["params"] += frozen


def _add_optimizers(contents: Contents, optimizers: dict[str, SavedOptimizer], namer: Namer, saved: Saved) -> None:
    wanted = namer.hints.groups
    if wanted is None or isinstance(wanted, str):
        contents.optimizers = {key: _record(each, None, namer, saved) for key, each in optimizers.items()}
        return
    if len(wanted) == len(optimizers) == 1:  # whatever the trainer called it
        optimizers = dict(zip(wanted, optimizers.values()))
    if unknown := [key for key in wanted if key not in optimizers]:
        asked = f"the optimizer {unknown[0]!r}" if unknown[0] else "one optimizer"
        has = "one optimizer" if "" in optimizers else f"the optimizers {some_of(optimizers)}"
        raise ShardingError(
            f"{str(namer.path)!r} has {has}, not {asked}. Give optimizers, or --groups, under those keys."
        )
    contents.optimizers = {key: _record(optimizers[key], groups, namer, saved) for key, groups in wanted.items()}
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
        (name for name in ("mmengine", "mmcv") if isinstance(meta, dict) and f"{name}_version" in meta), "torch.save"
    )
