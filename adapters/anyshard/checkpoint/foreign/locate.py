"""Finds the files of one save from its folder or any one of them, and reads each rank's as a tree of values."""

from __future__ import annotations

import contextlib
import dataclasses
import re
from pathlib import Path
from typing import Any

from anyshard.checkpoint.foreign.dcp import DCP_FILE, read_dcp
from anyshard.checkpoint.foreign.pretrained import INDEX_SUFFIX, PART, is_safetensors, read_file, read_parts
from anyshard.checkpoint.foreign.rankfiles import RankFiles, family_of
from anyshard.checkpoint.foreign.spread import RankPart, join_pieces
from anyshard.checkpoint.foreign.views import View
from anyshard.checkpoint.manifest import MANIFEST, inside, reading
from anyshard.errors import ShardingError, some_of

_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors")
# DINOv2 and mmengine keep the newest file's name in this one.
_POINTER = re.compile(r"last_checkpoint(\.rank_[0-9]+)?", re.IGNORECASE)
_NEWEST = re.compile(r"latest\.pth|checkpoint_last(-shard[0-9]+)?\.pt", re.IGNORECASE)
_VERL = re.compile(r"(model|optim|extra_state)(_world_size_[0-9]+_rank_[0-9]+\.pt)", re.IGNORECASE)
_VERL_KEYS = {"model": "model", "optim": "optimizer", "extra_state": "extra_state"}
# In the order in which transformers prefers them.
_PRETRAINED = tuple(name + end for name in ("model.safetensors", "pytorch_model.bin") for end in ("", INDEX_SUFFIX))
_TRAINER_OPTIMIZER = "optimizer.pt"


@dataclasses.dataclass
class Saved:
    #: What each rank saved, with distributed tensors joined.
    trees: list[Any]
    ranks: RankFiles
    files: list[Path]
    #: If the files' names or container say it.
    format: str | None = None
    notes: list[str] = dataclasses.field(default_factory=list)


def read_saved(path: Path) -> Saved:
    folder, notes = path if path.is_dir() else path.parent, list[str]()
    is_named = not path.is_dir()
    is_config = path.suffix.lower() == ".json" and not path.name.endswith(INDEX_SUFFIX)
    is_trainers = path.name == _TRAINER_OPTIMIZER and any((folder / name).exists() for name in _PRETRAINED)
    if path.is_dir() or is_config or is_trainers:
        path = _choose(folder, notes)
    elif _POINTER.fullmatch(path.name):
        path = _follow_pointers(folder)
    if DCP_FILE.fullmatch(path.name):
        tree, files = read_dcp(folder)
        saved = Saved([tree], RankFiles((files[0],)), files, "distributed checkpoint")
    elif path.name in _PRETRAINED or path.name.endswith(INDEX_SUFFIX) or PART.fullmatch(path.name):
        saved = _read_pretrained(path)
    elif _VERL.fullmatch(path.name):
        saved = _read_verl(path)
    else:
        saved = _read_ranks(path, is_named)
    if "-model_part-" in path.name:
        notes.append(f"{path.name} is one part of a model-parallel run. Other parts are not joined to it.")
    saved.notes += notes
    with reading(path):
        join_pieces(saved.trees, saved.ranks)
    return saved


def _read_ranks(path: Path, is_named: bool) -> Saved:
    kind = "safetensors" if is_safetensors(path) else None
    try:
        ranks = RankFiles.around(path)
    except ShardingError:
        # The number may be no process's, as in "lora_rank8.pt".
        is_alone = sum(family_of(each.name) == family_of(path.name) for each in path.parent.iterdir()) == 1
        with contextlib.suppress(ShardingError):
            if (is_named or is_alone) and _is_unsharded(tree := read_file(path)):
                note = f"{path.name} has a rank in its name, but no mark of being a shard. It is read alone."
                return Saved([tree], RankFiles((path,)), [path], kind, [note])
        raise
    return Saved([read_file(each) for each in ranks.paths], ranks, list(ranks.paths), kind)


def _is_unsharded(tree: Any) -> bool:
    entries = list(tree.items()) if type(tree) is dict else []
    for _, value in entries:
        entries.extend(value.items() if type(value) is dict else ())
    if any(type(value) is RankPart or "flat_param" in str(key) or key == "param_metadata" for key, value in entries):
        return False
    return any(isinstance(value, View) and len(value.shape) > 1 and "weight" in str(key) for key, value in entries)


