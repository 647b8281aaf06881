"""Lightning's folder: a distributed checkpoint, and all that is neither model nor optimizer in meta.pt."""

from __future__ import annotations

import re

from anyshard.formats.foreign.archive import read_archive
from anyshard.formats.foreign.dcp import DCP_FILE, read_dcp
from anyshard.formats.foreign.target import Saved, Target

ORDER = 30
_META = re.compile(r"meta\.pt", re.IGNORECASE)


def read(target: Target) -> Saved | None:
    meta = next(iter(target.matching(_META)), None)
    if meta is None or not target.matching(DCP_FILE) or not (target.pick(_META) or target.pick(DCP_FILE)):
        return None
    (tree, files), rest = read_dcp(target.folder), read_archive(meta)
    extra = rest if isinstance(rest, dict) and rest.keys().isdisjoint(tree) else {"meta": rest}
    return Saved.of(tree, [*files, meta], "Lightning", home=target, extras=[extra])
