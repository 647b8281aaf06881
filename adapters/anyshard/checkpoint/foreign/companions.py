"""What accelerate, the Trainer and scripts like them save beside the weights. Each is read or named as left out."""

from __future__ import annotations

import re
from pathlib import PurePath
from typing import Any

from anyshard.checkpoint.foreign.archive import read_archive
from anyshard.checkpoint.foreign.dcp import read_dcp
from anyshard.checkpoint.foreign.pretrained import INDEX
from anyshard.checkpoint.foreign.rankfiles import RankFiles
from anyshard.checkpoint.foreign.sections import take_optimizers
from anyshard.checkpoint.foreign.spread import join_pieces
from anyshard.checkpoint.foreign.target import STATE_SUFFIXES, Saved, Target
from anyshard.checkpoint.manifest import read_json, reading
from anyshard.checkpoint.storage import Location
from anyshard.errors import ShardingError, some_of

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


def is_companion(name: str) -> bool:
    return is_state(name) or (PurePath(name).suffix.lower() in _TEXT_SUFFIXES and not INDEX.fullmatch(name))


def add_companions(saved: Saved, has_optimizer: bool) -> None:
    """Whoever wants only the weights gets them, whatever has happened to the other files."""
    if (home := saved.home) is None:
        return
    steps = [_add_shared, _add_random] + [_add_optimizers] * (not has_optimizer)
    for add in steps:
        try:
            add(saved, home)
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


def _add_optimizers(saved: Saved, home: Target) -> None:
    layouts: dict[int, dict[str, Location]] = {}
    for path, match in home.matching(OPTIMIZER).items():
        if saved.number in (None, number := int(match[1] or 0)) and (match[2] or path.is_dir()):
            layouts.setdefault(number, {}).setdefault(re.sub("[0-9]", "", match[2] or ""), path)
    for number, paths in sorted(layouts.items()):
        path, *rivals = paths.values()
        if rivals:
            names = some_of(each.name for each in paths.values())
            raise ShardingError(f"{str(home.folder)!r} has {names}, of different saves. Move the older one away.")
        with reading(path):
            if path.is_dir():
                tree, files = read_dcp(path)
                trees, ranks = [tree], RankFiles((files[0],))
            else:
                ranks = RankFiles.around(path)
                trees, files = list(map(read_archive, ranks.paths)), list(ranks.paths)
            trees = [{"optimizer": tree} for tree in trees]
            join_pieces(trees, ranks)
            by_rank = [list(take_optimizers(tree).values()) for tree in trees]
        if any(len(found) != 1 for found in by_rank):
            raise ShardingError(f"{str(path)!r} does not hold the state dict of one optimizer.")
        saved.optimizers[f"optimizer_{number}" if len(layouts) > 1 else ""] = [found[0] for found in by_rank], ranks
        saved.files += files


def _add_shared(saved: Saved, home: Target) -> None:
    for path, match in home.matching(_SHARED).items():
        value = read_json(path) if match[2] else read_archive(path)
        for extra in saved.extras:
            # The step and the epoch go to the top, where the other trainers have them.
            is_spread = match[2] and isinstance(value, dict) and extra.keys().isdisjoint(value)
            extra.update(value if is_spread else {(match[1] or match[2]).lower(): value})
        saved.files.append(path)


def _add_random(saved: Saved, home: Target) -> None:
    kinds: dict[str, dict[int, Location]] = {}
    for path, match in home.matching(_RANDOM).items():
        kinds.setdefault(match[1].lower(), {})[int(match[2] or 0)] = path
    for kind, paths in kinds.items():
        # On several hosts with no shared disk, a folder has only its own ranks' files.
        if max(paths) >= len(paths) or len(paths) < saved.writers or len(saved.extras) not in (1, len(paths)):
            saved.notes.append(f"Only some ranks' {kind} files are here, so none is read.")
            continue
        extras: list[dict[str, Any]] = saved.extras * (len(paths) // len(saved.extras))
        saved.extras = [{**extra, kind: read_archive(paths[rank])} for rank, extra in enumerate(extras)]
        saved.files += paths.values()
