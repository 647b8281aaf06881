"""The modules of one unit, and the switch that makes them plain modules for the length of a forward."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, Callable

from torch import nn

from anyshard.plan.packed import is_packed, packed_in
from anyshard.runtime.handle import Handle
from anyshard.state.param import ShardedParam, refuse_change
from anyshard.state.tables import ParameterTable
from anyshard.versions.transforms import may_compile_unseen_edits, outside_compiler


class Unit:
    """A unit's modules, less the units within it."""

    def __init__(
        self,
        name: str,
        modules: Sequence[nn.Module],
        is_root: bool,
        handle_of: Mapping[ShardedParam, Handle],
        taken: Sequence[Handle] = (),
    ) -> None:
        """`taken` are the handles that it keeps gathered for the units within it."""
        self.name, self.modules, self.is_root = name, modules, is_root
        tables = {module: table for module in modules if isinstance(table := module._parameters, ParameterTable)}
        self._params = {param for table in tables.values() for param in table.sharded_params()}
        # A table with gather hooks or a DTensor stays in place, since it gives a new tensor each time.
        self._tables = [(vars(module), table) for module, table in tables.items() if not table.has_wrappers]
        # But the compiler must find those `DTensor`s ready, or each would break its graph.
        self._dtensor_tables = [(vars(module), table) for module, table in tables.items() if table.wraps_only_dtensors]
        self._lent: list[tuple[dict[str, Any], dict[str, Any]]] = []
        #: Its own, and those of outer units that hold weights tied to these.
        self.handles: list[Handle] = sorted(
            {*map(handle_of.__getitem__, self._params), *taken}, key=lambda each: each.index
        )
        #: Its part of each handle's parameters, and whether other units of its group come before and after it.
        self.blocks = {handle: self._block_in(handle) for handle in self.handles}
        self.has_earlier = self.has_later = False
        #: The name of its group's first unit.
        self.group: str | None = None
        self.is_lookup = False
        self._recurrent = [module for module in modules if isinstance(module, nn.RNNBase)]
        #: For each inner module: its attributes, our `forward`, and the instance's own that this shadows.
        self.inner_methods: list[tuple[dict[str, Any], Callable[..., Any], Callable[..., Any] | None]] = []
        #: Whether a caller's torch.compile goes on within its forward.
        self.resumes_compiler = False
        self._is_compiled = self._hides_edits = False
        #: The forwards that the compiler must not enter, by the id of their modules' attributes.
        self._uncompiled: dict[int, Callable[..., Any]] = {}
        #: The unit that ran after this one last time, by whether the call was routine. In others, ranks may differ.
        self.followers: dict[bool, Unit] = {}

    def _block_in(self, handle: Handle) -> slice:
        places = [place for place, param in enumerate(handle.params) if param in self._params]
        return slice(places[0], places[-1] + 1) if places else slice(0)

    def join_group(self, group: Sequence[str]) -> None:
        self.has_earlier, self.has_later = self.name != group[0], self.name != group[-1]
        self.group = group[0]
        for handle in (handle for handle in self.handles if handle.unit == group[0]):
            handle.blocks.append(self.blocks[handle])

    def expect_compiler(self) -> None:
        """It would trip over a subclass."""
        self._is_compiled = True
        for _, table in self._tables:
            if type(table.plain) is not dict:
                table.plain = dict(dict.items(table.plain))
        for module in self.modules[1:]:  # it would trace a packed weight's insides, which are lent only as they run
            if id(vars(module)) not in self._uncompiled and any(map(is_packed, packed_in(module).values())):
                self._uncompiled[id(vars(module))] = outside_compiler(functools.partial(_plain_forward, module))
        for param in (param for handle in self.handles for param in handle.params):
            param.unsharded_class = nn.Parameter
            if param.is_in_use:
                param.unsharded.__class__ = nn.Parameter

    def _expect_compiled_edits(self) -> None:
        self._hides_edits = self._hides_edits or may_compile_unseen_edits()
        for handle, block in self.blocks.items() if self._hides_edits else ():
            for param in handle.params[block]:
                param.expect_unseen_edits()

    def open(self) -> list[Any]:
        """Swap in plain dicts of whole weights, which are fast and which torch.compile can trace."""
        if self._is_compiled:
            self._expect_compiled_edits()
        undo: list[Any] = [(attributes, "_parameters", attributes["_parameters"]) for attributes, _ in self._tables]
        for attributes, table in self._tables:
            attributes["_parameters"] = table.plain
        for attributes, table in self._dtensor_tables if self._is_compiled else ():
            undo += [(attributes, "_parameters", attributes["_parameters"])]
            lent = attributes["_parameters"] = {name: table[name] for name in table}
            self._lent += [(lent, dict(lent))]
        for attributes, method, shadowed in self.inner_methods:
            if "forward" in attributes and attributes["forward"] is method:
                undo += [(attributes, "forward", method)]
                del attributes["forward"]
                if shadowed is not None:
                    attributes["forward"] = shadowed
                elif self._uncompiled and id(attributes) in self._uncompiled:
                    attributes["forward"] = self._uncompiled[id(attributes)]
        for module in self._recurrent:
            cache_weights(module)
        return undo

    def close(self, undo: list[Any]) -> None:
        for attributes, name, value in undo:
            attributes[name] = value
        self._lent = []
        for module in self._recurrent:
            cache_weights(module, at_rest=True)

    def check_tables(self) -> None:
        for _, table in self._tables:
            if table.plain_is_edited or type(table.plain) is dict:
                table.check_plain()
        for now, before in self._lent:
            for name in (name for name in {**now, **before} if now.get(name) is not before.get(name)):
                raise refuse_change(name)


def _plain_forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def cache_weights(module: nn.Module, at_rest: bool = False) -> None:
    """Recurrent layers keep a list of their weights. New releases compute all anew if one is not what they noted."""
    if not isinstance(module, nn.RNNBase):
        return
    table, references = module._parameters, vars(module).get("_flat_weight_refs")
    for place, name in enumerate(module._flat_weights_names):
        if name in table:  # `getattr` would run a parametrization
            weight = module._flat_weights[place] = dict.__getitem__(table, name) if at_rest else table[name]
            if references and weight is not None:
                references[place] = weakref.ref(weight)
