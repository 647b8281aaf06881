"""The caller's side of the keeper."""

from __future__ import annotations

import json
import os
import select
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

from anyshard.errors import ShardingError
from anyshard.verification.sandbox.seccomp import is_supported

_NEEDS = (
    "verify runs a script only where it can keep it from changing your files. That takes Linux 5.9 or later with "
    "seccomp, on x86-64 or ARM64"
)


class Command(NamedTuple):
    arguments: list[str]
    environment: dict[str, str]
    #: It gets both outputs.
    log: str


class Exit(NamedTuple):
    process: int
    status: int


class Sandbox:
    """At the end of its `with` block, no process is left, and no file that they made outside `private`.

    If an exception ends the block, `private` goes too.
    """

    def __init__(self, commands: list[Command], folder: Path, private: Path) -> None:
        if not is_supported():
            raise ShardingError(f"{_NEEDS}. Elsewhere, give it a MODEL and --loss.")
        #: By the command's place.
        self.exits: dict[int, Exit] = {}
        #: What a process would have done, and to which file.
        self.refusal: tuple[str, str] | None = None
        #: After `end`: the files and folders that were written, and the empty files whose writes were dropped.
        self.written: list[Path] | None = None
        self.dropped: list[str] = []
        self._unread = b""
        paths = [os.path.abspath(each) for each in sys.path[1:]]  # the first may be the user's, and hide a module
        # In a session of its own, since Ctrl-C must not interrupt its clearing up.
        self._keeper: Any = subprocess.Popen(
            [sys.executable, "-B", "-m", "anyshard.verification.sandbox.keeper"],
            cwd=private,
            env={**os.environ, "PYTHONPATH": os.pathsep.join([*paths, str(Path(__file__).parents[3])])},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        order = {"commands": [each._asdict() for each in commands], "folder": str(folder), "private": str(private)}
        self._say(json.dumps(order))

    def _say(self, line: str) -> None:
        print(line, file=self._keeper.stdin, flush=True)

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, error: type | None, *details: object) -> None:
        if error is None and self.written is None:
            self.end()
        self._keeper.communicate(None if error else "\n")

    def listen(self, seconds: float) -> None:
        """Takes in what has happened, or waits so long for something to."""
        if not select.select([self._keeper.stdout], [], [], seconds)[0]:
            return
        news = os.read(self._keeper.stdout.fileno(), 1 << 16)
        if not news:
            raise ShardingError("The process that guards your files has ended, so the script can write no more.")
        *lines, self._unread = (self._unread + news).split(b"\n")
        for event, *details in map(json.loads, lines):
            if event == "unguarded":
                raise ShardingError(f"{_NEEDS}, and this system says: {details[0]}. Give it a MODEL and --loss.")
            if event == "ended":
                self.exits[details[0]] = Exit(*details[1:])
            elif event == "refused":
                self.refusal = self.refusal or (details[0], details[1])
            else:
                self.written, self.dropped = list(map(Path, details[0])), details[1]

    def end(self) -> list[Path]:
        """Ends all processes, and returns what they have written."""
        self._say("")
        while self.written is None:
            self.listen(1)
        return self.written
