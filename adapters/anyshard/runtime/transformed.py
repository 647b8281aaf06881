"""Calls under `torch.func`. Its backward has none of our hooks, so they compute with copies that are never freed."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError
from anyshard.runtime.calls import Method
from anyshard.runtime.handle import Handle
from anyshard.runtime.unit import Unit, cache_weights
from anyshard.state.param import ShardedParam, find_param
from anyshard.state.sharded import ShardedState, parameters_of
from anyshard.versions.subclasses import outside_transforms

_LABEL = "A call under torch.func"


class Transformed:
    def __init__(
        self, sharded: ShardedState, run: Callable[..., Any], handle_of: Mapping[ShardedParam, Handle]
    ) -> None:
        self._sharded, self._run, self._handle_of = sharded, run, handle_of
        #: They are in the ordinary graph, so a later backward() reaches the weights through them.
        self.copies: dict[ShardedParam, torch.Tensor] = {}

    def run(self, method: Method, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        earlier, groups = self.copies, dict[Handle, list[ShardedParam]]()
        with outside_transforms():
            for param in map(find_param, parameters_of(method.module).values()):
                if param is not None and param.owner is self._sharded and param not in earlier:
                    groups.setdefault(self._handle_of[param], []).append(param)
            new = self._as_call(self._copy_groups, list(groups.values())) if groups else []
        params, versions = [param for group in groups.values() for param in group], [copy._version for copy in new]
        self.copies = {**earlier, **dict(zip(params, new))}
        try:
            cache_weights(method.module)
            result = method.function(*args, **kwargs)
        finally:
            self.copies = earlier
        for param, copy, version in zip(params, new, versions):
            if copy._version != version:
                raise ShardingError(f"{_LABEL} cannot edit {param.name!r}. Edit it before or after the transform.")
        return result

    def _copy_groups(self, groups: list[list[ShardedParam]]) -> list[torch.Tensor]:
        return [copy for group in groups for copy in self._as_call(self._copy, group)]

    def _copy(self, params: list[ShardedParam]) -> list[torch.Tensor]:
        return [self._sharded.scheduler.look_up(param).clone() for param in params]

    def _as_call(self, function: Callable[[Any], list[torch.Tensor]], argument: Any) -> list[torch.Tensor]:
        root, unit = self._sharded.root, Unit("", (), False, {})
        method = Method(_LABEL, root, functools.partial(function, argument), unit, False, False)
        method.is_routine = True
        return self._run(method, (), {})  # type: ignore[no-any-return]
