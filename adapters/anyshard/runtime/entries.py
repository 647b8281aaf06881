"""Puts an entry in front of each forward and method, so that every way into the model gathers."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterator
from typing import Any, Callable

from torch import nn

from anyshard.plan.build import find_methods
from anyshard.plan.units import has_forward
from anyshard.runtime import inspection
from anyshard.runtime.calls import Entry
from anyshard.runtime.engine import Engine
from anyshard.runtime.scope import Scope
from anyshard.versions.transforms import is_compiled, never_compile

Function = Callable[..., Any]
#: Given a unit and its forward, returns what to run in place of that.
Transform = Callable[[nn.Module, Function], Function]


class Entries:
    def __init__(self, engine: Engine, transform: Transform) -> None:
        self._engine = engine
        root, config = engine.root, engine.config
        self._names = {module: name for name, module in root.named_modules()}
        planned = {root.get_submodule(unit.name): unit for unit in engine.plan.units}
        self._scopes: dict[nn.Module, Scope] = {}
        self._methods: dict[str, tuple[Any, Function]] = {}
        scopes = {
            module: Scope(unit.name, list(dict.fromkeys(_members(module, planned))), unit.is_root)
            for module, unit in planned.items()
        }
        inner: dict[nn.Module, tuple[Function, Function | None]] = {}
        for module, scope in scopes.items():
            self._scopes[module] = scope
            if config.compile or any(map(is_compiled, scope.modules)):
                scope.leaks = False  # a compiler would trip over the entries that look for leaks
            for member in scope.modules[1:]:
                self._scopes.setdefault(member, scope)
                if member not in inner and has_forward(member) and next(member.parameters(), None) is not None:
                    shadowed = vars(member).get("forward")
                    inner[member] = (self._install(member, "forward", member.forward, casts=False), shadowed)
                if member in inner:
                    scope.inner_entries.append((vars(member), *inner[member]))
        for module, scope in scopes.items():
            casts = config.cast_inputs in ("all", "root" if scope.is_root else "units")
            if has_forward(module):
                is_block = module is not root or len(scopes) == 1
                self._install(
                    module, "forward", transform(module, module.forward) if is_block else module.forward, casts
                )
        for module, name in find_methods(root, config):
            if name != "forward" and module is not root:
                self._install(module, name, getattr(module, name), config.cast_inputs in ("all", "units"))
        casts = config.cast_inputs in ("all", "root")
        #: Calls the root with its hooks inside the entry, since those may compute with weights.
        self.call_root = self._front(self._entry(root, "forward", root.__call__, casts))

    def method(self, name: str, bound: Any) -> Function:
        """A method of the root. Its entry is kept, for what it learns about the method."""
        if name not in self._methods or self._methods[name][0] != bound:
            self._methods[name] = (bound, self._front(self._entry(self._engine.root, name, bound, casts=False), bound))
        return self._methods[name][1]

    def _entry(self, module: nn.Module, name: str, function: Function, casts: bool) -> Entry:
        config, is_root = self._engine.config, module is self._engine.root
        label = f"{self._names[module]}.{name}()".lstrip(".")
        entry = Entry(label, module, function, self._scopes[module], name == "forward", casts)
        entry.is_routine = entry.is_forward or not is_root or name in config.methods or inspection.is_named_step(name)
        code = getattr(type(module), name, function)
        entry.is_step = is_root and inspection.handles_gradients(code)
        if is_root and not entry.is_forward:
            entry.is_step |= inspection.is_training_step(name) or inspection.handles_optimizers(name, code)
        sets_weights = inspection.is_initialiser(name) or inspection.is_moving_average(name)
        entry.is_initialiser = sets_weights and not entry.is_routine and not entry.is_step
        return entry

    def _install(self, module: nn.Module, name: str, function: Function, casts: bool) -> Function:
        front = vars(module)[name] = self._front(self._entry(module, name, function, casts), getattr(module, name))
        return front

    def _front(self, entry: Entry, looks_like: Function | None = None) -> Function:
        run = self._engine.run

        def front(*args: Any, **kwargs: Any) -> Any:
            return run(entry, args, kwargs)

        # No attributes are copied: those of a compiled function would lead torch.compile around us.
        wrapper: Any = functools.update_wrapper(never_compile(front), looks_like or front, updated=())
        if hasattr(looks_like, "__wrapped__"):  # old Pythons would follow that to the unbound function
            wrapper.__signature__ = inspect.signature(looks_like)  # type: ignore[arg-type]
        return wrapper  # type: ignore[no-any-return]


def _members(module: nn.Module, units: Any) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if child not in units:
            yield from _members(child, units)
