"""verl's folder: a model, an optimizer and an extra file for each rank."""

from __future__ import annotations

import re

from anyshard.errors import ShardingError, some_of
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.target import Saved, Target
from anyshard.formats.foreign.tensorfiles import read_file

ORDER = 50
_FILE = re.compile(r"(model|optim|extra_state)(_world_size_([0-9]+)_rank_[0-9]+\.pt)", re.IGNORECASE)
_KEYS = {"model": "model", "optim": "optimizer", "extra_state": "extra_state"}


def read(target: Target) -> Saved | None:
    if (path := target.pick(_FILE)) is None:
        return None
    matches = target.matching(_FILE)
    models = {match[3]: each for each, match in reversed(matches.items()) if match[1].lower() == "model"}
    if target.named is None and len(models) > 1:
        names = some_of(sorted(each.name for each in models.values()))
        raise ShardingError(f"{str(target.folder)!r} holds several checkpoints: {names}. Pass one of those files.")
    first = matches[target.named or next(iter(models.values()), path)]
    found = {match[1].lower(): each for each, match in matches.items() if match[3] == first[3]}
    found.setdefault("model", path.with_name(f"model{first[2]}"))
    families = {key: RankFiles.around(found[kind]) for kind, key in _KEYS.items() if kind in found}
    trees = [dict(zip(families, map(read_file, paths))) for paths in zip(*(each.paths for each in families.values()))]
    for tree in trees:
        if isinstance(tree.get("extra_state"), dict) and tree.keys().isdisjoint(tree["extra_state"]):
            tree.update(tree.pop("extra_state"))
    return Saved(trees, families["model"], [each for family in families.values() for each in family.paths], home=target)
