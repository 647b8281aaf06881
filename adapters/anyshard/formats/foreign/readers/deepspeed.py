"""DeepSpeed's ZeRO, stages 1 to 3. The trained weights are the fp32 masters in the optimizer's files."""

from __future__ import annotations

import itertools
import json
import math
import re
import struct
from typing import Any, Callable

from anyshard.errors import ShardingError, some_of
from anyshard.formats.checksums import unchecked
from anyshard.formats.contents import StateDict, StoredTensor
from anyshard.formats.equality import same_value
from anyshard.formats.foreign.archive import read_archive
from anyshard.formats.foreign.assembled import Joined
from anyshard.formats.foreign.companions import is_state
from anyshard.formats.foreign.entries import WITHOUT
from anyshard.formats.foreign.pretrained import WEIGHTS
from anyshard.formats.foreign.rankfiles import MAX_RANKS, RankFiles
from anyshard.formats.foreign.sections import flattened
from anyshard.formats.foreign.target import WEIGHTS_SUFFIXES, Saved, Target
from anyshard.formats.foreign.views import as_shape
from anyshard.formats.hints import Shape
from anyshard.formats.manifest import missing, reading, refuse_lfs_pointer
from anyshard.formats.storage import Location

ORDER = 10
_FILE = re.compile(
    r"(?:(?:bf16_)?zero_pp_rank_([0-9]{1,9})_?)?mp_rank_([0-9]+)_(model|optim)_states\.pt", re.IGNORECASE
)
_PIPELINE_OR_EXPERT = re.compile(r"(layer_[0-9]+[-_]|expp_rank_|expert_).*_states\.pt", re.IGNORECASE)
_ELASTIC_STEP = "base_optimizer_state_step"
_USUAL_TAG = re.compile(r"global_step([0-9]{1,18})", re.IGNORECASE)
_LATEST = re.compile("latest", re.IGNORECASE)
_LATEST_UNIVERSAL, _UNIVERSAL_STATE = re.compile("latest_universal", re.IGNORECASE), "zero"
# How the weights lie, which is of no use once they are whole.
_LAYOUT = (
    *("module", "buffer_names", "param_shapes", "shared_params", "frozen_param_shapes", "frozen_param_fragments"),
    *("checkpoint_parallel_dimensions", "universal_checkpoint_info", "sparse_tensor_module_names"),
)

#: From each rank's piece of a flat buffer to its parameters.
_Cut = Callable[[list[StoredTensor]], dict[str, StoredTensor]]


def read(target: Target) -> Saved | None:
    if (found := _find(target)) is None:
        _refuse_universal(target)
        return None
    tag, home, pointer = found
    matches = tag.matching(_FILE)
    if odd := [*tag.matching(_PIPELINE_OR_EXPERT), *(path for path, match in matches.items() if int(match[2]))]:
        raise _not_data_parallel(odd[0])
    models, optimizers = (_by_rank(matches, kind) for kind in ("model", "optim"))
    if 0 not in models:
        raise missing(tag.folder / _model_file(optimizers, models))
    with reading(models[0]):
        first = read_archive(models[0])
        if first.get("mp_world_size", 1) > 1 or first.get("num_experts"):
            raise _not_data_parallel(models[0])
        saved = _read_zero(first, models, optimizers) if first.get("param_shapes") else _without_zero(first, models[0])
    saved.home, saved.files = home, saved.files + pointer
    saved.left_out += [path for path in tag.entries if path not in saved.files and home is not tag]
    if home is tag and (_USUAL_TAG.fullmatch(tag.folder.name) or tag.above.matching(_LATEST)):
        # What the trainer saved for another tag, or for this one.
        saved.left_out += [path for path in tag.above.entries if is_state(path.name) or _LATEST.fullmatch(path.name)]
    return saved


def _find(target: Target) -> tuple[Target, Target, list[Location]] | None:
    """The folder of one save; the folder in which the trainer has its own files for that save; and `latest`."""
    if target.pick(_FILE) or target.pick(_PIPELINE_OR_EXPERT):
        tag, pointer = _latest(target.above)
        return (target, target.above, pointer) if tag and tag.folder == target.folder else (target, target, [])
    if target.named and not (target.pick(_LATEST) or target.pick(WEIGHTS)):
        return None
    tag, pointer = _latest(target)
    if tag and target.pick(WEIGHTS) and target.named:
        target.notes.append(f"DeepSpeed's fp32 weights and optimizer are in {tag.folder.name}. For those, pass that.")
        return None
    if pointer:
        if tag is None and target.named in pointer and target.notes:
            raise ShardingError(target.notes[-1])
        return (tag, target, pointer) if tag else None
    # With save_latest=False, a lone save is still what the folder means.
    tags = [Target(path, None, target.hints) for path in target.matching(_USUAL_TAG) if path.is_dir()]
    has_others = any(path.suffix.lower() in WEIGHTS_SUFFIXES and not is_state(path.name) for path in target.entries)
    is_lone = len(tags) == 1 and not target.named and not has_others
    return (tags[0], target, []) if is_lone and tags[0].matching(_FILE) else None


