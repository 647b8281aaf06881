"""A throwaway environment with one release of torch, the built wheel and the test dependencies."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TextIO

from compat.matrix import Release
from compat.records import ROOT

_UV = (sys.executable, "-m", "uv")
_SECONDS_PER_COMMAND = 3600
# These could import from the source tree, drop tests unseen, or make every process compile torch anew.
_DROPPED = ("PYTHONPATH", "VIRTUAL_ENV", "PYTEST_ADDOPTS", "PYTHONDONTWRITEBYTECODE")


class InstallError(Exception):
    pass


@dataclasses.dataclass(frozen=True)
class Workspace:
    """A folder with one commit's files and its wheel. Commands run among those files, and write to one log."""

    folder: Path
    log: TextIO

    @property
    def source(self) -> Path:
        return self.folder / "source"

    def run(self, *command: str | Path, variables: Mapping[str, str] | None = None) -> bool:
        print("$", shlex.join(map(str, command)), file=self.log, flush=True)
        inherited = {name: value for name, value in os.environ.items() if name not in _DROPPED}
        process = subprocess.Popen(
            command,
            cwd=self.source,
            env={**inherited, **(variables or {})},
            stdin=subprocess.DEVNULL,
            stdout=self.log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            return process.wait(_SECONDS_PER_COMMAND) == 0
        except subprocess.TimeoutExpired:
            print(f"Ended after {_SECONDS_PER_COMMAND} seconds.", file=self.log, flush=True)
            return False
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # the group, so that no rank is left behind
            process.wait()

    def require(self, *command: str | Path) -> None:
        if not self.run(*command):
            raise InstallError(f"`{shlex.join(map(str, command))}` failed")


@contextlib.contextmanager
def _scratch(folder: Path) -> Iterator[Path]:
    shutil.rmtree(folder, ignore_errors=True)  # a run that was killed leaves its own
    folder.mkdir(parents=True)
    try:
        yield folder
    finally:
        shutil.rmtree(folder)


@contextlib.contextmanager
def workspace(folder: Path, commit: str, log_path: Path) -> Iterator[Workspace]:
    with _scratch(folder), log_path.open("w", encoding="utf-8") as log:
        space = Workspace(folder, log)
        space.source.mkdir()
        space.require("git", "clone", "--quiet", "--shared", "--no-checkout", ROOT, ".")
        space.require("git", "checkout", "--quiet", "--detach", commit)
        space.require(*_UV, "build", "--quiet", "--wheel", "--python", sys.executable, "--out-dir", folder)
        yield space


def _ask(python: Path, code: str) -> str:
    answer = subprocess.run([python, "-I", "-c", code], capture_output=True, text=True, check=False)
    return answer.stdout.strip()


def find_ready(folders: Sequence[Path]) -> dict[str, Path]:
    """The interpreters of existing environments, by their minor release of torch."""
    ready: dict[str, Path] = {}
    for folder in folders:
        python = folder.expanduser().absolute() / "bin" / "python"
        version = python.exists() and _ask(python, "import importlib.metadata as m; print(m.version('torch'))")
        if not version:
            raise InstallError(f"{folder} is not an environment with torch: it needs a bin/python that has it")
        ready.setdefault(".".join(version.split(".")[:2]), python)
    return ready


def _install_torch(space: Workspace, release: Release, folder: Path) -> Path:
    """A CPU build from conda-forge takes a third of the disk, so it comes first. No download is kept."""
    conda, venv = folder / "conda", folder / "venv"
    packages = (f"python={release.pythons[0]}", f"pytorch={release.name}.*=cpu*")
    if shutil.which("micromamba") and space.run(
        *("micromamba", "create", "--quiet", "--yes", "--prefix", conda),
        *("--override-channels", "--channel", "conda-forge", *packages),
        variables={"CONDA_PKGS_DIRS": str(folder / "downloads")},
    ):
        return conda / "bin" / "python"
    space.require(*_UV, "venv", "--quiet", "--no-project", "--python", release.pythons[0], venv)
    downloads = ("--cache-dir", folder / "downloads")
    space.require(*_UV, "pip", "install", *downloads, "--python", venv, f"torch=={release.name}.*")
    return venv / "bin" / "python"


@contextlib.contextmanager
def environment(space: Workspace, release: Release, ready: Mapping[str, Path]) -> Iterator[Path]:
    """Gives its interpreter. It is a layer over the environment that has torch, which stays as it is."""
    with _scratch(space.folder / "environment") as folder:
        base = ready.get(release.name) or _install_torch(space, release, folder)
        python, excluded = folder / "layer" / "bin" / "python", folder / "excluded.txt"
        space.require(*_UV, "venv", "--quiet", "--no-project", "--python", base, folder / "layer")
        excluded.write_text("torch\n")
        wheel = f"anyshard[test] @ {next(space.folder.glob('*.whl')).as_uri()}"
        space.require(*_UV, "pip", "install", "--python", python, "--excludes", excluded, wheel, *release.pins)
        below, above = (_ask(each, "import sysconfig; print(sysconfig.get_path('purelib'))") for each in (base, python))
        lines = [below]
        if not Path(below, "torch", "__pycache__").exists():  # compile it once, and not into someone else's folder
            lines.append(f"import sys; sys.pycache_prefix = {str(folder / 'bytecode')!r}")
        Path(above, "base.pth").write_text("\n".join(lines), encoding="utf-8")
        yield python
