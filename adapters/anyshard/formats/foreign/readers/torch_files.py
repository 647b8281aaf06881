"""Any other file, or one for each rank: those of fairscale, FSDP1, mmcv and plain scripts."""

from __future__ import annotations

import contextlib
import json
import re
from typing import Any

from anyshard.errors import ShardingError, some_of
from anyshard.formats.foreign.companions import holds_weights, is_state
from anyshard.formats.foreign.conventions import has_word, names_training_state
from anyshard.formats.foreign.pretrained import PART
from anyshard.formats.foreign.rankfiles import RankFiles, family_of
from anyshard.formats.foreign.spread import RankPart
from anyshard.formats.foreign.target import WEIGHTS_SUFFIXES, Saved, Target
from anyshard.formats.foreign.tensorfiles import is_safetensors, read_file
from anyshard.formats.foreign.views import StridedTensor
from anyshard.formats.manifest import inside, reading, refuse_lfs_pointer
from anyshard.formats.storage import Location

ORDER = 100
# DINOv2 and mmengine keep the newest file's name in this one.
_POINTER = re.compile(r"last_checkpoint(\.rank_[0-9]+)?", re.IGNORECASE)
_NEWEST = re.compile(r"latest\.pth|checkpoint_last(-shard[0-9]+)?\.pt", re.IGNORECASE)


def read(target: Target) -> Saved | None:
    files = [path for path in target.entries if path.suffix.lower() in WEIGHTS_SUFFIXES and not path.is_dir()]
    path, notes = target.named, []
    weights = [each for each in files if not is_state(each.name) or each == path]
    saves = {family_of(each.name): each for each in reversed(weights or list(filter(holds_weights, files)))}
    if path is None and len(saves) > 1:
        path = _newest(target, list(saves.values()))
        notes.append(f"The folder has several saves. This is {path.name}, which the trainer marked as its last.")
    elif path is None:
        path = next(iter(saves.values()), None)
    if target.matching(_POINTER) and (path is None or _POINTER.fullmatch(path.name)):
        path = _follow_pointers(target)
    if path is None:
        return None
    saved = _read_ranks(path, target)
    if PART.fullmatch(path.name):
        notes.append(f"{path.name} is numbered like a part of a set, but no other file completes it. It is read alone.")
    if "-model_part-" in path.name.lower():
        notes.append(f"{path.name} is one part of a model-parallel run. Other parts are not joined to it.")
    saved.notes += notes
    folders = [each for each in target.entries if each.is_dir()]
    if list(saves) == [family_of(path.name)] and not any(has_word(each.name, ("model",)) for each in folders):
        saved.home = target
    else:  # nothing says whose these are
        others = (each for each in (*files, *folders) if each not in saved.files)
        saved.left_out = [each for each in others if names_training_state(each.name) or is_state(each.name)]
    return saved


def _read_ranks(path: Location, target: Target) -> Saved:
    kind = "safetensors" if is_safetensors(path) else None
    try:
        ranks = RankFiles.around(path)
    except ShardingError:
        # The number may be no process's, as in "lora_rank8.pt".
        is_alone = sum(family_of(each.name) == family_of(path.name) for each in target.entries) == 1
        with contextlib.suppress(ShardingError):
            if (target.named or is_alone) and _is_unsharded(tree := read_file(path)):
                note = f"{path.name} has a rank in its name, but no mark of being a shard. It is read alone."
                return Saved.of(tree, [path], kind, notes=[note])
        raise
    return Saved([read_file(each) for each in ranks.paths], ranks, list(ranks.paths), kind)


def _is_unsharded(tree: Any) -> bool:
    entries = list(tree.items()) if isinstance(tree, dict) else []
    for _, value in entries:
        entries.extend(value.items() if isinstance(value, dict) else ())
    if any(type(value) is RankPart or "flat_param" in str(key) or key == "param_metadata" for key, value in entries):
        return False
    return any(
        isinstance(value, StridedTensor) and len(value.shape) > 1 and "weight" in str(key) for key, value in entries
    )


def _newest(target: Target, saves: list[Location]) -> Location:
    if newest := _follow_pointers(target) if target.matching(_POINTER) else target.pick(_NEWEST):
        return newest
    names = some_of(sorted(path.name for path in saves))
    raise ShardingError(f"{str(target.folder)!r} holds several checkpoints: {names}. Pass one of those files.")


def _follow_pointers(target: Target) -> Location:
    saves = {}
    for pointer in target.matching(_POINTER):
        refuse_lfs_pointer(pointer)
        with reading(pointer), pointer.open("rb") as file:
            # mmengine writes the whole path, on a machine that may be gone.
            data = file.read(4096)
            name = data.decode(json.detect_encoding(data)).strip().replace("\\", "/").rpartition("/")[2]
            saves[family_of(name)] = inside(target.folder, name)
    if len(saves) > 1:
        raise ShardingError(
            f"The ranks' last_checkpoint files in {str(target.folder)!r} name different saves: "
            f"{some_of(path.name for path in saves.values())}. Pass a file of the one that you want."
        )
    return next(iter(saves.values()))
