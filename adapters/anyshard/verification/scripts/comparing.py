"""Makes the runs of a script, one after the other, and one report of them."""

from __future__ import annotations

import dataclasses
import math
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Callable

import torch

from anyshard.config import dtype_name
from anyshard.errors import ShardingError, some_of
from anyshard.ranks.shared_gpu import is_simulated
from anyshard.verification.measures import Tolerance
from anyshard.verification.scripts.checkpoints import CheckpointComparer, untrained_save
from anyshard.verification.scripts.differences import Divergence
from anyshard.verification.scripts.job import Job
from anyshard.verification.scripts.running import ScriptRun, run_script
from anyshard.verification.scripts.steps import StepComparer, comparable_steps

#: For each element of a tensor. torch's norm on the CPU adds them in one run, and clipping passes that on.
_CPU_NORM_ERROR = 3e-10


def compare_script(
    job: Job, backends: Sequence[str], spare: Sequence[str], progress: Callable[[str], None]
) -> dict[str, Any]:
    """With no stock run, the first backend that runs is the reference. If that leaves no other, a `spare` one joins."""
    with tempfile.TemporaryDirectory(prefix="anyshard-") as folder:

        def run(backend: str | None, is_repeat: bool = False) -> ScriptRun:
            return run_script(job, backend, is_repeat, Path(folder).resolve(), progress)

        waiting: list[str | None] = [*[None] * job.has_stock_run, *backends]
        failed = []
        while waiting:
            reference = repeat = run(waiting.pop(0))
            if reference.failure is None and (repeat := run(reference.backend, is_repeat=True)).failure is None:
                break
            failed.append(repeat)
        else:
            raise ShardingError(_nothing_ran(job, failed))
        report = _ScriptReport(job, reference, repeat, failed)
        for backend in waiting or [each for each in spare if each not in backends][:1]:
            report.add(run(backend))
    return report.as_dict()


def _failure_of(run: ScriptRun) -> str:
    count = len(run.record.steps)
    return f"{run.title} fails {f'after step {count}' if count else 'before its first step'}: {run.failure}."


def _nothing_ran(job: Job, failed: list[ScriptRun]) -> str:
    lines = ["No run of the script has worked, so there is nothing to compare."]
    for index, run in enumerate(failed):
        is_new = not index or run.output[-1:] != failed[index - 1].output[-1:]
        lines += [_failure_of(run), *(f"    {line}" for line in run.output if is_new)]
    if not job.spawns:
        lines.append("Each rank was started as torchrun would. If the script starts its ranks itself, pass --spawns.")
    return "\n".join(lines)


def _finite(number: float) -> float | None:
    return number if math.isfinite(number) else None