def _choose(folder: Path, notes: list[str]) -> Path:
    listed = sorted(path for path in folder.iterdir() if not path.name.startswith("._"))  # macOS adds those
    files = [path for path in listed if not path.is_dir()]
    if found := next((path for path in files if DCP_FILE.fullmatch(path.name)), None):
        return found
    if found := next((path for path in files if _VERL.fullmatch(path.name)), None):
        files = [path for path in files if path.name.lower().startswith("model_world_size_")] or [found]
    elif found := next((folder / name for name in _PRETRAINED if (folder / name).exists()), None):
        return found
    saves = {_save_of(path): path for path in reversed(files) if path.suffix.lower() in _SUFFIXES}
    if len(saves) == 1:
        return next(iter(saves.values()))
    has_pointer = any(_POINTER.fullmatch(path.name) for path in files)
    newest = _follow_pointers(folder) if has_pointer else next((p for p in files if _NEWEST.fullmatch(p.name)), None)
    if newest is not None:
        notes.append(f"The folder has several saves. This is {newest.name}, which the trainer marked as its last.")
        return newest
    if saves:
        names = sorted(path.name for path in saves.values())
        raise ShardingError(f"{str(folder)!r} holds several checkpoints: {some_of(names)}. Pass one of those files.")
    inner = [path.name for path in listed if path.is_dir() and not path.name.startswith(".")]
    hint = f" It has the folders {some_of(inner)}: pass one of those." if inner else ""
    raise ShardingError(
        f"{str(folder)!r} holds no checkpoint: no {MANIFEST}, no .metadata, and no file that ends in "
        f"{', '.join(_SUFFIXES)}.{hint}"
    )


def _save_of(path: Path) -> tuple[str, str]:
    part = PART.fullmatch(path.name)
    return (part[1], part[4]) if part else family_of(path.name)


def _follow_pointers(folder: Path) -> Path:
    targets = {}
    for pointer in sorted(path for path in folder.iterdir() if _POINTER.fullmatch(path.name)):
        with reading(pointer), pointer.open(encoding="utf-8-sig") as file:
            # mmengine writes the whole path, on a machine that may be gone.
            target = inside(folder, file.read(4096).strip().replace("\\", "/").rpartition("/")[2])
        targets[family_of(target.name)] = target
    if len(targets) > 1:
        raise ShardingError(
            f"The ranks' last_checkpoint files in {str(folder)!r} name different saves: "
            f"{some_of(path.name for path in targets.values())}. Pass a file of the one that you want."
        )
    return next(iter(targets.values()))


def _read_pretrained(path: Path) -> Saved:
    part = PART.fullmatch(path.name)
    if part and (index := path.with_name(part[1] + part[4] + INDEX_SUFFIX)).exists():
        path = index
    is_split = part or path.name.endswith(INDEX_SUFFIX)
    tree, files = read_parts(path) if is_split else (read_file(path), [path])
    is_folder = path.with_name("config.json").exists()
    if is_folder and (optimizer := path.with_name(_TRAINER_OPTIMIZER)).exists():
        tree, files = {"model": tree, "optimizer": read_file(optimizer)}, [*files, optimizer]
    kind = "transformers" if is_folder or is_split else "safetensors" if is_safetensors(path) else None
    return Saved([tree], RankFiles((path,)), files, kind)


def _read_verl(path: Path) -> Saved:
    ending = _VERL.sub(r"\2", path.name).lower()
    world = family_of(ending)[0]
    siblings = [(match, each) for each in path.parent.iterdir() if (match := _VERL.fullmatch(each.name))]
    found = {match[1].lower(): each for match, each in siblings if match[2].lower().startswith(world)}
    found.setdefault("model", path.with_name(f"model{ending}"))
    families = {key: RankFiles.around(found[kind]) for kind, key in _VERL_KEYS.items() if kind in found}
    trees = [dict(zip(families, map(read_file, paths))) for paths in zip(*(each.paths for each in families.values()))]
    for tree in trees:
        if type(tree.get("extra_state")) is dict and tree.keys().isdisjoint(tree["extra_state"]):
            tree.update(tree.pop("extra_state"))
    return Saved(trees, families["model"], [each for family in families.values() for each in family.paths])
