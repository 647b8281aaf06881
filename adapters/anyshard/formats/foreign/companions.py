"""What accelerate, the Trainer and scripts like them save beside the weights. Each is read or named as left out."""

from __future__ import annotations

import re
from typing import Any

from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import StoredTensor, map_leaves
from anyshard.formats.foreign.archive import is_archive, read_archive
from anyshard.formats.foreign.dcp import DCP_FILE, read_dcp
from anyshard.formats.foreign.pretrained import is_index
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.sections import Sections, split, take_optimizers, tidied
from anyshard.formats.foreign.spread import join_pieces
from anyshard.formats.foreign.target import STATE_SUFFIXES, Saved, Target
from anyshard.formats.foreign.tensorfiles import is_safetensors
from anyshard.formats.manifest import read_json, reading
from anyshard.formats.storage import Location, names_in

#: A file, one for each rank, or a folder with a distributed checkpoint.
OPTIMIZER = re.compile(r"optimizer(?:_([0-9]{1,3}))?((?:_rank[0-9]+)?\.(?:bin|pth?))?", re.IGNORECASE)
_SHARED = re.compile(
    r"((?:(?:lr_)?scheduler|scaler|sampler|dl_state_dict|custom_checkpoint|training_args)(?:_[0-9]{1,3})?)"
    r"\.(?:bin|pth?|pkl)|(trainer_state)\.json",
    re.IGNORECASE,
)
_RANDOM = re.compile(r"(rng_state|random_states)(?:_([0-9]{1,5}))?\.(?:pth|pkl)", re.IGNORECASE)
_TEXT_SUFFIXES = (".json", ".txt", ".md", ".py", ".jinja", ".model", ".tiktoken", ".yaml", ".yml")


def is_state(name: str) -> bool:
    """Whether such a file has what training resumes from, other than weights."""
    return any(pattern.fullmatch(name) for pattern in (OPTIMIZER, _SHARED, _RANDOM))


def is_companion(path: Location) -> bool:
    """Whether it only goes with the weights. Scripts give those any name, so the contents have the last word."""
    if is_state(path.name):
        return not holds_weights(path)
    if path.suffix.lower() not in _TEXT_SUFFIXES or is_index(path):
        return False
    return not (path.stat().st_size and (is_archive(path) or is_safetensors(path)))


def holds_weights(path: Location) -> bool:
    """The tensors of samplers and generators are whole numbers, and those of schedulers and scalers are scalars."""
    if is_safetensors(path):
        return True
    with reading(path):
        return is_archive(path) and _has_weights(read_archive(path))


def _has_weights(tree: Any) -> bool:
    tensors = (each for each in split(tree).weights.values() if isinstance(each, StoredTensor))
    return any(each.shape and "float" in each.dtype_name for each in tensors)


def add_companions(saved: Saved, first: Sections) -> None:
    """Whoever wants only the weights gets them, whatever has happened to the other files."""
    if (home := saved.home) is None:
        return
    steps = [_add_shared, _add_random] + [_add_optimizers] * (not first.optimizers and not saved.optimizers)
    inner = tidied(first.extra)
    taken = set(inner) if isinstance(inner, dict) else {"extra"}
    for add in steps:
        try:
            add(saved, home, taken)
        except ShardingError as error:
            saved.optimizer_problem = saved.optimizer_problem or error
    used = {*saved.files, *(path.parent for path in saved.files), *saved.left_out}
    saved.left_out += [
        path
        for path in home.entries
        if path not in used
        and not path.name.startswith(".")
        and (path.suffix.lower() in STATE_SUFFIXES + _TEXT_SUFFIXES or path.is_dir())
    ]


def optimizers_in(home: Target) -> dict[int, list[Location]]:
    """By number, a file or folder of each layout."""
    layouts: dict[int, dict[str, Location]] = {}
    for path, match in home.matching(OPTIMIZER).items():
        if match[2] or path.is_dir():
            layouts.setdefault(int(match[1] or 0), {}).setdefault(re.sub("[0-9]", "", match[2] or "").lower(), path)
    return {number: list(paths.values()) for number, paths in sorted(layouts.items())}


