"""Keys of a process group's store that are written once, by whichever rank comes first.

Before torch 2.4, `compare_set` allocates its result without the GIL, and crashes a process that has other threads.
"""

from __future__ import annotations

from typing import Any

from anyshard.versions.release import TORCH

_CAN_COMPARE = TORCH >= (2, 4)
_ABSENT = "absent"
#: Added to the count of claims once the value is there.
_WRITTEN = 1 << 32


def claim(store: Any, key: str, value: str) -> str:
    """The value that the key now has."""
    if _CAN_COMPARE:
        return str(store.compare_set(key, "", value).decode())
    if store.add(f"{key}/claims", 1) > 1:
        return str(store.get(key).decode())
    store.set(key, value)
    store.add(f"{key}/claims", _WRITTEN)
    return value


def peek(store: Any, key: str) -> str | None:
    """It never waits."""
    if _CAN_COMPARE:
        value = store.compare_set(key, _ABSENT, _ABSENT).decode()
        return None if value == _ABSENT else value
    return store.get(key).decode() if store.add(f"{key}/claims", 0) >= _WRITTEN else None


def forget(store: Any, key: str) -> None:
    store.delete_key(key)
    if not _CAN_COMPARE:
        store.delete_key(f"{key}/claims")
