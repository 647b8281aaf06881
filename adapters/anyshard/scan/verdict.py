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
    "lightning": "Trainer|Fabric|LightningCLI",
    "pytorch_lightning": "Trainer|LightningCLI",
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
    return {
        library
        for library, names in _TRAINERS.items()
        if any(_takes_from(library, names, source.text) for source in codebase.sources if library in source.text)
    }


def _takes_from(library: str, names: str, text: str) -> bool:
    """A class of the script's own may have such a name too, and a config may build the library's without a call."""
    statement = rf"^[ \t]*(?:from +{library}\b[\w.]* +import|import +(?={library}\b))[ \t]*(\([^()]*\)|[^#\n]*)"
    imported = set(re.findall(r"\w+|\*", " ".join(re.findall(statement, text, re.MULTILINE))))
    if not imported:
        return False
    if "*" in imported:
        imported.update(re.findall(r"\w+", text))
    owners = re.findall(rf"(?<![\w.])(\w+)(?:\.\w+)*\.(?:{names})\b", text)
    return not imported.isdisjoint(owners) or any(re.fullmatch(names, name) for name in imported)
