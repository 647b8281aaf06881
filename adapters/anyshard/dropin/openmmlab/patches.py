"""Changes to other packages, made when those are imported, and undone on request."""

from __future__ import annotations

import functools
import importlib.util
import sys
import types
from importlib.machinery import ModuleSpec
from typing import Any, Callable

Function = Callable[..., Any]


class Patches:
    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def set(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self._undo.append(functools.partial(setattr, owner, name, vars(owner)[name]))
        else:
            self._undo.append(functools.partial(delattr, owner, name))
        setattr(owner, name, value)

    def wrap(self, owner: Any, name: str, replacement: Function) -> None:
        """`replacement` gets the stock function first, and then its arguments."""
        stock = getattr(owner, name)
        if isinstance(owner, types.ModuleType):
            self._redirect(stock, replacement)
            return

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            return replacement(stock, *args, **kwargs)

        self.set(owner, name, patched)

    def _redirect(self, function: Any, replacement: Function) -> None:
        """Code bases import functions by name, so the function object itself has to change. It has no closure."""
        stock = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        stock.__kwdefaults__ = function.__kwdefaults__
        for name in ("__code__", "__kwdefaults__"):
            self._undo.append(functools.partial(setattr, function, name, getattr(function, name)))
        function.__code__ = _redirected.__code__
        function.__kwdefaults__ = {"_anyshard_target": functools.partial(replacement, stock)}
        self.set(function, "__wrapped__", stock)

    def after_import(self, name: str, action: Callable[[Any], None]) -> None:
        """Call `action` with that module: now if it is loaded, or else once something imports it."""
        if name in sys.modules:
            self._undo.append(lambda: None)
            action(sys.modules[name])
        else:
            watcher: Any = _ImportWatcher(name, action)
            sys.meta_path.insert(0, watcher)
            self._undo.append(functools.partial(sys.meta_path.remove, watcher))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def _redirected(*args: Any, _anyshard_target: Function, **kwargs: Any) -> Any:
    return _anyshard_target(*args, **kwargs)


class _ImportWatcher:
    """A finder that lets the others find the module, and acts when that has run."""

    def __init__(self, name: str, action: Callable[[Any], None]) -> None:
        self._name, self._action, self._is_idle = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._is_idle:
            return None
        self._is_idle = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_idle = False
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_act(module: types.ModuleType) -> None:
                execute(module)
                if module.__name__ == name and not self._is_idle:
                    self._is_idle = True
                    self._action(module)

            spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
