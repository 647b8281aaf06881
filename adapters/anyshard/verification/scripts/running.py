"""One run of the script, from its start until all that it has written is summarised and gone."""

from __future__ import annotations

import dataclasses
import functools
import os
import shutil
import signal
import tempfile
import time
from pathlib import Path
from typing import Callable

from anyshard.errors import ShardingError, some_of
from anyshard.verification.sandbox.client import Command, Sandbox
from anyshard.verification.scripts.job import SCRATCH, Folders, Job
from anyshard.verification.scripts.record import RunRecord
from anyshard.verification.scripts.saved import Checkpoint, checkpoints_among

_LINES_SHOWN = 12


@dataclasses.dataclass
class ScriptRun:
    #: None for the script as it stands.
    backend: str | None
    is_repeat: bool
    record: RunRecord
    checkpoints: dict[str, Checkpoint] = dataclasses.field(default_factory=dict)
    #: Why it has not come to its end, and the last lines of the process that tells most.
    failure: str | None = None
    output: list[str] = dataclasses.field(default_factory=list)
    #: The exit status of a script that has come to its end.
    status: int = 0
    dropped: list[str] = dataclasses.field(default_factory=list)

    @property
    def title(self) -> str:
        return (self.backend or "stock") + " again" * self.is_repeat


def run_script(
    job: Job, backend: str | None, is_repeat: bool, private: Path, progress: Callable[[str], None]
) -> ScriptRun:
    folders = Folders(private)
    for each in (folders.records, folders.logs, folders.scratch):
        each.mkdir(parents=True)
    run, start = ScriptRun(backend, is_repeat, RunRecord(folders.records)), folders.copy if job.in_copy else Path.cwd()
    progress(f"{run.title}: starting")
    if job.in_copy:
        _copy_current_folder(folders.copy, leaving_out=[private, *filter(None, [job.keep])])
    commands, homes = job.commands(backend, is_repeat, folders), {folders.scratch: SCRATCH, start: ""}
    with Sandbox(commands, start, private) as sandbox:
        _follow(job, run, sandbox, commands, progress)
        written = [path for path in sandbox.end() if _is_the_scripts(path, folders)]
        name_of = functools.partial(_name_of, homes)
        if run.failure is None and sandbox.refusal is None:
            run.checkpoints, run.dropped = checkpoints_among(written, name_of), sandbox.dropped
        if job.keep is not None:
            _keep(job.keep / run.title.replace(" ", "-"), folders.logs, written, name_of)
        if sandbox.refusal is not None:  # only now, since its logs tell how far it has come
            raise ShardingError(_advice(run, *sandbox.refusal))
    with tempfile.TemporaryDirectory(dir=private) as leaving:  # which also removes what is read-only
        folders.run.rename(Path(leaving, "run"))
    if left := [str(path) for path in written if path.is_file()]:
        raise ShardingError(f"The script has written {some_of(left, 3)}, which cannot be removed before the next run.")
    progress(f"{run.title}: {'fails' if run.failure else 'done'}")
    return run


def _follow(
    job: Job, run: ScriptRun, sandbox: Sandbox, commands: list[Command], progress: Callable[[str], None]
) -> None:
    record, deadline = run.record, time.monotonic() + job.timeout
    culprit = 0
    while run.failure is None and sandbox.refusal is None and len(sandbox.exits) < len(commands):
        sandbox.listen(0.2)
        known = len(record.steps)
        record.read_on()
        if len(record.steps) > known:
            deadline = time.monotonic() + job.timeout
            progress(f"{run.title}: step {len(record.steps)} of {job.steps}")
        # Once a script has done its work, how a process ends says little: torch's threads may abort at the exit.
        done = record.events["end"] | record.events["stop"]
        failed = [index for index, each in sandbox.exits.items() if each.status and each.process not in done]
        if record.has_rank_twice:
            run.failure = "two processes have the same rank. If the script starts its ranks itself, pass --spawns"
        elif failed and not record.is_stopped:
            culprit = failed[0]
            run.failure = f"{'it' if job.spawns else f'rank {culprit}'} {_ending(sandbox.exits[culprit].status)}"
        elif time.monotonic() > deadline:
            if record.is_stopped:
                break
            run.failure = f"nothing has stepped or ended for {job.timeout:g} seconds, which is the --timeout"
    if run.failure is None and not record.steps:
        run.failure = "it has ended without the step of a torch optimizer"
    if run.failure is None and run.backend is not None and not record.events["sharded"]:
        run.failure = "nothing that it trains was sharded. The script must build a wrapper, such as DDP"
    if run.failure is not None:
        run.output = _last_lines(commands[culprit].log)
    elif not record.is_stopped:
        run.status = max([0, *(each.status for each in sandbox.exits.values())])


def _ending(status: int) -> str:
    return f"has exited with status {status}" if status > 0 else f"has died: {signal.strsignal(-status)}"


def _last_lines(log: str) -> list[str]:
    with open(log, "rb") as file:
        file.seek(max(os.path.getsize(log) - (1 << 16), 0))
        lines = file.read().decode(errors="replace").splitlines()
    return [line for line in lines if line.strip()][-_LINES_SHOWN:]


def _advice(run: ScriptRun, verb: str, path: str) -> str:
    return (
        f"The script would {verb} {path!r}, which was there before, so its {run.title} run was stopped. Nothing was "
        f"changed. Give it a scratch folder: write {SCRATCH} for its output folder, as in `-- --output-dir {SCRATCH}`. "
        "If the path is fixed and relative, or the script resumes from there, pass --in-copy."
        + " If it only reads that file, have it open it read-only."
        * (verb == "write into")
    )


def _is_the_scripts(path: Path, folders: Folders) -> bool:
    return not path.is_relative_to(folders.private) or any(map(path.is_relative_to, (folders.scratch, folders.copy)))


def _name_of(homes: dict[Path, str], path: Path) -> str:
    home = next(filter(path.is_relative_to, homes), None)
    return str(path) if home is None else os.path.join(homes[home], path.relative_to(home))


def _copy_current_folder(copy: Path, leaving_out: list[Path]) -> None:
    here = Path.cwd()

    def left_out(folder: str, names: list[str]) -> list[str]:
        paths = (Path(folder, name) for name in names)
        return [path.name for path in paths if path in leaving_out or path.is_socket() or path.is_fifo()]

    try:
        shutil.copytree(here, copy, symlinks=True, ignore=left_out)
    except OSError as error:
        raise ShardingError(f"--in-copy cannot copy {str(here)!r} into {str(copy.parent)!r}: {error}") from error
    for folder, _, _ in os.walk(copy):
        os.chmod(folder, 0o700)
    for link in filter(Path.is_symlink, list(copy.rglob("*"))):  # each must lead to the same file, or to its copy
        target = Path(os.path.realpath(here / link.relative_to(copy)))
        link.unlink()
        link.symlink_to(copy / target.relative_to(here) if target.is_relative_to(here) else target)


def _keep(kept: Path, logs: Path, written: list[Path], name_of: Callable[[Path], str]) -> None:
    try:
        shutil.copytree(logs, kept / "logs")
        for path in written:
            if path.is_symlink() or path.is_file():
                name = name_of(path)
                home = "elsewhere" if os.path.isabs(name) else "scratch" if name.startswith(SCRATCH) else "files"
                target = kept / home / name.removeprefix(SCRATCH).lstrip(os.sep)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(path, target)
    except OSError as error:
        raise ShardingError(f"--keep cannot write to {str(kept)!r}: {error}") from error
