"""Stands in front of each forward and method, so that every way into the model unshards its weights."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any, Callable

from torch import nn

from anyshard.patching import Function
from anyshard.plan.build import find_methods
from anyshard.plan.units import has_forward
from anyshard.runtime import compiling
from anyshard.runtime.calls import Method
from anyshard.runtime.forward import Runtime
from anyshard.runtime.unit import Unit
from anyshard.versions.transforms import is_compiled, skip_frame

#: Given a unit and its forward, returns what to run in place of that.
Transform = Callable[[nn.Module, Function], Function]


class Installed:
    def __init__(self, runtime: Runtime, transform: Transform) -> None:
        self._runtime = runtime
        root, config = runtime.root, runtime.config
        self._names = {module: name for name, module in root.named_modules()}
        planned = {root.get_submodule(unit.name): unit for unit in runtime.sharded.plan.units}
        self._units: dict[nn.Module, Unit] = {}
        units = {}
        for module, plan in planned.items():
            taken = [handle for handle in runtime.handles if handle.unit == plan.name] if plan.serves_inner else []
            members = list(dict.fromkeys(_members(module, planned)))
            units[module] = Unit(plan.name, members, plan.is_root, runtime.collectives.handle_of, taken)
        with_weights = _with_parameters(root)
        inner: dict[nn.Module, tuple[Function, Function | None]] = {}
        for module, unit in units.items():
            self._units[module] = unit
            unit.is_lookup = planned[module].is_lookup
            if planned[module].group:
                unit.join_group(planned[module].group)
            if config.compile or any(map(is_compiled, unit.modules)):
                unit.expect_compiler()
            for member in unit.modules:
                if getattr(type(member), "flatten_parameters", None) is nn.RNNBase.flatten_parameters:
                    # cuDNN would move the weights out of the flat parameter. Without that, it copies them in each call.
                    vars(member)["flatten_parameters"] = _Copyable(lambda: None, member, "flatten_parameters")
            for member in unit.modules[1:]:
                self._units.setdefault(member, unit)
                if member not in inner and has_forward(member) and member in with_weights:
                    shadowed = vars(member).get("forward")
                    inner[member] = (self._install(member, "forward", member.forward, casts=False), shadowed)
                if member in inner:
                    unit.inner_methods.append((vars(member), *inner[member]))
        for module, unit in units.items():
            casts = config.cast_inputs in ("all", "root" if unit.is_root else "units")
            if has_forward(module):
                is_block = module is not root or len(units) == 1
                forward = module.forward
                if is_block:
                    forward = transform(module, forward if config.compile else compiling.resuming(forward, unit))
                self._install(module, "forward", forward, casts)
        for module, name in find_methods(root, config):
            if name != "forward":
                casts = config.cast_inputs in ("all", "root" if module is root else "units")
                self._install(module, name, getattr(module, name), casts)
        casts = config.cast_inputs in ("all", "root")
        method = self._describe(root, "forward", root.__call__, casts)
        method.is_wrappers = True
        #: Calls the root with its hooks inside our call, since those may compute with weights.
        self.call_root = self._front(method)
        with contextlib.suppress(ValueError):  # a builtin may have none
            self.call_root.__signature__ = inspect.signature(root.forward)  # type: ignore[attr-defined]

    def reclaim_forward(self) -> None:
        root = self._runtime.root
        if has_forward(root) and not isinstance(root.forward, _Copyable):
            self._install(root, "forward", root.forward, self._runtime.config.cast_inputs in ("all", "root"))

    def unit_of(self, module: nn.Module) -> Unit:
        return self._units[module]

    def as_forward(self, module: nn.Module, function: Function) -> Function:
        return self._front(self._describe(module, "forward", function, casts=False))

    def as_method(self, name: str, function: Function) -> Function:
        """A method of the root, which gathers each unit that it touches. The ranks may touch different ones."""
        method = self._describe(self._runtime.root, name, function, casts=False)
        method.lists_at_rest = True
        method.is_routine = False  # until a backward has passed through it
        return self._front(method, function)

    def as_wrappers_call(self, function: Function) -> Function:
        """The wrapper's forward together with its hooks, which then find gathered weights too."""
        root = self._runtime.root
        method = Method("forward()", root, function, self._units[root], is_forward=False)
        method.is_routine = method.is_wrappers = method.lists_at_rest = True
        return self._front(method)

    def _describe(self, module: nn.Module, name: str, function: Function, casts: bool) -> Method:
        label = f"{self._names[module]}.{name}()".lstrip(".")
        return Method(label, module, function, self._units[module], name == "forward", casts, is_routine=True)

    def _install(self, module: nn.Module, name: str, function: Function, casts: bool) -> Function:
        front = self._front(self._describe(module, name, function, casts), getattr(module, name))
        front = vars(module)[name] = _Copyable(front, module, name)
        return front

    def _front(self, method: Method, looks_like: Function | None = None) -> Function:
        front = compiling.pausing(functools.partial(self._runtime.run, method), method.unit)
        # No attributes are copied: those of a compiled function would lead torch.compile around us.
        wrapper: Any = functools.update_wrapper(front, looks_like or front, updated=())
        if hasattr(looks_like, "__wrapped__"):  # old Pythons would follow that to the unbound function
            wrapper.__signature__ = inspect.signature(looks_like)  # type: ignore[arg-type]
        return wrapper  # type: ignore[no-any-return]


class _Copyable:
    """A copy of the module gets its plain method, since ours would run the original."""

    def __init__(self, front: Function, module: nn.Module, name: str) -> None:
        functools.update_wrapper(self, front, updated=())
        skip_frame(_Copyable.__call__)
        own = vars(module).get(name)
        self._front, self._plain = front, (getattr, (module, name)) if own is None else (functools.partial, (own,))

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._front)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._front(*args, **kwargs)

    def __reduce__(self) -> Any:
        return self._plain  # the copy has no attributes yet, so it finds its class's


def _with_parameters(root: nn.Module) -> set[nn.Module]:
    found = set[nn.Module]().union(*map(_with_parameters, root.children()))
    if found or any(each is not None for each in dict.values(root._parameters)):
        found.add(root)
    return found


def _members(module: nn.Module, units: Any) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if child not in units:
            yield from _members(child, units)