def _refuse_universal(target: Target) -> None:
    """If the target is a part of such a checkpoint, or a folder with no other save."""
    for folder in (target.folder, target.folder.parent):
        if _is_universal_state(folder):
            raise _universal(folder)
    has_weights = not target.named and any(path.suffix.lower() in WEIGHTS_SUFFIXES for path in target.entries)
    if (pointer := target.pick(_LATEST_UNIVERSAL)) and not has_weights:
        raise _universal(pointer)


def _is_universal_state(folder: Location) -> bool:
    """It has a folder for each parameter, in place of the ranks' files."""
    return folder.name == _UNIVERSAL_STATE and (folder / "optimizer_state.pt").is_file()


def _universal(path: Location) -> ShardingError:
    return ShardingError(
        f"{str(path)!r} belongs to a checkpoint in DeepSpeed's universal layout, which is not read. Pass the ZeRO "
        "checkpoint that ds_to_universal made it from, or load it in DeepSpeed and save it again."
    )


def _latest(home: Target) -> tuple[Target | None, list[Location]]:
    """The save that `latest` names, if that is one of DeepSpeed's, and that file."""
    pointer = [path for path in home.matching(_LATEST) if not path.is_dir()][:1]
    if not pointer:
        return None, []
    refuse_lfs_pointer(pointer[0])
    with reading(pointer[0]), pointer[0].open("rb") as file:
        data = file.read(4096)
    name = data.decode(json.detect_encoding(data), "replace").strip().rstrip("/")  # a shell may have written UTF-16
    folder = next((path for path in home.entries if path.name == name), None)
    steps = {int(match[1]): path for path, match in home.matching(_USUAL_TAG).items()}
    if folder is None and (steps or _USUAL_TAG.fullmatch(name) or home.named in pointer):
        home.notes.append(f"{str(pointer[0])!r} names the folder {name[:200]!r}, which is not beside it.")
    elif folder in steps.values() and (newest := steps[max(steps)]) != folder:
        home.notes.append(f"{str(pointer[0])!r} names {name!r}, though {newest.name!r} is a later step.")
    tag = Target(folder, None, home.hints) if folder and folder.is_dir() else None
    return (tag if tag and tag.matching(_FILE) else None), pointer


def _by_rank(matches: dict[Location, re.Match[str]], kind: str) -> dict[int, Location]:
    found: dict[int, Location] = {}
    for path, match in matches.items():
        if match[3].lower() == kind and (other := found.setdefault(int(match[1] or 0), path)) != path:
            raise ShardingError(f"{str(path)!r} and {other.name!r} are of different saves. Move the older one away.")
    return found


def _model_file(optimizers: dict[int, Location], models: dict[int, Location]) -> str:
    is_stage_3 = models or "fp32_flat_groups" in read_archive(optimizers[min(optimizers)])["optimizer_state_dict"]
    return "zero_pp_rank_0_" * bool(is_stage_3) + "mp_rank_00_model_states.pt"


def _not_data_parallel(path: Location) -> ShardingError:
    return ShardingError(
        f"{str(path)!r} is from a DeepSpeed run with tensor, pipeline or expert parallelism, which cannot be joined "
        "here. Merge it with the trainer's own tool first."
    )


def _all_ranks(found: dict[int, Location], count: int) -> RankFiles:
    like = found[min(found)]
    if not 0 < count <= MAX_RANKS:
        raise ValueError(f"its rank count is not between 1 and {MAX_RANKS:,}")
    if (rank := next((rank for rank in range(count) if rank not in found), None)) is not None:
        raise missing(like.with_name(re.sub(r"(?i)(?<=pp_rank_)[0-9]+", str(rank), like.name)))
    if len(found) > count:
        raise ShardingError(
            f"{str(found[max(found)])!r} is left from another save: this one has {count} ranks. Move it away."
        )
    return RankFiles(tuple(found[rank] for rank in range(count)))


