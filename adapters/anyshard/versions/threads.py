"""torch's own threads. Only Linux lists them, and old releases leave some unnamed."""

from __future__ import annotations

import contextlib
from pathlib import Path


def threads_named(prefix: str) -> list[int]:
    found = []
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # it has ended
            if name.read_bytes().startswith(prefix.encode()):
                found.append(int(name.parent.name))
    return found
