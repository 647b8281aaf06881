"""Holds the tables of docs/patches.md against the patches that a process has made."""

import fnmatch
import re
from pathlib import Path

from parity import TORCH

PAGE = Path(__file__).parents[2] / "docs" / "patches.md"


def _applies(when):
    bounds = re.findall(r"(from|before) torch (\d+)\.(\d+)", when.lower())
    return all(((int(major), int(minor)) <= TORCH) == (word == "from") for word, major, minor in bounds)


def listed(heading, without=None):
    """The dotted names in that section's table, for this release of torch. Rows that say `without` are left out."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(.+?)` \| (.+?) \| (.+?) \| .+ \|$", section, re.MULTILINE)
    rows = [row for row in rows if without is None or without not in row[2]]
    return {
        f"{owner}.{name}" for owner, names, when in rows if _applies(when) for name in re.findall(r"`(.+?)`", names)
    }


def assert_table_is_true(heading, made):
    """What `made` has beyond that table must be in those whose patches any process may have."""
    patterns = listed(heading)
    known = patterns | listed("torch, fairscale and Python") | listed("transformers, accelerate and peft")
    unlisted = sorted(name for name in made if not any(fnmatch.fnmatchcase(name, pattern) for pattern in known))
    expected = listed(heading, without="for a model on a GPU")
    unmade = sorted(pattern for pattern in expected if not fnmatch.filter(made, pattern))
    assert not unlisted and not unmade, f"patched but not listed: {unlisted}; listed but not patched: {unmade}"
