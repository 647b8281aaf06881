"""Hidden files that are renamed once they are whole, or that only try a place out."""

from __future__ import annotations

import contextlib
import os
import re
import secrets
from pathlib import Path
from typing import TypeVar

from anyshard.formats.storage import Location, Url, as_os_error

DRAFT = re.compile(r"\.anyshard-[0-9a-f]{16}-.*\.partial", re.DOTALL)

_Place = TypeVar("_Place", Path, Url)


def draft_name(save_id: str, label: str) -> str:
    return f".anyshard-{save_id}-{label}.partial"


def draft_of(path: _Place) -> _Place:
    # Some of fsspec's renames take a name for a glob.
    return path.with_name(draft_name(secrets.token_hex(8), re.sub(r"[*?\[\]]", "_", path.name[:50])))


def rename(draft: _Place, path: _Place) -> None:
    try:
        if isinstance(draft, Url):
            with as_os_error():
                draft.system.mv(draft.path, path.path)
        else:
            draft.replace(path)
    except OSError as error:
        advice = ". If this is a mounted object store, pass its URL" if isinstance(draft, Path) else ""
        raise OSError(error.errno, f"a rename fails there ({error.strerror or error}){advice}") from error


def drop(draft: Location) -> None:
    """If that fails, it is debris like that of a killed process."""
    with contextlib.suppress(OSError):
        draft.unlink()


def flush_names(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some file systems cannot flush a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
