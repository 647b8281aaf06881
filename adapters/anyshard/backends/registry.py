"""Finds a backend by name."""

from __future__ import annotations

import importlib.metadata

from anyshard.backends.ddp import Ddp
from anyshard.backends.fairscale import Fairscale
from anyshard.backends.fsdp1 import Fsdp1
from anyshard.backends.fsdp2 import Fsdp2
from anyshard.backends.protocol import Backend
from anyshard.errors import ShardingError, did_you_mean

#: Newest first, which is the order that `auto` tries.
BUILT_IN: dict[str, type[Backend]] = {backend.name: backend for backend in (Fsdp2, Fsdp1, Fairscale, Ddp)}


def available() -> list[str]:
    return [name for name, backend in BUILT_IN.items() if backend.why_missing() is None]


def find(name: str) -> type[Backend]:
    if name == "auto":
        return next(BUILT_IN[name] for name in available() if BUILT_IN[name].is_recommended())
    backend = BUILT_IN.get(name) or _plug_in(name)
    reason = backend.why_missing()
    if reason is not None:
        raise ShardingError(f"backend={name!r} cannot run: {reason}. Backends that can: {', '.join(available())}.")
    return backend


def _plug_in(name: str) -> type[Backend]:
    entries = {
        entry.name.lower(): entry
        for distribution in importlib.metadata.distributions()
        for entry in distribution.entry_points
        if entry.group == "anyshard.backends"
    }
    if name not in entries:
        known = ["auto", *BUILT_IN, *entries]
        raise ShardingError(
            f"Unknown backend {name!r}.{did_you_mean(name, known)} The backends are {', '.join(known)}."
        )
    return entries[name].load()  # type: ignore[no-any-return]
