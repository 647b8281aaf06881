"""What a reader is asked, and what it answers."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any

from anyshard.errors import ShardingError
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.hints import Hints
from anyshard.formats.storage import Location

WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".ckpt", ".tar", ".safetensors")
STATE_SUFFIXES = (*WEIGHTS_SUFFIXES, ".pkl")


@dataclasses.dataclass(frozen=True)
class Target:
    folder: Location
    #: The file in it that the user named. None if that was the folder, or a file that only goes with the weights.
    named: Location | None
    hints: Hints
    #: What the user named, in either case.
    given: Location | None = None
    #: What a reader has to say about files that it passed over.
    notes: list[str] = dataclasses.field(default_factory=list)

    @functools.cached_property
    def entries(self) -> list[Location]:
        try:
            return sorted(path for path in self.folder.iterdir() if not path.name.startswith("._"))  # macOS adds those
        except (PermissionError, FileNotFoundError):
            if self.named is None:
                raise
            return [self.named]  # a web server, for one, need not list its folders

    @functools.cached_property
    def above(self) -> Target:
        return Target(self.folder.parent, self.folder, self.hints, self.given, self.notes)

    def matching(self, pattern: re.Pattern[str]) -> dict[Location, re.Match[str]]:
        return {path: match for path in self.entries if (match := pattern.fullmatch(path.name))}

    def pick(self, pattern: re.Pattern[str]) -> Location | None:
        """The named file if it matches. If none is named, the first that does."""
        if self.named is not None:
            return self.named if pattern.fullmatch(self.named.name) else None
        return next(iter(self.matching(pattern)), None)


@dataclasses.dataclass
class Saved:
    #: What each rank saved. Weights, optimizers and the rest are told apart later, and distributed tensors joined.
    trees: list[Any]
    ranks: RankFiles
    #: All that were read.
    files: list[Location]
    #: If the files' names or container say it.
    format: str | None = None
    #: The folder that is this checkpoint's alone. Optimizers, schedulers and the like that lie there are added.
    home: Target | None = None
    #: The models in that folder by accelerate's numbers, and which this is.
    models: dict[int, Location] = dataclasses.field(default_factory=dict)
    number: int = 0
    #: The numbers of its optimizers there, if not all are its own.
    own_optimizers: set[int] | None = None
    notes: list[str] = dataclasses.field(default_factory=list)
    left_out: list[Location] = dataclasses.field(default_factory=list)
    #: Optimizers that are not in `trees`: each rank's state dict, and its file.
    optimizers: dict[str, tuple[list[dict[str, Any]], RankFiles]] = dataclasses.field(default_factory=dict)
    #: More for the extra: one dict for all ranks, or one per rank.
    extras: list[dict[str, Any]] = dataclasses.field(default_factory=lambda: [{}])
    #: How many ranks wrote files, if not one for each tree.
    writers: int = 0
    #: Whether the trainer leaves frozen parameters out of its optimizer, and may leave them out of the files.
    drops_frozen: bool = False
    #: As in `Contents`.
    omitted: list[str] = dataclasses.field(default_factory=list)
    weights_problem: ShardingError | None = None
    optimizer_problem: ShardingError | None = None
    #: The files of the optimizers that were found beside the weights, and why one that is not damaged is of no use.
    optimizer_files: list[Location] = dataclasses.field(default_factory=list)
    optimizer_doubt: ShardingError | None = None

    @classmethod
    def of(cls, tree: Any, files: list[Location], kind: str | None, **more: Any) -> Saved:
        """One tree, whatever the number of files."""
        return cls([tree], RankFiles((files[0],)), files, kind, **more)
