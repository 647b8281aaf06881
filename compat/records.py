"""The recorded results: a JSON file per step of the matrix, and per GPU and release that was checked."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from compat.matrix import STEPS

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / "compat" / "results"
PASSED, FAILED, NOT_INSTALLED, CUT_OFF = "passed", "failed", "cannot be installed", "cut off"

Record = dict[str, Any]

# What a feature's test may see under each declared level. It sees "trained" where the device cannot show the effect.
_CONSISTENT = {
    "native": ("effective", "trained"),
    "emulated": ("effective", "trained"),
    "ignored": ("ineffective", "trained"),
    "refused": ("refused",),
}


def agree(declared: str, observed: str) -> bool:
    """`declared` is a level, and maybe a colon and a reason."""
    return observed in _CONSISTENT[declared.partition(":")[0]]


def disagreements(record: Record) -> Iterator[str]:
    for backend, features in record.get("observed", {}).items():
        for feature, observed in features.items():
            declared = record["declared"][backend][feature]
            if not agree(declared, observed):
                yield f"{feature} on {backend} is declared as {declared!r}, but the result is {observed!r}"


def read_all() -> dict[str, Record]:
    paths = {step: FOLDER / f"{step}.json" for step in STEPS}
    return {step: json.loads(path.read_text(encoding="utf-8")) for step, path in paths.items() if path.exists()}


def write(step: str, record: Record) -> None:
    replace_text(FOLDER / f"{step}.json", json.dumps(record, indent=1) + "\n")


def read_checks() -> list[Record]:
    return [json.loads(path.read_text(encoding="utf-8")) for path in sorted(FOLDER.glob("check-*.json"))]


def write_check(record: Record) -> None:
    """It replaces the one for the same GPU and release."""
    device = "simulated" if record["simulated"] else record["gpu"]
    words = re.findall(r"[a-z0-9]+", f"{device} {' '.join(record['torch'].split('.')[:2])}".lower())
    write("-".join(["check", *words]), record)


def replace_text(path: Path, text: str) -> None:
    """An interruption leaves the old file or the new one."""
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)