def _without_zero(tree: dict[str, Any], path: Location) -> Saved:
    """Stage 0, or a model that was published in such a file."""
    saved = Saved.of({"module": tree["module"]} if "module" in tree else tree, [path], "DeepSpeed")
    optimizer = tree.get("optimizer")
    if "module" in tree:
        saved.extras = [{key: value for key, value in tree.items() if key not in (*_LAYOUT, "optimizer")}]
    if isinstance(optimizer, dict) and "param_groups" in optimizer:
        saved.trees[0]["optimizer"] = optimizer
    elif optimizer:
        saved.notes.append("This run had no ZeRO. Its fp32 masters have no names, so the weights are the rounded ones.")
        saved.optimizer_problem = ShardingError(f"The optimizer in {str(path)!r} has flat, unnamed state. {WITHOUT}")
    return saved


def _read_zero(first: dict[str, Any], models: dict[int, Location], optimizers: dict[int, Location]) -> Saved:
    is_stage_3 = models[0].name.lower().startswith("zero_pp")
    if not optimizers:
        return _without_masters(first, models[0], is_stage_3)
    with reading(optimizers[min(optimizers)]):
        counts = read_archive(optimizers[min(optimizers)])["optimizer_state_dict"]["partition_count"]
        files = _all_ranks(optimizers, max(counts) if isinstance(counts, list) else counts)
    model_files = _all_ranks(models, len(files.paths) if is_stage_3 else 1)
    trees = [first, *map(read_archive, model_files.paths[1:])]
    for rank, key in itertools.product(range(1, len(trees)), ("global_steps", "param_shapes")):
        if trees[rank][key] != first[key]:
            raise model_files.disagree(rank, repr(key))
    zeros = [_zero_state(path, counts) for path in files.paths]
    listed = first["param_shapes"] if isinstance(first["param_shapes"], list) else [first["param_shapes"]]
    buffers = [{name: as_shape(shape) for name, shape in shapes.items()} for shapes in listed]
    gaps = zeros[0].get("param_alignment_paddings") or [[0] * len(shapes) for shapes in buffers]
    cuts = [_interleaved(each) if is_stage_3 else _end_to_end(each, gap) for each, gap in zip(buffers, gaps)]
    key = "fp32_flat_groups" if is_stage_3 else "single_partition_of_fp32_groups"
    weights = flattened(first["module"])
    copies = {} if is_stage_3 else dict(weights)
    with reading(files.paths[0]):
        if any(len(zero[key]) != len(buffers) for zero in zeros):
            raise ValueError(f"it has another number of buffers than {models[0].name}")
        masters = [[zero[key][index] for zero in zeros] for index in range(len(buffers))]
        whole = {name: tensor for cut, pieces in zip(cuts, masters) for name, tensor in cut(pieces).items()}
        optimizer, steps = _optimizer(zeros, buffers, cuts, files, is_stage_3)
    saved = Saved.of(
        {"model": weights}, [*model_files.paths, *files.paths], None, writers=len(zeros), drops_frozen=True
    )
    saved.format = f"DeepSpeed ZeRO-{3 if is_stage_3 else 2 if _stage(zeros[0]) == 2 else 1}"
    _check_same_step(saved, first, steps, _ranks_unlike(copies, buffers, gaps, masters), files)
    if is_stage_3:
        for name, shape in (first.get("frozen_param_shapes") or {}).items():
            whole |= _interleaved({name: as_shape(shape)})([tree["frozen_param_fragments"][name] for tree in trees])
    _place(saved, weights, whole, first, is_stage_3)
    optimizer["is_reordered"] = not is_stage_3 and _setting(first, "round_robin_gradients")
    saved.optimizers[""] = [optimizer], RankFiles(files.paths[:1])
    if not any("lr" in group for group in optimizer["param_groups"]):
        saved.notes.append("An elastic checkpoint has the optimizer's state but not its settings, such as lr.")
    scaler = {key: zeros[0][key] for key in ("loss_scaler",) if key in zeros[0]}
    saved.extras = [{**scaler, **_extra(tree)} for tree in trees]
    return saved


def _extra(tree: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in tree.items() if key not in _LAYOUT and (key, value) != ("optimizer", None)}


def _setting(first: dict[str, Any], name: str) -> Any:
    """A config that was given as a file is saved as its path. Then any setting may be on."""
    config = first.get("ds_config")
    return config.get("zero_optimization", {}).get(name) if isinstance(config, dict) else True


def _stage(zero: dict[str, Any]) -> Any:
    stage = zero.get("zero_stage")
    return stage["args"][0] if isinstance(stage, dict) else stage


