"""Finds out whether a place can take a save, before any of its data is written.

Each rank leaves a small mark, and one looks for all marks in one listing. That one also tries the rest.
"""

from __future__ import annotations

import errno
import shutil
from collections.abc import Iterable
from pathlib import Path

from anyshard.errors import ShardingError
from anyshard.formats.drafts import draft_name, draft_of, drop
from anyshard.formats.sink import Sink, publish
from anyshard.formats.storage import Location, names_in


def _mark_of(folder: Location, save_id: str, rank: int) -> Location:
    return folder / draft_name(save_id, f"rank{rank}")


def mark(folder: Location, save_id: str, rank: int, size: int) -> None:
    """It is opened as this rank's file of `size` bytes will be, so a store's limit on those shows now."""
    folder.mkdir(parents=True, exist_ok=True)
    with Sink(_mark_of(folder, save_id, rank), size) as sink:
        sink.write(b"?")


def unmark(folder: Location, save_id: str, rank: int) -> None:
    drop(_mark_of(folder, save_id, rank))


def require_marks(folder: Location, save_id: str, ranks: Iterable[int]) -> None:
    names = set(names_in(folder))
    for rank in ranks:
        path = _mark_of(folder, save_id, rank)
        if path.name not in names and not path.exists():  # a mount may remember an earlier listing
            raise ShardingError(
                f"What rank {rank} writes in {str(folder)!r} cannot be seen by the rank that commits the save. Save "
                "to a folder that all ranks share."
            )


def require_room(folder: Location, size: int) -> None:
    """fsspec has no way to ask, and a mount that does not know says that it has no bytes at all."""
    if isinstance(folder, Path):
        usage = shutil.disk_usage(folder)
        if usage.total and usage.free < size:
            raise OSError(errno.ENOSPC, f"it needs {size:,} bytes, and {usage.free:,} are free")


def require_publishing(path: Location) -> None:
    """Rehearses, under another name, how that file will appear or be replaced."""
    trial = draft_of(path)  # type: ignore[type-var]
    try:
        if path.exists():
            publish(trial, b"old")
        publish(trial, b"newer")
        if trial.read_bytes() != b"newer":
            raise OSError(errno.ENOTSUP, "a new file does not replace an old one there")
    finally:
        drop(trial)
