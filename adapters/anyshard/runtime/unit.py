"""The modules of one unit, and the switch that makes them plain modules for the length of a forward."""

from __future__ import annotations

import types
from collections.abc import Mapping, Sequence
from typing import Any, Callable

import torch
from torch import nn

from anyshard.runtime.handle import EVERY, Handle
from anyshard.state.param import ShardedParam, refuse_change
from anyshard.state.tables import ParameterTable

_NOT_RESULTS = frozenset((*vars(nn.Module()), "_flat_weights", "forward"))
_WITHOUT_TENSORS = frozenset((bool, int, float, str, type(None), types.FunctionType))


class Unit:
    """A unit's modules, less the units within it."""

    def __init__(
        self, name: str, modules: Sequence[nn.Module], is_root: bool, handle_of: Mapping[ShardedParam, Handle]
    ) -> None:
        self.name, self.modules, self.is_root = name, modules, is_root
        tables = {module: table for module in modules if isinstance(table := module._parameters, ParameterTable)}
        self._tables = [
            (vars(module), table, {name: table.unsharded(name) for name in table}) for module, table in tables.items()
        ]
        used = (handle_of[param] for table in tables.values() for param in table.params.values() if param)
        #: Its own, and those of outer units that hold weights tied to these.
        self.handles: list[Handle] = sorted(set(used), key=lambda handle: handle.index)
        #: Its part of each handle's parameters, and whether other units of its group come before and after it.
        self.blocks = dict.fromkeys(self.handles, EVERY)
        self.has_earlier = self.has_later = False
        #: The name of its group's first unit.
        self.group: str | None = None
        self._recurrent = [module for module in modules if isinstance(module, nn.RNNBase)]
        #: For each inner module: its attributes, our `forward`, and the instance's own that this shadows.
        self.inner_methods: list[tuple[dict[str, Any], Callable[..., Any], Callable[..., Any] | None]] = []
        #: Whether a backward has entered it other than through a result that we saw. None before the first one.
        self.leaks: bool | None = None
        #: Whether a caller's torch.compile goes on within its forward.
        self.resumes_compiler = False
        #: The unit that ran after this one last time, by whether the call was routine. In others, ranks may differ.
        self.followers: dict[bool, Unit] = {}

    def join_group(self, group: Sequence[str]) -> None:
        self.has_earlier, self.has_later = self.name != group[0], self.name != group[-1]
        self.group = group[0]
        own = {param for _, table, _ in self._tables for param in table.params.values()}
        for handle in (handle for handle in self.handles if handle.unit == group[0]):
            places = [place for place, param in enumerate(handle.params) if param in own]
            self.blocks[handle] = slice(places[0], places[-1] + 1)
            handle.blocks.append(self.blocks[handle])

    def expect_compiler(self) -> None:
        self.leaks = False  # a compiler would trip over the methods that look for leaks
        for param in (param for handle in self.handles for param in handle.params):
            param.unsharded.__class__ = nn.Parameter  # and over a subclass. It counts edits of `.data` itself

    def open(self) -> list[Any]:
        """Swap in plain dicts of whole weights, which are fast and which torch.compile can trace."""
        undo: list[Any] = []
        for attributes, _, plain in self._tables:
            undo.append((attributes, "_parameters", attributes["_parameters"]))
            attributes["_parameters"] = plain
        if not self._needs_watching():
            for attributes, method, shadowed in self.inner_methods:
                if attributes.get("forward") is method:
                    undo.append((attributes, "forward", method))
                    del attributes["forward"]
                    if shadowed is not None:
                        attributes["forward"] = shadowed
        for module in self._recurrent:
            cache_weights(module)
        return undo

    def _needs_watching(self) -> bool:
        """A hook or a global list can carry off an inner result. With our methods left in place, we see it too."""
        has_hooks = any(module._forward_hooks or module._forward_pre_hooks for module in self.modules[1:])
        return torch.is_grad_enabled() and (has_hooks or self.leaks is not False)

    def close(self, undo: list[Any]) -> None:
        for attributes, name, value in undo:
            attributes[name] = value

    def check_tables(self) -> None:
        for _, table, plain in self._tables:
            for name, parameter in plain.items():
                if parameter is not table.unsharded(name):
                    param, plain[name] = table.params.get(name), table.unsharded(name)
                    raise refuse_change(param.name if param else name)

    def replace_in_attributes(self, replace: Callable[[Any], Any]) -> None:
        """Modules also hand out results by keeping them, as mixtures of experts do with their balance loss."""
        for module in self.modules:
            attributes = vars(module)
            for name in attributes.keys() - _NOT_RESULTS:
                if type(attributes[name]) not in _WITHOUT_TENSORS:
                    attributes[name] = replace(attributes[name])


def cache_weights(module: nn.Module) -> None:
    """Recurrent layers keep a list of their weights, which old releases renew only in `__setattr__`."""
    if isinstance(module, nn.RNNBase):
        module._flat_weights = [getattr(module, name, None) for name in module._flat_weights_names]
