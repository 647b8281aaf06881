"""The modules of one unit, and the switch that makes them plain modules for the length of a forward."""

from __future__ import annotations

import types
from collections.abc import Sequence
from typing import Any, Callable

import torch
from torch import nn

from anyshard.runtime.bucket import Bucket
from anyshard.runtime.inspection import touches_data
from anyshard.runtime.tables import Table, cache_weights, refuse_change

_MODULE_INTERNALS = frozenset(vars(nn.Module()))


class Scope:
    """A unit's modules, less the units within it."""

    def __init__(self, name: str, modules: Sequence[nn.Module], is_root: bool) -> None:
        self.name, self.modules, self.is_root = name, modules, is_root
        tables = {module: table for module in modules if isinstance(table := module._parameters, Table)}
        self._tables = [
            (vars(module), table, {name: weight and weight.whole for name, weight in table.weights.items()})
            for module, table in tables.items()
        ]
        used = (weight.bucket for table in tables.values() for weight in table.weights.values() if weight)
        #: Its own, and those of outer units that hold weights tied to these.
        self.buckets: list[Bucket] = sorted(set(used), key=lambda bucket: bucket.index)
        self.touches_data = any(touches_data(type(module)) for module in modules)  # type: ignore[arg-type]
        self._recurrent = [module for module in modules if isinstance(module, nn.RNNBase)]
        #: For each inner module: its attributes, our `forward`, and the instance's own that this shadows.
        self.inner_entries: list[tuple[dict[str, Any], Callable[..., Any], Callable[..., Any] | None]] = []
        #: Whether a backward has entered it other than through a result that we saw. None before the first one.
        self.leaks: bool | None = None
        #: The scope that ran after this one last time, by whether the call was routine. In others, ranks may differ.
        self.followers: dict[bool, Scope] = {}

    def open(self) -> list[Any]:
        """Swap in plain dicts of whole weights, which are fast and which torch.compile can trace."""
        undo: list[Any] = []
        for attributes, _, plain in self._tables:
            undo.append((attributes, "_parameters", attributes["_parameters"]))
            attributes["_parameters"] = plain
        if not self._needs_watching():
            for attributes, entry, shadowed in self.inner_entries:
                if attributes.get("forward") is entry:
                    undo.append((attributes, "forward", entry))
                    del attributes["forward"]
                    if shadowed is not None:
                        attributes["forward"] = shadowed
        for module in self._recurrent:
            cache_weights(module)
        return undo

    def _needs_watching(self) -> bool:
        """A hook or a global list can carry off an inner result. With the entries left in place, we see it too."""
        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in self.modules[1:])
        return torch.is_grad_enabled() and (has_hooks or self.leaks is not False)

    def close(self, undo: list[Any]) -> None:
        for attributes, name, value in undo:
            attributes[name] = value

    def check_tables(self) -> None:
        for _, table, plain in self._tables:
            for name, parameter in plain.items():
                weight = table.weights.get(name)
                if parameter is not (weight and weight.whole):
                    plain[name] = weight and weight.whole
                    raise refuse_change(weight.name if weight else name)

    def replace_in_attributes(self, replace: Callable[[Any], Any]) -> None:
        """Modules also hand out results by keeping them, as mixtures of experts do with their balance loss."""
        for module in self.modules:
            attributes = vars(module)
            for name in attributes.keys() - _MODULE_INTERNALS:
                value = attributes[name]
                if not isinstance(value, (int, float, str, types.FunctionType)) and name != "_flat_weights":
                    attributes[name] = replace(value)
