"""Replaces names in a backend's modules for the length of a call."""

from __future__ import annotations

import importlib
import sys
import types
from typing import Any

_ABSENT = object()


class Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module: types.ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._module, name)
        return value


class Swaps:
    """A context manager that swaps the stand-ins in and out. It can be nested."""

    def __init__(self, swaps: list[tuple[Any, str, Any]]) -> None:
        # It runs around every collective, and a module's globals are quicker to set through their dict.
        self._globals = [(vars(owner), name, value) for owner, name, value in swaps if not isinstance(owner, type)]
        self._methods = [swap for swap in swaps if isinstance(swap[0], type)]
        self._saved: list[tuple[list[Any], list[Any]]] = []

    def __enter__(self) -> None:
        methods = [vars(owner).get(name, _ABSENT) for owner, name, _ in self._methods]
        self._saved.append(([names[name] for names, name, _ in self._globals], methods))
        for names, name, stand_in in self._globals:
            names[name] = stand_in
        for owner, name, stand_in in self._methods:
            setattr(owner, name, stand_in)

    def __exit__(self, *error: object) -> None:
        values, methods = self._saved.pop()
        for (names, name, _), original in zip(self._globals, values):
            names[name] = original
        for (owner, name, _), original in zip(self._methods, methods):
            if original is _ABSENT:
                delattr(owner, name)
            else:
                setattr(owner, name, original)


def rebind(packages: tuple[str, ...], **stand_ins: Any) -> list[tuple[Any, str, Any]]:
    for package in packages:
        importlib.import_module(package)
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
    return [(module, name, value) for module in modules for name, value in stand_ins.items() if name in vars(module)]
