"""Finds the Python files of a code base, and parses one within limits."""

from __future__ import annotations

import dataclasses
import functools
import os
import re
import tokenize
from collections.abc import Iterator
from pathlib import Path

import libcst as cst

from anyshard.scan.nesting import nesting_problem

MAX_BYTES = 1 << 20
#: A file up to this size is read, to see whether it matters.
MAX_SEARCHED_BYTES = 1 << 24

SUFFIXES = (".py", ".pyi", ".pyw")
_FOREIGN_FOLDERS = {".git", ".hg", ".svn", ".tox", ".nox", ".ipynb_checkpoints", "node_modules", "site-packages"}
_MARKS_OF_AN_ENVIRONMENT = {"pyvenv.cfg", "conda-meta"}


@dataclasses.dataclass(eq=False)
class Source:
    path: Path
    data: bytes = b""
    text: str = ""
    encoding: str = "utf-8"
    #: Why it was skipped.
    problem: str | None = None

    @functools.cached_property
    def words(self) -> frozenset[str]:
        return frozenset(re.findall(r"\w+", self.text))

    def parse(self) -> cst.Module | None:
        """None if that fails, and then `problem` says why."""
        if self.problem:
            return None
        try:
            if len(self.data) > MAX_BYTES:
                self.problem = f"it is over {MAX_BYTES:,} bytes"
            elif problem := nesting_problem(self.text):
                self.problem = problem
            else:
                return cst.parse_module(self.text)
        except cst.ParserSyntaxError as error:
            self.problem = f"it is not valid Python 3, near line {error.raw_line}"
        except Exception as error:  # the tokenizer has errors of its own, and libcst's differ by release
            self.problem = f"it is not valid Python 3: {error.args[0] if error.args else type(error).__name__}"
        return None


def read(path: Path) -> Source:
    source = Source(path)
    try:
        if path.stat().st_size > MAX_SEARCHED_BYTES:
            return Source(path, problem=f"it is over {MAX_BYTES:,} bytes")
        source.data = path.read_bytes()
        lines = source.data[:MAX_BYTES].splitlines(keepends=True)
        source.encoding, _ = tokenize.detect_encoding(iter(lines).__next__)
        source.text = source.data.decode(source.encoding)
    except OSError as error:
        source.problem = f"it cannot be read: {error.strerror}"
    except (SyntaxError, UnicodeError, LookupError) as error:
        source.problem = f"it is not UTF-8, or not in the encoding that it declares ({error})"
    return source


def find(root: Path) -> Iterator[Source]:
    """Links to folders are not followed. A folder that cannot be listed comes as a source with a problem."""
    if not root.is_dir():
        yield read(root)
        return
    errors: list[OSError] = []
    for folder, folders, names in os.walk(root, onerror=errors.append):
        if Path(folder) != root and _MARKS_OF_AN_ENVIRONMENT.intersection(folders + names):
            folders.clear()
            continue
        folders[:] = sorted(set(folders) - _FOREIGN_FOLDERS)
        paths = (Path(folder, name) for name in sorted(names) if name.endswith(SUFFIXES))
        yield from (read(path) for path in paths if os.path.isfile(path))
    yield from (Source(Path(error.filename), problem=f"it cannot be listed: {error.strerror}") for error in errors)
