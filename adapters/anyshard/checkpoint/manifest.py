"""The one file that says what a checkpoint of ours holds."""

from __future__ import annotations

import json
import zlib
from pathlib import Path
from typing import Any

from anyshard.errors import ShardingError

MANIFEST = "anyshard.json"
VERSION = 1
MAX_BYTES = 1 << 30


def _checksum(contents: Any) -> int:
    return zlib.crc32(json.dumps(contents, separators=(",", ":")).encode())


def seal(contents: dict[str, Any]) -> str:
    return json.dumps({"format": "anyshard", "version": VERSION, "crc32": _checksum(contents), "contents": contents})


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    if path.stat().st_size > MAX_BYTES:
        raise ShardingError(f"{str(path)!r} is larger than a manifest may be ({MAX_BYTES:,} bytes).")
    try:
        sealed = json.loads(path.read_bytes())
        if sealed["version"] > VERSION:
            raise ShardingError(
                f"{str(path)!r} has format version {sealed['version']}, and this anyshard reads up to {VERSION}. "
                "Upgrade anyshard."
            )
        if sealed["crc32"] != _checksum(sealed["contents"]):
            raise ValueError("its checksum differs")
        return dict(sealed["contents"])
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, cause: object) -> ShardingError:
    detail = f"it lacks {cause}" if isinstance(cause, KeyError) else cause
    return ShardingError(f"{str(path)!r} is damaged: {detail}. Restore it from a copy, or use an earlier checkpoint.")
