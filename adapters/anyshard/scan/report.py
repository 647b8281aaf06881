"""A scan from start to end: what it found, and the changes that it can make."""

from __future__ import annotations

import contextlib
import difflib
import gc
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from anyshard.errors import ShardingError
from anyshard.scan import sources
from anyshard.scan.catalog import MOVES
from anyshard.scan.codebase import Codebase
from anyshard.scan.findings import USE, find_uses
from anyshard.scan.nesting import MAX_NESTING
from anyshard.scan.obstacles import Obstacle, find_obstacles
from anyshard.scan.rewrite import Rewrite
from anyshard.scan.traps import find_traps
from anyshard.scan.verdict import verdict_on

_FRAMES_PER_LEVEL = 20


class Report:
    def __init__(self, root: Path) -> None:
        if not root.is_dir() and (not root.is_file() or root.suffix not in (*sources.SUFFIXES, "")):
            raise ShardingError(f"{str(root)!r} is not a Python file. Pass a .py file, or a folder that has some.")
        limit = sys.getrecursionlimit()
        sys.setrecursionlimit(limit + _FRAMES_PER_LEVEL * MAX_NESTING)
        gc.disable()  # the syntax trees are millions of objects, and none is garbage
        try:
            self._scan(root)
        finally:
            gc.enable()
            sys.setrecursionlimit(limit)

    def _scan(self, root: Path) -> None:
        codebase = Codebase(root)
        self.file_count, self.parsed_count = len(codebase.sources), len(codebase.outlines)
        found = {*find_uses(codebase), *find_traps(codebase)}
        self.skipped = {str(each.path): each.problem for each in codebase.sources if each.problem}
        if self.skipped and not root.is_dir():
            raise ShardingError(f"{str(root)!r} was not scanned: {self.skipped[str(root)]}.")
        self.findings = sorted(
            (each for each in found if each.file not in self.skipped), key=lambda f: (*f[:2], f.kind != USE, f)
        )
        self.verdict = verdict_on(codebase, self.findings)
        #: The backends whose code `--fix` can move. Each moves as a whole, or not at all.
        self.movable: list[str] = []
        obstacles: set[Obstacle] = set()
        for backend in (each for each in MOVES if any(f.backend == each and f.kind == USE for f in self.findings)):
            changes, own = _rewrite(codebase, [backend])
            if changes or own or backend == "fairscale":
                own.update(find_obstacles(codebase, self.findings, backend), _unwritable(root, changes))
            self.movable += [backend] * bool(changes and not own)
            obstacles |= own
        self.obstacles = sorted(obstacles, key=lambda each: (each.file, each.line or 0, each.reason))
        self._changes = _rewrite(codebase, self.movable)[0] if self.movable else []

    @property
    def fixable(self) -> list[str]:
        return [str(each.source.path) for each in self._changes]

    def diff(self) -> Iterator[bytes]:
        """The lines of a patch, in each file's own encoding."""
        for change in self._changes:
            name = os.fsencode(change.source.path) + b"\t"  # which tells `patch` where a name with spaces ends
            old, new = (data.splitlines(keepends=True) for data in (change.source.data, change.data))
            for line in difflib.diff_bytes(difflib.unified_diff, old, new, name, name):
                yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"

    def fix(self) -> None:
        """All new files are complete before the first takes an old one's place."""
        contents = {each.source.path.resolve(): each.data for each in self._changes}
        staged: dict[Path, str] = {}
        try:
            for path, data in contents.items():
                with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".anyshard-", delete=False) as file:
                    staged[path] = file.name
                    file.write(data)
                shutil.copymode(path, file.name)
            for path, name in staged.items():
                os.replace(name, path)
        except OSError as error:
            for name in staged.values():
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name)
            raise ShardingError(
                f"{str(path)!r} cannot be written: {error.strerror}. Repair that, and rerun."
            ) from error


def _rewrite(codebase: Codebase, backends: list[str]) -> tuple[list[Rewrite], set[Obstacle]]:
    parsed = (each for each in codebase.sources if each in codebase.outlines and not each.problem)
    rewrites = [Rewrite(codebase, each, backends) for each in parsed]
    changes = [each for each in rewrites if each.data != each.source.data]
    return changes, {obstacle for each in rewrites for obstacle in each.obstacles}


def _unwritable(root: Path, changes: list[Rewrite]) -> Iterator[Obstacle]:
    for path in (each.source.path for each in changes):
        if not path.resolve().is_relative_to(root.resolve()):
            yield Obstacle(str(path), None, "it links to a file outside the scan")
        elif not os.access(path, os.W_OK):
            yield Obstacle(str(path), None, "it is read-only")
