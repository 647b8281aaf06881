"""`anyshard verify --script`: from its flags to a job, and its report as text."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any, Callable

import click

from anyshard.cli.output import print_table, printable
from anyshard.cli.program import Program
from anyshard.cli.sharding import given_options
from anyshard.config import ShardConfig
from anyshard.dropin.openmmlab.options import split_options
from anyshard.errors import ShardingError, some_of
from anyshard.sizes import show_bytes
from anyshard.verification.comparing import check_counts, choose_backends
from anyshard.verification.scripts.comparing import compare_script
from anyshard.verification.scripts.job import Job

SCRIPT_STEPS, SCRIPT_TIMEOUT = 10, 600.0


def verify_script(
    arguments: tuple[str, ...],
    backends: list[str] | None,
    progress: Callable[[str], None],
    *,
    script: str | None,
    module: str | None,
    world_size: int,
    steps: int | None,
    timeout: float | None,
    in_copy: bool,
    spawns: bool,
    no_stock: bool,
    ignore: tuple[str, ...],
    keep: Path | None,
    **flags: Any,
) -> dict[str, Any]:
    if script and module:
        raise click.UsageError("Pass --script or --module, and not both.")
    steps, timeout = SCRIPT_STEPS if steps is None else steps, SCRIPT_TIMEOUT if timeout is None else timeout
    options = given_options(**flags)
    config = ShardConfig(**{**split_options(options)[1], "timeout": timeout})
    check_counts(world_size, steps, config)
    names, skipped = choose_backends(backends, config)
    spare, _ = choose_backends(None, ShardConfig(**vars(config) | {"backend": "auto"}))
    program = Program.find(script or module or "", is_module=not script)
    if in_copy and script:  # the copy's own, so that what it writes beside itself stays there
        inside = program.path.is_relative_to(Path.cwd())
        program = program._replace(name=str(program.path.relative_to(Path.cwd()) if inside else program.path))
    launcher = [] if spawns else program.launcher_arguments(arguments)
    if keep is not None:
        _make_new(keep)
    job = Job(
        program=(*program.for_python, *launcher, *arguments),
        options=options,
        world_size=world_size,
        steps=steps,
        timeout=timeout,
        spawns=spawns,
        in_copy=in_copy,
        has_stock_run=not no_stock,
        ignored=ignore,
        keep=keep and keep.resolve(),
    )
    try:
        return {**compare_script(job, names, spare, progress), "skipped": skipped}
    except ShardingError as error:  # it may quote the script's output
        raise ShardingError("\n".join(map(printable, str(error).split("\n")))) from error


def _make_new(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        is_used = any(folder.iterdir())
    except OSError as error:
        raise ShardingError(f"--keep {str(folder)!r} cannot be made: {error.strerror}.") from error
    if is_used:
        raise ShardingError(f"--keep {str(folder)!r} is not empty. Name a new folder.")


def show_script_report(report: dict[str, Any]) -> None:
    on_gpu = report["device"] == "cuda"
    click.echo(
        f"Largest relative errors in {report['steps']} step(s) on {report['world_size']} {report['device'].upper()} "
        f"rank(s), with the tolerance of {report['dtype']} ({report['tolerance']:.0e}):"
    )
    reference = next(run for run in report["runs"] if run["name"] == report["reference"])
    headers = (
        "run",
        "steps",
        "gradient",
        "weight",
        f"peak {'GPU' if on_gpu else 'host'} memory",
        "step time",
        "result",
    )
    print_table(headers, (_row(run, reference) for run in report["runs"]))
    lines = [f"Skipped: {reason}" for reason in report["skipped"].values()]
    lines += [f"Note: {note}" for note in report["notes"]]
    if report["checkpoints"]:
        lines.append(f"Checkpoints compared: {some_of(report['checkpoints'], 4)}.")
    for run in report["runs"]:
        lines += filter(None, [run["message"], *(f"    {line}" for line in run["output"])])
    if report["same"]:
        lines.append("No differences.")
    for line in lines:
        click.echo(printable(line))


def _row(run: dict[str, Any], reference: dict[str, Any]) -> list[str]:
    cells = [run["name"], str(run["steps"])]
    for errors in run["errors"].values():
        cells.append(f"{max(math.inf if each is None else each for each in errors):.1e}" if errors else "")
    for key, show in (("peak_bytes", show_bytes), ("step_seconds", _show_seconds)):
        has_ratio = run is not reference and run[key] and reference[key]
        cells.append(
            (show(run[key]) if run[key] else "") + (f" ({run[key] / reference[key]:.2f}x)" if has_ratio else "")
        )
    return [*cells, run["status"]]


def _show_seconds(seconds: Any) -> str:
    return f"{seconds:.2f} s" if seconds >= 1 else f"{1000 * seconds:.1f} ms"
