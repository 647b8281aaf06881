"""What a module finds in its `_parameters`: the user's objects at rest, gathered weights within a call."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from anyshard.state.param import find_param, refuse_change
from anyshard.state.sharded import ShardedState


class ParameterTable(dict):  # type: ignore[type-arg]
    """As a plain dict it holds what is there at rest."""

    def __init__(self, sharded: ShardedState, parameters: Mapping[str, Any]) -> None:
        #: None where the module has None, or a parameter that is ignored.
        self.sharded, self.params = sharded, {name: find_param(parameter) for name, parameter in parameters.items()}
        super().__init__((name, param.shown if param else parameters[name]) for name, param in self.params.items())

    def unsharded(self, name: str) -> Any:
        param = self.params.get(name)
        return super().get(name) if param is None else param.unsharded

    def __getitem__(self, name: str) -> Any:
        param = self.params[name]
        if param is None:
            return super().__getitem__(name)
        if self.sharded.summoned is not None:
            return self.sharded.summoned.look_up(param)
        if param in self.sharded.shown_cast:
            return param.parameter.to(param.layout.compute_dtype)
        return self.sharded.scheduler.look_up(param)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.params else default

    def items(self) -> Any:
        is_whole = self.sharded.summoned is not None or self.sharded.scheduler.lists_unsharded()
        if not is_whole and not self.sharded.shown_cast:
            return super().items()
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (parameter for _, parameter in self.items())

    def __setitem__(self, name: str, parameter: Any) -> None:
        param = self.params.get(name)
        if param is None and parameter is super().get(name):
            self.params[name] = None
            super().__setitem__(name, parameter)
        elif param is None or find_param(parameter) is not param:
            summoned = self.sharded.summoned
            if param is None or summoned is None or parameter is None or parameter.shape != param.shape:
                raise refuse_change(param.name if param else name)
            summoned.assign(param, parameter)

    def __delitem__(self, name: str) -> None:
        param = self.params[name]
        if param is not None:
            raise refuse_change(param.name)
        del self.params[name]
        super().__delitem__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(super().items()),)
