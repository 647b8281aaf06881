"""The packages that a machine with torch may lack, in a folder that can be carried to one with no network."""

from __future__ import annotations

import importlib.util
import shutil
import subprocess
import sys
from pathlib import Path

from compat.records import ROOT

FOLDER = ROOT / "build" / "gpu-kit"
#: pip's arguments for each. A folder per package, so that one that the machine has is not overridden.
_PACKAGES = {
    "fairscale": ("--no-deps", "fairscale>=0.4.13"),  # it would bring torch
    "safetensors": ("--no-deps", "safetensors>=0.3.1"),
    "pytest": ("pytest>=7",),
    "click": ("click>=8",),
    "rich": ("rich>=12",),
    "psutil": ("psutil>=5.6",),
}


def pack(folder: Path = FOLDER) -> int:
    """Returns its size in bytes."""
    shutil.rmtree(folder, ignore_errors=True)
    for name, arguments in _PACKAGES.items():
        pip = (sys.executable, "-m", "pip", "install", "--quiet", "--no-compile")
        subprocess.run([*pip, "--target", folder / name, *arguments], check=True)
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def supplements(folder: Path = FOLDER) -> list[Path]:
    """What to add to this Python's path."""
    for name in ("torch", "numpy"):
        if importlib.util.find_spec(name) is None:
            raise ModuleNotFoundError(f"{sys.executable} has no {name}. Name another: make gpu-check PYTHON=...")
    missing = [name for name in _PACKAGES if importlib.util.find_spec(name) is None]
    if lacking := [name for name in missing if not (folder / name).is_dir()]:
        raise ModuleNotFoundError(
            f"{sys.executable} has no {', '.join(lacking)}. "
            f"Run `make gpu-kit` on a machine with a network, and copy the folder that it makes to {folder}."
        )
    return [folder / name for name in missing]
