"""The script or module that `run` and `verify` are given."""

from __future__ import annotations

import importlib.util
import os
import re
import runpy
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import NamedTuple

from anyshard.errors import ShardingError


class Program(NamedTuple):
    name: str
    is_module: bool
    #: The file that runs.
    path: Path

    @classmethod
    def find(cls, name: str, is_module: bool) -> Program:
        if not is_module and not os.path.isfile(name):
            raise ShardingError(f"The script {name!r} does not exist, or is no file. For a module, put -m before it.")
        return cls(name, is_module, Path(_file_of_module(name) if is_module else name).resolve())

    @property
    def for_python(self) -> list[str]:
        return ["-m", self.name] if self.is_module else [self.name]

    def is_run_by(self, arguments: list[str]) -> bool:
        """Those that follow `python`."""
        if self.is_module and arguments[:1] == ["-m"]:
            return arguments[1:2] in ([self.name], [f"{self.name}.__main__"])
        return bool(arguments) and os.path.realpath(arguments[0]) == str(self.path)

    def launcher_arguments(self, given: tuple[str, ...]) -> list[str]:
        """Without these, an OpenMMLab script would ignore torchrun and train a whole model on each rank."""
        source = self.path.read_bytes()
        takes_launcher = re.search(rb"""["']--launcher["']""", source) and re.search(rb"""["']pytorch["']""", source)
        is_given = any(len(each) > 3 and "--launcher".startswith(each.partition("=")[0]) for each in given)
        return ["--launcher", "pytorch"] if takes_launcher and not is_given else []

    def run(self, arguments: list[str]) -> None:
        """As Python does."""
        sys.argv = [self.name, *arguments]
        if not getattr(sys.flags, "safe_path", False):
            sys.path[0] = os.getcwd() if self.is_module else str(self.path.parent)
        if self.is_module:
            runpy.run_module(self.name, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(self.name, run_name="__main__")


def _file_of_module(name: str) -> str:
    """Its packages are not imported, since that would run their code."""
    parts = name.split(".")
    loaded = sys.modules.get(parts[0])
    if loaded is sys.modules["__main__"]:  # also under the name that multiprocessing gives it
        raise ShardingError(
            f"-m {name!r} names the running program, which is anyshard itself. Pass your script's path, or its "
            "package's name after -m."
        )
    spec: ModuleSpec | None = None
    if all(parts) and (loaded is None or loaded.__spec__ is not None):  # find_spec raises for one with no spec
        spec = PathFinder.find_spec(parts[0], [os.getcwd(), *sys.path]) or importlib.util.find_spec(parts[0])
    for part in parts[1:]:
        spec = spec and PathFinder.find_spec(part, list(spec.submodule_search_locations or ()))
    if spec is not None and spec.submodule_search_locations is not None:
        spec = PathFinder.find_spec("__main__", list(spec.submodule_search_locations))
    if spec is None or spec.origin is None or not os.path.isfile(spec.origin):
        raise ShardingError(f"-m {name!r} is no module that Python can run from this folder.")
    return spec.origin
