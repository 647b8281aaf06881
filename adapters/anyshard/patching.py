"""The one way in which anyshard changes another package. docs/patches.md lists each change."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import sys
import types
from collections.abc import Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any, Callable

from anyshard.errors import MovedNameError

Function = Callable[..., Any]
#: The dotted name of everything that this process has patched, whether or not the patch is still in place.
MADE: set[str] = set()
_ABSENT = object()
_SLOTS = ("__class__", "__code__", "__kwdefaults__")  # they are in no `__dict__`


def _path_of(owner: Any) -> str:
    return f"{owner.__module__}.{owner.__qualname__}" if isinstance(owner, type) else str(owner.__name__)


def _note(owner: Any, name: str) -> None:
    MADE.add(f"{_path_of(owner)}.{name}")


def require_names(owner: Any, *names: str) -> None:
    """For what we patch or override in that class or module. If it was renamed, ours would never be called."""
    for name in names:
        if not hasattr(owner, name):
            package = _path_of(owner).partition(".")[0]
            release = getattr(sys.modules.get(package), "__version__", "as installed")
            raise MovedNameError(
                f"anyshard relies on {_path_of(owner)}.{name}, which {package} {release} lacks. Upgrade anyshard, or "
                f"install a release of {package} that it supports."
            )


def _restore(owner: Any, name: str, original: Any) -> None:
    if original is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, original)


class Patches:
    """Changes to modules and classes. They last until `undo`, or until the end of a `with` block."""

    def __init__(self) -> None:
        self._undo: list[Callable[[], object]] = []

    def __bool__(self) -> bool:
        return bool(self._undo)

    def __enter__(self) -> Patches:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()

    def set(self, owner: Any, name: str, value: Any) -> None:
        _note(owner, name)
        self._set(owner, name, value)

    def _set(self, owner: Any, name: str, value: Any) -> None:
        original = getattr(owner, name) if name in _SLOTS else vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        self._undo.append(functools.partial(_restore, owner, name, original))

    def wrap(self, owner: Any, name: str, replacement: Function) -> None:
        """`replacement` gets the stock function first, and then its arguments."""
        require_names(owner, name)
        _note(owner, name)
        stock = getattr(owner, name)
        if isinstance(owner, types.ModuleType):
            self._redirect(inspect.unwrap(stock, stop=lambda each: not each.__closure__), replacement)
            return

        @functools.wraps(stock)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if not args and "self" in kwargs:  # as torch's state-dict API calls an optimizer's methods
                args = (kwargs.pop("self"),)
            return replacement(stock, *args, **kwargs)

        is_static = isinstance(inspect.getattr_static(owner, name), staticmethod)
        self._set(owner, name, staticmethod(patched) if is_static else patched)

    def _redirect(self, function: Any, replacement: Function) -> None:
        """Code bases import functions by name, so the function object itself has to change, below any decorators."""
        stock = types.FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
        stock.__kwdefaults__ = function.__kwdefaults__
        vars(stock)["__signature__"] = inspect.signature(function)  # it may be redirected already
        self._set(function, "__code__", _redirected.__code__)
        self._set(function, "__kwdefaults__", {"_anyshard_target": functools.partial(replacement, stock)})
        self._set(function, "__wrapped__", stock)

    def prepend(self, owner: Any, name: str, item: Any) -> None:
        """To a list, in place, since others hold that list too."""
        require_names(owner, name)
        _note(owner, name)
        getattr(owner, name).insert(0, item)
        self._undo.append(functools.partial(getattr(owner, name).remove, item))

    def add_package(self, path: str) -> types.ModuleType:
        """An empty one, which can be imported from now on. Its parent must be loaded."""
        MADE.add("sys.modules")
        package = sys.modules[path] = importlib.util.module_from_spec(ModuleSpec(path, None, is_package=True))
        self._undo.append(functools.partial(sys.modules.pop, path, None))
        parent, _, name = path.rpartition(".")
        if parent:
            self._set(sys.modules[parent], name, package)
        return package

    def after_import(self, name: str, action: Callable[[Any], None]) -> None:
        """Call `action` with that module: now if it is loaded, or else once something imports it."""
        if name in sys.modules:
            self._undo.append(lambda: None)
            action(sys.modules[name])
        else:
            self.prepend(sys, "meta_path", _ImportWatcher(name, action))

    def around_imports(self, package: str, block: Callable[[], AbstractContextManager[object]]) -> None:
        """Each module of that package that is imported from now on runs within a `block()`."""
        self.prepend(sys, "meta_path", _PackageWatcher(package, block))

    def undo(self) -> None:
        while self._undo:
            self._undo.pop()()


def either(is_ours: Callable[[Any], bool], ours: Function) -> Function:
    """For `Patches.wrap`, on a method of a class of which only some objects are ours."""
    return lambda stock, self, *args, **kwargs: (ours if is_ours(self) else stock)(self, *args, **kwargs)


class Swaps:
    """Patches that are prepared once, for a `with` block that runs around every collective. It can be nested."""

    def __init__(self, swaps: list[tuple[Any, str, Any]]) -> None:
        for owner, name, _ in swaps:
            _note(owner, name)
        # A module's globals are quicker to set through their dict.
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
            _restore(owner, name, original)


def rebind(packages: tuple[str, ...], **stand_ins: Any) -> list[tuple[Any, str, Any]]:
    """A swap for each module of these packages that has one of these names."""
    for package in packages:
        importlib.import_module(package)
    modules = [module for name, module in sys.modules.copy().items() if name.startswith(packages)]
    return [(module, name, value) for module in modules for name, value in stand_ins.items() if name in vars(module)]


class Overlay:
    """A module with some of its names replaced, for those who are handed it. The module itself stays as it is."""

    def __init__(self, module: types.ModuleType, **replaced: Any) -> None:
        vars(self).update(replaced, _module=module)

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(self._module, name)
        return value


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


class _PackageWatcher:
    """A finder for the modules of a package, which runs each within a `with` block."""

    def __init__(self, package: str, block: Callable[[], AbstractContextManager[object]]) -> None:
        self._prefix, self._block = f"{package}.", block

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: object = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith(self._prefix) else None
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_within_block(module: types.ModuleType) -> None:
                with self._block():
                    execute(module)

            spec.loader.exec_module = execute_within_block  # type: ignore[method-assign]
        return spec
