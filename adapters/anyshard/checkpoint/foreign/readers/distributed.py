"""torch's distributed checkpoint, alone in its folder."""

from __future__ import annotations

from anyshard.checkpoint.foreign.dcp import DCP_FILE, read_dcp
from anyshard.checkpoint.foreign.target import Saved, Target

ORDER = 40


def read(target: Target) -> Saved | None:
    if target.pick(DCP_FILE) is None:
        return None
    tree, files = read_dcp(target.folder)
    saved = Saved.of(tree, files, "distributed checkpoint", home=target)
    if "optimizer_0" in tree:
        saved.notes.append("The keys are Lightning's, but its meta.pt, with the step and the schedulers, is not here.")
    return saved
