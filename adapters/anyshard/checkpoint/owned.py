"""What differs between the ranks is stored under `<name>@rank<r>`. For an inner model, r is its first rank."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from torch import nn

from anyshard.checkpoint.packed import ignored_tensors
from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import Contents
from anyshard.formats.storage import Location
from anyshard.plan.ignored import is_ignored, own_names
from anyshard.plan.names import plain_name
from anyshard.ranks.topology import Team
from anyshard.state import ShardedState, parameters_by_name, parameters_of

_OF_A_RANK = re.compile(r"(.+)@rank([0-9]{1,9})", re.DOTALL)
_Value = TypeVar("_Value")


class Holders:
    """Which rank each of the model's names is stored for. Ranks are counted within the model's team."""

    def __init__(self, root: nn.Module, team: Team, inner: Mapping[ShardedState, str]) -> None:
        """`inner` has the prefixes of the models within, outer ones first."""
        self._team = team
        self._all = {plain_name(name): each for name, each in parameters_by_name(root).items()}
        self._parameters = [name for name, each in self._all.items() if is_ignored(each)]
        listed = {prefix + name for each, prefix in inner.items() for name in own_names(each.root)} | own_names(root)
        self._own = {*self._parameters, *(map(plain_name, ignored_tensors(root)) if self._parameters else ())}
        modules = list(root.named_modules(remove_duplicate=False)) if listed or self._own else []
        buffers = (f"{path}.{name}".lstrip(".") for path, module in modules for name in module._buffers)
        self._own.update(map(plain_name, listed.intersection(buffers)))
        self._own_modules = tuple(plain_name(f"{path}.") for path, each in modules if self._owns_all(path, each))
        self._firsts = {
            plain_name(prefix): team.ranks.index(each.topology.everyone.ranks[0])
            for each, prefix in inner.items()
            if each.topology.everyone.size < team.size
        }
        #: Own names whose values have turned out to be the same on all ranks.
        self.equal: set[str] = set()

    @classmethod
    def of(cls, sharded: ShardedState) -> Holders:
        return cls(sharded.root, sharded.topology.everyone, sharded.inner_prefixes())

    def _owns_all(self, path: str, module: nn.Module) -> bool:
        """Then the module's other state is this rank's too."""
        names = [*parameters_of(module), *(name for name, _ in nn.Module.named_buffers(module))]
        return bool(path and names) and all(plain_name(f"{path}.{name}") in self._own for name in names)

    def is_own(self, name: str) -> bool:
        return name in self._own or name.startswith(self._own_modules)

    def rank_of(self, name: str) -> int | None:
        """None if all ranks share it."""
        if self.is_own(name):
            return None if name in self.equal else self._team.rank
        return next((rank for prefix, rank in reversed(self._firsts.items()) if name.startswith(prefix)), None)

    def stored_name(self, path: str) -> str:
        rank = self.rank_of(name := plain_name(path))
        return name if rank is None else f"{name}@rank{rank}"

    def is_written_here(self, path: str) -> bool:
        return (self.rank_of(plain_name(path)) or 0) == self._team.rank

    def select(self, contents: Contents, path: Location) -> Contents:
        """With this rank's values under the plain names, and without those of the others."""
        matches = [*filter(None, map(_OF_A_RANK.fullmatch, (*contents.tensors, *contents.module_state)))]
        if not matches:
            return contents
        mine: dict[str, str | None] = {}
        for match in matches:
            name, rank = match[1], int(match[2])
            holder = self.rank_of(plain_name(name))
            mine[match[0]] = name if holder == rank else None
            is_shared = holder is None and plain_name(name) in self._all
            if is_shared or rank >= self._team.size or (rank == self._team.rank and holder != rank):
                raise _refuse(path, f"no rank here owns its {match[0]!r}")

        def selected(entries: Mapping[str, _Value]) -> dict[str, _Value]:
            return {new: value for name, value in entries.items() if (new := mine.get(name, name)) is not None}

        def group_of(group: dict[str, Any]) -> dict[str, Any]:
            return {**group, "params": list(selected(dict.fromkeys(group["params"])))}

        tensors = selected(contents.tensors)
        present = {*map(plain_name, (*tensors, *contents.omitted))}
        absent = (name for name in self._parameters if name not in present)
        # A quantised weight is stored as its parts.
        if missing := [name for name in absent if not any(each.startswith(f"{name}.") for each in present)]:
            raise _refuse(path, f"it lacks {some_of(missing)} for rank {self._team.rank}")
        optimizers = {
            key: dataclasses.replace(each, groups=[*map(group_of, each.groups)], state=selected(each.state))
            for key, each in contents.optimizers.items()
        }
        return dataclasses.replace(
            contents, tensors=tensors, module_state=selected(contents.module_state), optimizers=optimizers
        )


def _refuse(path: Location, problem: str) -> ShardingError:
    return ShardingError(
        f"{str(path)!r} has values for single ranks, and {problem}. Load it on as many ranks as saved it, with the "
        "same `ignore` and inner models. To deal them out anew, convert it to a .pt file and edit that."
    )
