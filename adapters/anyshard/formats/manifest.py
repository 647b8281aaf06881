"""The one file that says what a checkpoint of ours holds."""

from __future__ import annotations

import contextlib
import json
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

from anyshard.errors import ShardingError
from anyshard.formats.storage import Location, Readable, Url

MANIFEST = "anyshard.json"
OUR_FILE = re.compile(r"anyshard-[0-9a-f]{16}-(rank\d+\.(safetensors|json)|manifest\.json)")
VERSION = 3
MAX_BYTES = 1 << 30
_MAX_JSON_BYTES = 100_000_000
_LFS_POINTER = re.compile(rb"version https://(git-lfs|hawser)\.")

# What code that trusts a file's structure raises when the structure is another.
_MALFORMED = (
    *(ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, EOFError),
    *(struct.error, zipfile.BadZipFile, zlib.error),
)


def read_manifest(folder: Location) -> dict[str, Any]:
    """All of its contents."""
    path = folder / MANIFEST
    require_readable(path)
    try:
        sealed = json.loads(path.read_bytes())
        require_readable(path, sealed["version"])
        if sealed["crc32"] != zlib.crc32(json.dumps(sealed["contents"], separators=(",", ":")).encode()):
            raise ValueError("its checksum differs")
        return dict(sealed["contents"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, error) from error


def require_readable(path: Location, version: int = VERSION) -> None:
    if path.stat().st_size > MAX_BYTES:
        raise ShardingError(f"{str(path)!r} is larger than a manifest may be ({MAX_BYTES:,} bytes).")
    if version > VERSION:
        raise ShardingError(
            f"{str(path)!r} has format version {version}, and this anyshard reads up to {VERSION}. Upgrade anyshard."
        )


def damaged(path: Readable, cause: object) -> ShardingError:
    """Every reader ends here if a file is not what it expects."""
    if _is_lfs_pointer(path):
        return _not_downloaded(path)
    detail = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
    return ShardingError(f"{str(path)!r} is damaged: {detail}. Restore it from a copy, or use an earlier checkpoint.")


def refuse_lfs_pointer(path: Readable) -> None:
    """For a file that would otherwise be copied or passed over."""
    if _is_lfs_pointer(path):
        raise _not_downloaded(path)


def _is_lfs_pointer(path: Readable) -> bool:
    with contextlib.suppress(OSError):
        if isinstance(path, (Path, Url)) and path.is_file():
            with path.open("rb") as file:
                return bool(_LFS_POINTER.match(file.read(32)))
    return False


def _not_downloaded(path: Readable) -> ShardingError:
    return ShardingError(
        f"{str(path)!r} is a Git LFS pointer, not the file that it stands for. Run `git lfs pull` in that repository, "
        "or download the file itself."
    )


@contextlib.contextmanager
def reading(path: Readable) -> Iterator[None]:
    """Whatever goes wrong in this block is told as a fault of that file."""
    try:
        yield
    except ShardingError:
        raise
    except FileNotFoundError as error:
        raise missing(path) from error
    except OSError as error:
        raise ShardingError(f"{str(path)!r} cannot be read: {error.strerror or error}.") from error
    except _MALFORMED as error:
        raise damaged(path, error) from error


@contextlib.contextmanager
def writing(path: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ShardingError(f"{str(path)!r} cannot be written: {error.strerror or error}.") from error


def read_json(path: Location) -> Any:
    with reading(path):
        if path.stat().st_size > _MAX_JSON_BYTES:
            raise ValueError(f"it is over {_MAX_JSON_BYTES:,} bytes")
        return json.loads(path.read_bytes())


def missing(path: Readable) -> ShardingError:
    return ShardingError(f"{str(path)!r} is missing. Copy all of the checkpoint's files into one folder.")


def beside(folder: Location, name: str) -> Location:
    """The path that a manifest or an index names. It must lie in the same folder."""
    if name in ("", "..") or PurePath(name).name != name:
        raise ValueError(f"it names {name!r}, which is not a file in its own folder")
    return folder / name


def inside(folder: Location, name: str) -> Location:
    """As `beside`, for a file that must be there."""
    if not (path := beside(folder, name)).is_file():
        raise missing(path)
    return path
