"""How many collectives a rank has begun, by the sequence numbers of its process groups."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Collection
from typing import Any

import torch.distributed as dist

from anyshard.versions import groups
from anyshard.versions.release import TORCH


def is_exact(group: Any) -> bool:
    """gloo counts sends too, as NCCL does before torch 2.4. Those differ between the ranks, unless there are two."""
    if not groups.counts_collectives(group):
        return False
    return group.size() == 2 or (dist.get_backend(group) == "nccl" and TORCH >= (2, 4))


class Counts:
    """On the groups that have all of these ranks, by name."""

    def __init__(self, ranks: tuple[int, ...]) -> None:
        self._ranks = ranks
        self._known: tuple[str, ...] = ()
        self._groups: list[tuple[str, weakref.ref[Any]]] = []

    def read(self) -> dict[str, int]:
        names = _names()
        if (known := tuple(names.values())) != self._known:
            with contextlib.suppress(KeyError, RuntimeError, ValueError):  # another thread is making or destroying one
                found = [(name, weakref.ref(group)) for group, name in names.items() if self._is_counted(group)]
                self._groups, self._known = found, known
        alive = [(name, group) for name, reference in self._groups if (group := reference()) is not None]
        return {name: groups.collectives_started(group) for name, group in alive}

    def _is_counted(self, group: Any) -> bool:
        return groups.counts_collectives(group) and set(self._ranks) <= set(groups.global_ranks(group))


def _names() -> dict[Any, str]:
    c10d: Any = dist.distributed_c10d
    return dict(c10d._world.pg_names if hasattr(c10d, "_world") else c10d._pg_names)


def read_named(wanted: Collection[str] | None = None) -> dict[str, int]:
    """On any of this rank's groups."""
    found = {}
    for group, name in _names().items():
        with contextlib.suppress(KeyError, RuntimeError, ValueError):
            if (wanted is None or name in wanted) and groups.counts_collectives(group):
                found[name] = groups.collectives_started(group)
    return found
