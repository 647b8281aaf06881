"""Which code a check ran. The machine with the GPU may have the files without git."""

from __future__ import annotations

import hashlib
import shutil

from compat import runner
from compat.records import ROOT

_FOLDERS = ("adapters", "tests", "benchmarks")


def digest() -> str:
    paths = sorted(path for folder in _FOLDERS for path in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


def clean_commit() -> str | None:
    """None if these files are not those of a commit."""
    is_clean = shutil.which("git") and runner.git("status", "--porcelain", "--", *_FOLDERS) == ""
    return runner.git("rev-parse", "HEAD") if is_clean else None
