"""What the user wants verified, and the commands that run it."""

from __future__ import annotations

import dataclasses
import json
import os
import socket
import sys
from pathlib import Path

from anyshard.verification.sandbox.client import Command
from anyshard.verification.scripts.starting import VARIABLE, Settings

#: In the script's arguments, this stands for an empty folder.
SCRATCH = "{scratch}"
#: Compilers rewrite the files in these.
_CACHES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR", "CUDA_CACHE_PATH")


class Folders:
    """All runs have the same paths, since checkpoints hold them. Only the caches outlast a run."""

    def __init__(self, private: Path) -> None:
        self.private, self.run = private, private / "run"
        self.records, self.logs, self.scratch, self.copy = (
            self.run / name for name in ("records", "logs", "scratch", "copy")
        )


@dataclasses.dataclass(frozen=True)
class Job:
    #: What follows `python`.
    program: tuple[str, ...]
    #: Those of `anyshard run`.
    options: dict[str, object]
    world_size: int
    steps: int
    timeout: float
    #: Whether the script starts its ranks itself.
    spawns: bool
    #: Whether each run starts in a copy of the current folder.
    in_copy: bool
    has_stock_run: bool
    #: Patterns of the names that are not compared.
    ignored: tuple[str, ...]
    #: A new folder for the runs' logs and files.
    keep: Path | None

    def commands(self, backend: str | None, is_repeat: bool, folders: Folders) -> list[Command]:
        private = folders.private
        arguments = [each.replace(SCRATCH, str(folders.scratch)) for each in self.program]
        if backend is not None:
            (config := private / "options.json").write_text(json.dumps(self.options, default=str))
            arguments = ["-m", "anyshard", "run", "--backend", backend, "--config", str(config), *arguments]
        others = [os.path.abspath(each) for each in os.environ.get("PYTHONPATH", "").split(os.pathsep) if each]
        common = {
            "PYTHONHASHSEED": "0",
            **os.environ,
            **{name: str(private / name.lower()) for name in _CACHES},
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": os.pathsep.join([str(Path(__file__).with_name("startup")), *others]),
            VARIABLE: json.dumps(Settings(str(folders.records), self.steps, is_repeat)),
        }
        return [
            Command([sys.executable, *arguments], common | own, str(folders.logs / f"{rank}.log"))
            for rank, own in enumerate([{}] if self.spawns else _as_torchrun_sets(self.world_size))
        ]


def _as_torchrun_sets(ranks: int) -> list[dict[str, str]]:
    """torchrun itself would take seconds to import torch for each run, and hide how each rank has ended."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    alike = {
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(ranks)),
        **dict.fromkeys(("GROUP_RANK", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_MAX_RESTARTS"), "0"),
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": "none",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
    }
    if ranks > 1 and "OMP_NUM_THREADS" not in os.environ:
        alike["OMP_NUM_THREADS"] = "1"
    return [alike | dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)) for rank in range(ranks)]
