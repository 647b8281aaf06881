"""`anyshard scan`."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from anyshard.cli.output import json_option, print_json, printable
from anyshard.errors import ShardingError

if TYPE_CHECKING:
    from anyshard.scan.report import Report


@click.command("scan")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--diff", is_flag=True, help="Print the safe rewrites as a patch, and the report to standard error.")
@click.option("--fix", is_flag=True, help="Make the safe rewrites, and report what is left.")
@json_option
def command(path: Path, diff: bool, fix: bool, as_json: bool) -> None:
    """List the code in PATH that is tied to fairscale, FSDP1, FSDP2, DDP or mmcv's wrappers, and its traps.

    PATH is a Python file or a folder. None of it is run.
    """
    if importlib.util.find_spec("libcst") is None:
        raise ShardingError('anyshard scan needs libcst. Run `pip install libcst`, or install the extra "scan".')
    from anyshard.scan.report import Report

    report = Report(path)
    patch, fixed = list(report.diff()) if diff else None, report.fixable if fix else []
    if fixed:
        report.fix()
        report = Report(path)
    if as_json:
        print_json(_as_dict(report, fixed, patch))
    else:
        _print_patch(patch or [])
        for line in _lines(report, fixed):
            click.echo(printable(line), err=diff)
    is_tied = any(each.backend != "ddp" for each in report.findings)  # DDP ties nobody to a way of sharding
    sys.exit(1 if is_tied or report.skipped else 0)


def _as_dict(report: Report, fixed: list[str], patch: list[bytes] | None) -> dict[str, Any]:
    return {
        "files": report.file_count,
        "parsed": report.parsed_count,
        "findings": [each._asdict() for each in report.findings],
        "skipped": [{"file": file, "reason": reason} for file, reason in report.skipped.items()],
        "obstacles": [each._asdict() for each in report.obstacles],
        "fixable": report.fixable,
        "fixed": fixed,
        "diff": None if patch is None else b"".join(patch).decode(errors="backslashreplace"),
    }


def _print_patch(patch: list[bytes]) -> None:
    """A pipe gets the exact bytes, which `patch` needs."""
    for line in patch:
        if sys.stdout.isatty():
            click.echo(printable(line.decode(errors="backslashreplace").rstrip("\r\n").expandtabs()))
        else:
            click.echo(line, nl=False)


def _lines(report: Report, fixed: list[str]) -> Iterator[str]:
    for each in report.findings:
        kind = "" if each.kind == "use" else f"trap {each.kind}: "
        yield f"{each.file}:{each.line}: {each.backend}: {kind}{each.what} -> {each.equivalent}"
    yield from (f"{file}: skipped: {reason}" for file, reason in report.skipped.items())
    for file, line, reason in report.obstacles:
        yield f"{file}{f':{line}' if line else ''}: blocks --fix: {reason}"
    yield from (f"{file}: rewritten" for file in fixed)
    uses = sum(each.kind == "use" for each in report.findings)
    traps, skipped = len(report.findings) - uses, f", {len(report.skipped):,} skipped" if report.skipped else ""
    yield f"{uses:,} use(s) and {traps:,} trap(s) in {report.file_count:,} file(s){skipped}."
    if report.fixable:
        drop_ins = " and ".join(f"the {backend} drop-in" for backend in report.movable)
        yield f"--fix would point {len(report.fixable):,} file(s) at {drop_ins}. --diff shows how."
    elif report.obstacles:
        yield "No file is rewritten while any of that blocks --fix. `anyshard run` needs no rewrite."