def _zero_state(path: Location, counts: Any) -> dict[str, Any]:
    with reading(path):
        zero: dict[str, Any] = read_archive(path)["optimizer_state_dict"]
        if zero.get("ds_zero_partition_groups") or (isinstance(counts, list) and len(set(counts)) > 1):
            raise _not_data_parallel(path)
        if zero["partition_count"] != counts:
            raise ValueError("it is from a save with another number of ranks")
        return zero


def _without_masters(first: dict[str, Any], path: Location, is_stage_3: bool) -> Saved:
    weights = flattened(first["module"])
    is_rounded = any(weights[name].dtype_name != "float32" for shapes in first["param_shapes"] for name in shapes)
    prefix = "bf16_" * any(getattr(each, "dtype_name", "") == "bfloat16" for each in weights.values())
    lost = missing(path.with_name(f"{prefix}zero_pp_rank_0_mp_rank_00_optim_states.pt"))
    if _is_universal_state(state := path.with_name(_UNIVERSAL_STATE)):
        lost = _universal(state)
    if is_stage_3 or is_rounded:
        copies = f" For the rounded copies in {path.name}, give that file another name." * (not is_stage_3)
        raise ShardingError(f"{lost} The trained weights are in the optimizer's files.{copies}")
    problem = ShardingError(f"{lost} {WITHOUT}")
    return Saved.of({"model": weights}, [path], "DeepSpeed", extras=[_extra(first)], optimizer_problem=problem)


def _end_to_end(shapes: dict[str, Shape], gaps: list[int]) -> _Cut:
    """Stages 1 and 2 cut the whole buffer. The padding at its end is saved with the moments, not with the masters."""
    starts = list(itertools.accumulate((math.prod(s) + gap for s, gap in zip(shapes.values(), gaps)), initial=0))

    def cut(pieces: list[StoredTensor]) -> dict[str, StoredTensor]:
        flat = Joined([sum(piece.numel for piece in pieces)], pieces)
        if len(gaps) != len(shapes) or not -sum(gaps[-1:]) <= flat.numel - starts[-1] < 16 * len(pieces):
            raise ValueError(f"its buffer of {flat.numel:,} elements does not fit the model file's {starts[-1]:,}")
        return {name: Joined(shape, [flat], start) for (name, shape), start in zip(shapes.items(), starts)}

    return cut


