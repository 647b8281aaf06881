"""What a module finds in its `_parameters`: pieces at rest, whole weights within a call."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torch import nn

from anyshard.errors import ShardingError
from anyshard.runtime.pieces import Weight, find_weight

if TYPE_CHECKING:
    from anyshard.runtime.engine import Engine

# These walk every parameter for torch's own records, and compute nothing with them.
_BOOKKEEPING = frozenset(("_save_to_state_dict", "_load_from_state_dict", "_apply", "__dir__"))


class Table(dict):  # type: ignore[type-arg]
    """Holds the pieces, and asks the engine what to hand out for each."""

    def __init__(self, engine: Engine, weights: dict[str, Weight | None]) -> None:
        super().__init__((name, weight and weight.piece) for name, weight in weights.items())
        self.engine, self.weights = engine, weights

    def __getitem__(self, name: str) -> Any:
        weight = self.weights[name]
        return weight and self.engine.look_up(weight)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.weights else default

    def items(self) -> Any:
        if not self.engine.lists_wholes() or sys._getframe(1).f_code.co_name in _BOOKKEEPING:
            return super().items()
        return ((name, self[name]) for name in self)

    def values(self) -> Iterator[Any]:  # type: ignore[override]
        return (parameter for _, parameter in self.items())

    def __setitem__(self, name: str, parameter: Any) -> None:
        weight = self.weights.get(name)
        if weight is None and parameter is None:
            self.weights[name] = None
            super().__setitem__(name, None)
        elif weight is None or find_weight(parameter) is not weight:
            viewer = self.engine.viewer
            if weight is None or viewer is None or parameter is None or parameter.shape != weight.shape:
                raise refuse_change(weight.name if weight else name)
            viewer.assign(weight, parameter)

    def __delitem__(self, name: str) -> None:
        weight = self.weights[name]
        if weight is not None:
            raise refuse_change(weight.name)
        del self.weights[name]
        super().__delitem__(name)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return dict, (dict(super().items()),)


def refuse_change(name: str) -> ShardingError:
    return ShardingError(
        f"The parameter {name!r} was added, replaced or removed after wrapping, so it would not be sharded or "
        "averaged. Change the model before wrapping; set values with load_state_dict() or gathered(writeback=True)."
    )


def cache_weights(module: nn.Module) -> None:
    """Recurrent layers keep a list of their weights, which old releases renew only in `__setattr__`."""
    if isinstance(module, nn.RNNBase):
        module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]
