"""Carries the user's functions to a new process, also from files that no import finds, as pytest's often are."""

from __future__ import annotations

import importlib.util
import io
import pickle
import sys
import types
from typing import Any

from anyshard.errors import ShardingError


class Parcel:
    """A forked process has the content already. For a spawned one it is pickled, and unpickled only by `open`."""

    def __init__(self, content: Any) -> None:
        self._content = content

    def open(self) -> Any:
        return self._content

    def __reduce__(self) -> tuple[Any, ...]:
        stream = io.BytesIO()
        pickler = _NotingFiles(stream)
        try:
            pickler.dump(self._content)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise ShardingError(
                "Here the ranks are new processes, which find functions and classes by name. Define the factory, the "
                f"loss and the optimizer at the top level of a file, with functools.partial for arguments: {error}"
            ) from error
        return _Sealed, (stream.getvalue(), pickler.files)


class _Sealed:
    def __init__(self, pickled: bytes, files: dict[str, str]) -> None:
        self._pickled, self._files = pickled, files

    def open(self) -> Any:
        for name, path in self._files.items():
            try:
                importlib.import_module(name)
            except ModuleNotFoundError:
                spec: Any = importlib.util.spec_from_file_location(name, path)
                sys.modules[name] = importlib.util.module_from_spec(spec)
                spec.loader.exec_module(sys.modules[name])
        return _FromLoadedModules(io.BytesIO(self._pickled)).load()


class _NotingFiles(pickle.Pickler):
    def __init__(self, stream: io.BytesIO) -> None:
        super().__init__(stream)
        self.files: dict[str, str] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, (type, types.FunctionType)):
            path = getattr(sys.modules.get(value.__module__), "__file__", None)
            if path:
                self.files[value.__module__] = path
        return NotImplemented


class _FromLoadedModules(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        """pickle itself would import the module's parents, which need not exist."""
        found: Any = importlib.import_module(module_name)
        for part in name.split("."):
            found = getattr(found, part)
        return found
