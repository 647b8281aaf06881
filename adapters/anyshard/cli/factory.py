"""Finds the user's code from `file.py:name` or `package.module:name`."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, Callable

from torch import nn

from anyshard.errors import ShardingError, did_you_mean
from anyshard.plan.meta import parameters_on_meta


def names_a_function(spec: str) -> bool:
    """Or tries to, as opposed to a folder or a plain name."""
    return not os.path.isdir(spec) and (":" in spec or spec.lower().endswith(".py") or not spec.strip())


def find_function(spec: str) -> Callable[..., Any]:
    source, _, name = spec.strip().rpartition(":")
    if not source or not name:
        raise ShardingError(f"{spec!r} names no function. Write it as file.py:function or package.module:function.")
    with as_users_code(f"Importing {source!r}"):
        module = _import_file(Path(source).expanduser()) if source.lower().endswith(".py") else _import_module(source)
    try:
        function: Callable[..., Any] = functools.reduce(getattr, name.split("."), module)  # type: ignore[assignment]
    except AttributeError:
        raise ShardingError(f"{source!r} has no {name!r}.{did_you_mean(name, dir(module))}") from None
    if isinstance(function, nn.Module) or not callable(function):
        raise ShardingError(f"{spec!r} is a {type(function).__name__}. Name a function or a class.")
    return function


def build_model(spec: str) -> nn.Module:
    """Parameters go to the meta device as they are made, unless the factory reads them."""
    factory, model = find_function(spec), None
    with contextlib.suppress(Exception), contextlib.redirect_stdout(sys.stderr), parameters_on_meta():
        model = factory()
    if model is None:
        with as_users_code(f"Calling {spec!r} with no arguments"):
            model = factory()
    return as_module(model, spec)


def as_module(model: object, spec: str) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise ShardingError(f"{spec!r} returned a {type(model).__name__}. It must return the plain nn.Module.")
    return model


@contextlib.contextmanager
def as_users_code(action: str) -> Iterator[None]:
    """What it prints stays out of our JSON, and what it raises is bad input."""
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    except ShardingError:
        raise
    except (Exception, SystemExit) as error:
        raise ShardingError(f"{action} raised {type(error).__name__}: {error}") from error


def _import_module(name: str) -> ModuleType:
    sys.path.insert(0, os.getcwd())  # as `python -m` does
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise ShardingError(f"{str(path)!r} does not exist.")
    path = path.resolve()
    name = path.stem
    while name in sys.modules:
        if getattr(sys.modules[name], "__file__", None) == str(path):
            return sys.modules[name]
        name += "_"
    loader = importlib.machinery.SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    sys.path.insert(0, str(path.parent))  # as running the file does
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module