def _interleaved(shapes: dict[str, Shape]) -> _Cut:
    """Stage 3 cuts and pads each parameter."""

    def cut(pieces: list[StoredTensor]) -> dict[str, StoredTensor]:
        sizes = [-(-math.prod(shape) // len(pieces)) for shape in shapes.values()]
        if {piece.numel for piece in pieces} != {sum(sizes)}:
            raise ValueError("its buffers do not fit the model file. State that was offloaded to NVMe is not in it")
        places = zip(shapes.items(), sizes, itertools.accumulate(sizes, initial=0))
        return {name: Joined(shape, [Joined([n], [p], at) for p in pieces]) for (name, shape), n, at in places}

    return cut


def _optimizer(
    zeros: list[dict[str, Any]], buffers: list[dict[str, Shape]], cuts: list[_Cut], files: RankFiles, is_stage_3: bool
) -> tuple[dict[str, Any], set[int]]:
    """By names, and the step counts in it. DeepSpeed's optimizer has flat buffers for parameters."""
    inner = [zero["optimizer_state_dict" if is_stage_3 else "base_optimizer_state"] for zero in zeros]
    if isinstance(inner[0], list):  # elastic_checkpoint
        step = [{"step": zero[_ELASTIC_STEP]} if _ELASTIC_STEP in zero else {} for zero in zeros]
        inner = [
            {"state": dict(enumerate(states)), "param_groups": [{**more, "params": [n]} for n in range(len(states))]}
            for states, more in zip(inner, step)
        ]
    groups, state, steps = [], dict[str, dict[str, Any]](), set[int]()
    for position, group in enumerate(inner[0]["param_groups"]):
        for index in group["params"]:
            by_rank = [dict(each["state"].get(index, {})) for each in inner]
            for fields, each in zip(by_rank, inner):
                if fields and "step" in each["param_groups"][position]:  # where fused optimizers count
                    fields.setdefault("step", each["param_groups"][position]["step"])
            if odd := [rank for rank, fields in enumerate(by_rank) if fields.keys() != by_rank[0].keys()]:
                raise files.disagree(odd[0], "which optimizer state they have")
            for key, first in by_rank[0].items():
                column = [fields[key] for fields in by_rank]
                if key != "step" and isinstance(first, StoredTensor) and first.shape:
                    values: dict[str, Any] = cuts[index](column)
                elif odd := [rank for rank, value in enumerate(column) if not same_value(first, value)]:
                    raise files.disagree(odd[0], "their optimizers' step counts" if key == "step" else repr(key))
                else:
                    values = dict.fromkeys(buffers[index], first)
                    steps.update(map(int, _numbers(first, 0, 1)) if key == "step" else ())
                for name, value in values.items():
                    state.setdefault(name, {})[key] = value
        groups.append({**group, "params": [name for index in group["params"] for name in buffers[index]]})
    return {"state": state, "param_groups": groups}, steps


def _numbers(tensor: Any, start: int, count: int) -> tuple[float, ...]:
    if not isinstance(tensor, StoredTensor):
        return (tensor,)
    data = bytearray(count * tensor.width)
    with unchecked():
        tensor.fill(memoryview(data), start * tensor.width)
    if tensor.dtype_name == "bfloat16":  # the upper half of a float32
        data = bytearray(b"".join(b"\0\0" + data[at : at + 2] for at in range(0, len(data), 2)))
    code = {"float16": "e", "float64": "d", "int64": "q", "int32": "i"}.get(tensor.dtype_name, "f")
    return struct.unpack(f"<{count}{code}", data)


def _ranks_unlike(
    copies: dict[str, Any], buffers: list[dict[str, Shape]], gaps: list[list[int]], masters: list[list[StoredTensor]]
) -> dict[int, bool]:
    """For each rank, whether its masters differ from the model file's copies wherever we looked."""
    unlike: dict[int, bool] = {}
    for shapes, gap, pieces in zip(buffers, gaps, masters):
        bounds, start = list(itertools.accumulate((piece.numel for piece in pieces), initial=0)), 0
        for (name, shape), padding in zip(shapes.items(), gap):
            stop, copy = start + math.prod(shape), copies.get(name)
            for rank, piece in enumerate(pieces if getattr(copy, "shape", None) == shape else ()):
                low, count = max(start, bounds[rank]), min(stop, bounds[rank + 1]) - max(start, bounds[rank])
                if count > 0 and unlike.get(rank, True):
                    slack = 0 if copy is None or copy.width > 2 else 2**-7
                    count = min(count, 256)
                    pairs = zip(_numbers(piece, low - bounds[rank], count), _numbers(copy, low - start, count))
                    unlike[rank] = any(abs(ours - theirs) > slack * (abs(ours) + 1e-5) for ours, theirs in pairs)
            start = stop + padding
    return unlike


def _check_same_step(
    saved: Saved, first: dict[str, Any], steps: set[int], unlike: dict[int, bool], files: RankFiles
) -> None:
    odd, like = ([rank for rank in unlike if unlike[rank] == value] for value in (True, False))
    if odd and like:
        raise files.disagree(odd[0], "whether their weights are those of the model file", like[0])
    counted, taken = first.get("global_steps", 0), max(steps, default=0)
    # An optimizer that was not resumed has taken fewer steps, and so has one that skipped some.
    if 0 < counted < taken or (odd and taken and taken != counted - first.get("skipped_steps", 0)):
        raise ShardingError(
            f"{str(saved.files[0])!r} is from step {counted} and {files.paths[0].name!r} from step {taken}, so they "
            "are not of one save. Put the files of one save in a folder of their own."
        )
    if odd:
        saved.notes.append(f"The weights in {saved.files[0].name} differ from the fp32 masters, which are read.")
    elif not unlike and 0 < taken < counted - first.get("skipped_steps", 0):
        saved.notes.append(f"The run is at step {counted} and its optimizer at {taken}. Are the files of one save?")


def _place(
    saved: Saved, weights: StateDict, whole: dict[str, StoredTensor], first: dict[str, Any], is_stage_3: bool
) -> None:
    """Puts the whole tensors in the module's state dict, under each of their names."""
    ties = dict(first.get("shared_params") or {})
    whole |= {name: whole[stored] for name, stored in ties.items() if stored in whole and name in weights}
    weights.update(whole)
    is_hollow = [name for name, each in weights.items() if is_stage_3 and getattr(each, "shape", None) == (0,)]
    saved.omitted = [name for name in is_hollow if name not in whole and name not in first["buffer_names"]]
    for name in saved.omitted:
        del weights[name]
    if saved.omitted:
        saved.notes.append(f"DeepSpeed saved no values for {some_of(saved.omitted, 3)}, which it did not train.")
    if first.get("frozen_param_shapes") is None and saved.format != "DeepSpeed ZeRO-1":
        saved.notes.append("The save has no record of frozen parameters. If the model has some, they may be left out.")
