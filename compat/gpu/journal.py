"""The result file: a line of JSON per event, so that several processes can add to it and a cut loses one line."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

Event = dict[str, Any]


def append(path: Path, event: str, **facts: Any) -> None:
    with path.open("ab", buffering=0) as file:
        file.write(json.dumps({"event": event, **facts}).encode() + b"\n")
        os.fsync(file.fileno())


def read(path: Path) -> list[Event]:
    *lines, last = path.read_text(encoding="utf-8").split("\n")
    events = [json.loads(line) for line in lines if line.strip()]
    with contextlib.suppress(json.JSONDecodeError):  # empty, or cut short
        events.append(json.loads(last))
    return events
