"""Whether `anyshard run` would work on a code base, as far as its text tells."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from anyshard.scan.catalog import OURS_GLOBAL, OURS_LOCAL
from anyshard.scan.codebase import Codebase
from anyshard.scan.findings import USE, Finding

WORKS, BLOCKED, NOT_NEEDED, NO_WRAPPER = "works", "blocked", "not needed", "no wrapper"
#: Traps at which a drop-in does otherwise than its original.
CHANGES = {
    "plain-clipping": "the drop-in would clip by the true norm, and so train differently",
    "plain-scaler": "the drop-in would skip a step on all ranks, and so train differently",
    "flat-names": "the drop-in would show the plain names here, and so may train differently",
    "local-state-dict": "the drop-in cannot read the files that this has written",
}
#: Libraries that build a wrapper for the script, each with the names that it does so for.
_TRAINERS = {
    "transformers": r"\w*Trainer",
    "trl": r"\w*Trainer",
    "accelerate": "Accelerator",
    "lightning": "Trainer|Fabric",
    "pytorch_lightning": "Trainer",
    "lightning_fabric": "Fabric",
    "mmengine": r"\w*Runner",
}


class RunVerdict(NamedTuple):
    answer: str
    #: The backends and libraries whose wrappers the code uses.
    wrappers: list[str]
    blockers: list[Finding]
    #: Where the run would differ from the stock one.
    changes: list[Finding]


def verdict_on(codebase: Codebase, findings: Sequence[Finding]) -> RunVerdict:
    used = {each.backend for each in findings if each.kind == USE} | _trainers_in(codebase)
    blockers = [each for each in findings if each.kind == "no-equivalent"]
    if not used:
        is_ours = any(codebase.backends(source) & {OURS_GLOBAL, OURS_LOCAL} for source in codebase.outlines)
        return RunVerdict(NOT_NEEDED if is_ours else NO_WRAPPER, [], [], [])
    changes = [each for each in findings if each.kind in CHANGES]
    return RunVerdict(BLOCKED if blockers else WORKS, sorted(used), blockers, changes)


def _trainers_in(codebase: Codebase) -> set[str]:
    """By the text, since such files have nothing else that is worth parsing them for."""
    found = set()
    for library, names in _TRAINERS.items():
        imports = re.compile(rf"^[ \t]*(from|import) +{library}\b", re.MULTILINE)
        builds = re.compile(rf"\b({names})(\.from_cfg)?[()]")
        texts = (source.text for source in codebase.sources if library in source.text)
        if any(imports.search(text) and builds.search(text) for text in texts):
            found.add(library)
    return found
