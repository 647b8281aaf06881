"""torch's distributed checkpoint, alone in its folder."""

from __future__ import annotations

import contextlib
import re

from anyshard.formats.foreign.dcp import DCP_FILE, METADATA, read_dcp
from anyshard.formats.foreign.target import Saved, Target
from anyshard.formats.storage import Location

ORDER = 40


def read(target: Target) -> Saved | None:
    if target.pick(DCP_FILE) is None:
        return None
    tree, files = read_dcp(target.folder)
    saved = Saved.of(tree, files, "distributed checkpoint", home=target, left_out=_siblings(target))
    if "optimizer_0" in tree:
        saved.notes.append("The keys are Lightning's, but its meta.pt, with the step and the schedulers, is not here.")
    return saved


def _siblings(target: Target) -> list[Location]:
    """Scripts save `model` and `optimizer` side by side. Folders that differ only in their numbers are other steps."""
    found, kind = [], re.sub("[0-9]", "", target.folder.name)
    with contextlib.suppress(OSError):
        for path in target.above.entries:
            with contextlib.suppress(OSError):
                if re.sub("[0-9]", "", path.name) != kind and path.is_dir() and (path / METADATA).is_file():
                    found.append(path)
    return found
