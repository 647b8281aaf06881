"""Runs the steps of a check, none of them past its deadline."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from compat.gpu import journal
from compat.records import ROOT


@dataclasses.dataclass(frozen=True)
class Session:
    result: Path
    log: Path
    #: By `time.monotonic`.
    deadline: float
    variables: Mapping[str, str]
    interrupted: threading.Event = dataclasses.field(default_factory=threading.Event)

    def run(self, step: str, *arguments: str | Path, seconds: float = float("inf")) -> None:
        """Run Python with these arguments, and record its exit status, which is None if its time ran out."""
        started = time.monotonic()
        deadline = min(self.deadline, started + seconds)
        if self._is_over(deadline):
            return
        with self.log.open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env={**os.environ, **self.variables},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        while (status := process.poll()) is None and not self._is_over(deadline):
            time.sleep(0.05)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # the group, so that no rank keeps the GPU
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(2)  # one that is stuck in the driver may never end
        took = round(time.monotonic() - started, 1)
        journal.append(self.result, "step", name=step, status=status, seconds=took)
        print(f"{step}: {'cut off' if status is None else 'failed' if status else 'passed'} in {took} s", flush=True)

    def run_tests(self, file: str, *options: str) -> None:
        self.run(file, "-m", "pytest", "-q", "-p", "compat.gpu.plugin", f"--journal={self.result}", *options, file)

    def _is_over(self, deadline: float) -> bool:
        return self.interrupted.is_set() or time.monotonic() >= deadline