class OptimizerFiles:
    """`states` has each rank's state dict, and is empty if these are not the files of one optimizer."""

    def __init__(self, path: Location) -> None:
        self.states: list[dict[str, Any]] = []
        self.ranks = RankFiles((path,)) if path.is_dir() else RankFiles.around(path)
        with reading(path):
            if not (any(map(DCP_FILE.fullmatch, names_in(path))) if path.is_dir() else is_archive(path)):
                return
            if path.is_dir():
                tree, self.files = read_dcp(path)
                trees, self.ranks = [tree], RankFiles((self.files[0],))
            else:
                trees, self.files = list(map(read_archive, self.ranks.paths)), list(self.ranks.paths)
            trees = [{"optimizer": tree} for tree in trees]
            join_pieces(trees, self.ranks)
            by_rank = [list(take_optimizers(tree).values()) for tree in trees]
            #: What else the first rank saved there, such as the epoch.
            self.rest = trees[0].get("optimizer")
            is_checkpoint = _has_weights(map_leaves(self.rest, lambda leaf: leaf))
        if all(len(found) == 1 for found in by_rank) and not is_checkpoint:
            self.states = [found[0] for found in by_rank]


def _add_optimizers(saved: Saved, home: Target, taken: set[Any]) -> None:
    own = saved.own_optimizers
    found = {n: paths for n, paths in optimizers_in(home).items() if own is None or n in own}
    for number, (path, *rivals) in found.items():
        if path in saved.files:
            continue
        if rivals:
            names = some_of(each.name for each in (path, *rivals))
            doubt = f"{str(home.folder)!r} has {names}, of different saves. Move the older one away."
        elif not (read := OptimizerFiles(path)).states:
            doubt = f"{str(path)!r} does not hold the state dict of one optimizer alone, as torch.save writes it."
        else:
            key = f"optimizer_{number}" if len(found) > 1 else ""
            saved.optimizers[key] = read.states, read.ranks
            saved.optimizer_files += read.files
            saved.files += read.files
            if read.rest:
                _add_extra(saved, key or "optimizer", path, [read.rest], taken)
            continue
        saved.optimizer_doubt = ShardingError(doubt)


def _add_extra(saved: Saved, key: str, path: Location, values: list[Any], taken: set[Any]) -> None:
    """`values` has one for all ranks, or one for each."""
    if key in taken or key in saved.extras[0]:
        saved.notes.append(f"The extra already has {key!r}, so it has {path.name} under that file's whole name.")
        key = path.name
    count = max(len(values), len(saved.extras))
    saved.extras = [{**saved.extras[n % len(saved.extras)], key: values[n % len(values)]} for n in range(count)]


def _add_shared(saved: Saved, home: Target, taken: set[Any]) -> None:
    for path, match in home.matching(_SHARED).items():
        if path in saved.files or path.is_dir() or not (match[2] or is_archive(path)):  # sklearn has scalers too
            continue
        value = read_json(path) if match[2] else read_archive(path)
        # The step and the epoch go to the top, where the other trainers have them.
        if match[2] and isinstance(value, dict) and value.keys().isdisjoint((*taken, *saved.extras[0])):
            saved.extras = [{**extra, **value} for extra in saved.extras]
        else:
            _add_extra(saved, (match[1] or match[2]).lower(), path, [value], taken)
        saved.files.append(path)


def _add_random(saved: Saved, home: Target, taken: set[Any]) -> None:
    kinds: dict[str, dict[int, Location]] = {}
    for path, match in home.matching(_RANDOM).items():
        if path not in saved.files and is_archive(path):
            kinds.setdefault(match[1].lower(), {})[int(match[2] or 0)] = path
    for kind, paths in kinds.items():
        # On several hosts with no shared disk, a folder has only its own ranks' files.
        if max(paths) >= len(paths) or len(paths) < saved.writers or len(saved.extras) not in (1, len(paths)):
            saved.notes.append(f"Only some ranks' {kind} files are here, so none is read.")
            continue
        _add_extra(saved, kind, paths[0], [read_archive(paths[rank]) for rank in range(len(paths))], taken)
        saved.files += paths.values()
