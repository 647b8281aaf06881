"""torch's distributed checkpoint, alone in its folder."""

from __future__ import annotations

from anyshard.checkpoint.foreign.dcp import DCP_FILE, read_dcp
from anyshard.checkpoint.foreign.target import Saved, Target

ORDER = 40


def read(target: Target) -> Saved | None:
    if target.pick(DCP_FILE) is None:
        return None
    return Saved.of(*read_dcp(target.folder), "distributed checkpoint", home=target)
