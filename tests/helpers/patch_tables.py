"""Holds the lists in docs/patches.md against the patches that a process has made."""

import fnmatch
import re
from pathlib import Path

from parity import TORCH

PAGE = Path(__file__).parents[2] / "docs" / "patches.md"


def _applies(when):
    bounds = re.findall(r"(from|before) torch (\d+)\.(\d+)", when.lower())
    return all(((int(major), int(minor)) <= TORCH) == (word == "from") for word, major, minor in bounds)


def _expanded(pattern):
    """`owner.{a,b}` stands for two names."""
    owner, brace, names = pattern.rstrip("}").partition("{")
    return [owner + name for name in names.split(",")] if brace else [pattern]


def listed(heading, without=None):
    """The dotted names in that section, for this release of torch. Those whose condition says `without` are left out.

    An item has its names, each with any condition in brackets, then a colon and the reason.
    """
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    names = set()
    for item in re.findall(r"^- (.+?[`)]):\s", section, re.MULTILINE | re.DOTALL):
        for pattern, when in re.findall(r"`(.+?)`(?: \((.+?)\))?", item):
            if _applies(when) and (without is None or without not in when):
                names.update(_expanded(pattern))
    return names


def assert_table_is_true(heading, made):
    """What `made` has beyond that table must be in those whose patches any process may have."""
    patterns = listed(heading)
    known = patterns | listed("torch, fairscale and Python") | listed("transformers, accelerate and peft")
    unlisted = sorted(name for name in made if not any(fnmatch.fnmatchcase(name, pattern) for pattern in known))
    expected = listed(heading, without="on a GPU")
    unmade = sorted(pattern for pattern in expected if not fnmatch.filter(made, pattern))
    assert not unlisted and not unmade, f"patched but not listed: {unlisted}; listed but not patched: {unmade}"