class _ScriptReport:
    def __init__(self, job: Job, reference: ScriptRun, repeat: ScriptRun, failed: list[ScriptRun]) -> None:
        self._job, self._reference, self._repeat = job, reference, repeat
        self._dtypes = set(reference.record.dtypes)
        self._count = comparable_steps(reference.record.steps, repeat.record.steps)
        if not self._count:
            raise ShardingError(
                f"Two {reference.title} runs with the same seeds differ too much at their first step to compare any "
                "other with. Look for a seed or an order of data that comes from the clock, the system or a race, and "
                "for weights that are never initialised."
            )
        self._is_whole = self._count == len(reference.record.steps) == len(repeat.record.steps)
        self._notes = self._notes_on_reference()
        self._compared: list[str] = []
        self._runs = [self._row(each, "fails") for each in failed]
        own = None if reference.backend is None else untrained_save(reference)
        self._runs.append(self._row(reference, "differs" if own else "reference", own))
        noise = StepComparer(self._tolerance(), ()).compare(
            *(each.record.steps for each in (repeat, reference, repeat))
        )
        self._runs.append(self._row(repeat, "noise", errors=noise.errors))

    def _tolerance(self) -> Tolerance:
        tolerance = Tolerance.of(self._dtypes)
        if self._reference.record.peak[1] == "GPU" or tolerance.dtype == torch.float64:
            return tolerance
        sizes = (each.numel for step in self._reference.record.steps for each in step.starts.values())
        least = _CPU_NORM_ERROR * max(sizes, default=0)
        return Tolerance(tolerance.dtype, max(tolerance.relative, least), max(tolerance.of_update, least))

    def add(self, run: ScriptRun) -> None:
        self._dtypes |= run.record.dtypes
        steps = [each.record.steps[: self._count] for each in (run, self._reference, self._repeat)]
        comparison = StepComparer(self._tolerance(), self._job.ignored).compare(*steps)
        finding = comparison.finding
        if run.failure is None and run.status not in (0, self._reference.status):
            run.failure = f"it has exited with status {run.status}"
        made, due = len(run.record.steps), len(self._reference.record.steps)
        if run.failure is None and made != due and self._is_whole:
            text = f"has made {made} step(s), and the {self._reference.title} run {due}."
            if finding is None:
                finding = Divergence("steps", f"at step {min(made, due) + 1}: it {text}", min(made, due) + 1)
            else:
                finding = dataclasses.replace(finding, text=f"{finding.text} It {text}")
        if run.failure is None and finding is None and self._is_whole:
            files = CheckpointComparer(run, self._reference, self._repeat, comparison.tolerance, self._job.ignored)
            finding = files.first_finding()
            self._notes += files.notes
            self._compared += files.compared
        status = "fails" if run.failure else "differs" if finding else "same"
        self._runs.append(self._row(run, status, finding, comparison.errors))

    def _row(
        self, run: ScriptRun, status: str, finding: Divergence | None = None, errors: Sequence[dict[str, float]] = ()
    ) -> dict[str, Any]:
        messages = [f"{run.title} differs {finding.text}"] if finding else []
        seconds = [step.seconds for step in run.record.steps[2:] or run.record.steps[1:]]  # the first ones warm up
        return {
            "name": run.title,
            "backend": run.backend,
            "status": status,
            "steps": len(run.record.steps),
            "errors": {kind: [_finite(each[kind]) for each in errors] for kind in ("gradient", "weight")},
            "peak_bytes": None if run.is_repeat else run.record.peak[0] or None,  # our noise takes memory too
            "step_seconds": statistics.median(seconds) if seconds else None,
            "message": " ".join([*messages, *[_failure_of(run)] * bool(run.failure)]) or None,
            "output": run.output,
            **{key: getattr(finding, key, None) for key in ("what", "step", "parameter", "file")},
        }

    def _notes_on_reference(self) -> list[str]:
        reference, notes = self._reference, []
        made = len(reference.record.steps)
        if reference.backend is not None:
            why = "The stock run cannot run" if self._job.has_stock_run else "There is no stock run"
            notes.append(f"{why}, so the backends are compared with each other. A fault that they share goes unseen.")
        if made < self._job.steps:
            notes.append(f"The script has ended by itself after {made} step(s).")
        if reference.status:
            notes.append(
                f"The {reference.title} run has come to its end, and then exited with status {reference.status}."
            )
        if not self._is_whole:
            notes.append(
                f"After step {self._count} the two {reference.title} runs are too far apart, so later steps and the "
                "checkpoints are not compared."
            )
        elif not reference.checkpoints:
            notes.append(
                f"The script has written no checkpoint within {made} step(s). Have it save earlier to check that."
            )
        if not all(math.isfinite(each.squares) for each in reference.record.steps[-1].weights.values()):
            notes.append(f"The {reference.title} run has weights that are not finite, and those count as the same.")
        if reference.record.events["drawn whole"]:
            notes.append(
                "FSDP2 draws initial weights shard by shard, and anyshard as the plain model does. So that all start "
                "alike, the stock runs drew them in that way too."
            )
        if reference.dropped:
            notes.append(f"What the script wrote into the empty file(s) {some_of(reference.dropped, 3)} was dropped.")
        if reference.record.peak[1] == "GPU" and is_simulated():
            notes.append("The ranks ran on a simulated GPU, not on a real one.")
        return notes

    def as_dict(self) -> dict[str, Any]:
        tolerance = self._tolerance()
        return {
            "same": all(run["status"] not in ("differs", "fails") for run in self._runs if run["backend"]),
            "reference": self._reference.title,
            "device": "cuda" if self._reference.record.peak[1] == "GPU" else "cpu",
            "world_size": self._reference.record.ranks,
            "steps": self._count,
            "dtype": dtype_name(tolerance.dtype),
            "tolerance": tolerance.relative,
            "checkpoints": list(dict.fromkeys(self._compared)),
            "runs": self._runs,
            "notes": list(dict.fromkeys(self._notes)),
        }
