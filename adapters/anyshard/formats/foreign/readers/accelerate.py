"""The FSDP weights of accelerate and the Trainer: one file, one for each rank, or a distributed checkpoint."""

from __future__ import annotations

import re

from anyshard.errors import ShardingError, some_of
from anyshard.formats.foreign.archive import read_archive
from anyshard.formats.foreign.companions import OPTIMIZER
from anyshard.formats.foreign.dcp import read_dcp
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.target import Saved, Target

ORDER = 20
_FSDP = re.compile(r"pytorch_model_fsdp(?:_([0-9]{1,3}))?((?:_rank[0-9]+)?\.bin)?", re.IGNORECASE)


def read(target: Target) -> Saved | None:
    if _FSDP.fullmatch(target.folder.name) or OPTIMIZER.fullmatch(target.folder.name):
        target = target.above if target.above.matching(_FSDP) else target
    found, named = target.matching(_FSDP), target.named
    # The Trainer resumes from these, and not from the copy that it leaves for transformers.
    if not found or (named and named not in found and not (OPTIMIZER.fullmatch(named.name) and named.is_dir())):
        return None
    models = {int(match[1] or 0): path for path, match in reversed(found.items())}
    number = int(found[named][1] or 0) if named is not None and named in found else min(models)
    layouts = {re.sub("[0-9]", "", m[2] or "").lower(): p for p, m in found.items() if int(m[1] or 0) == number}
    if len(layouts) > 1 and named not in found:
        names = some_of(path.name for path in layouts.values())
        raise ShardingError(f"{str(target.folder)!r} has {names}, of different saves. Pass the one that you want.")
    path = named if named is not None and named in found else next(iter(layouts.values()))
    if path.is_dir():
        saved = Saved.of(*read_dcp(path), "accelerate, sharded")
    else:
        ranks = RankFiles.around(path)
        kind = "accelerate, per rank" if len(ranks.paths) > 1 else "accelerate, full"
        saved = Saved([{"model": read_archive(each)} for each in ranks.paths], ranks, list(ranks.paths), kind)
    saved.home, saved.models, saved.number = target, dict(sorted({**models, number: path}.items())), number
    return saved
