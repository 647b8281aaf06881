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
    from anyshard.scan.findings import Finding
    from anyshard.scan.report import Report

#: Of each kind, unless all are asked for.
_MOST_LINES = 10
#: Traps that no run shows, and that spoil its results with or without anyshard.
_GRAVE = ("rank-0-save", "summed-norm")
_VERIFY = "`anyshard verify --script SCRIPT -- ARGS`"
#: By verdict, the first line and the last.
_ANSWERS = {
    "works": (
        "Yes: `anyshard run` should work on this code, unedited. It uses {}.",
        f"Nothing blocks `anyshard run`. Check its numbers with {_VERIFY}.",
    ),
    "blocked": (
        "No: `anyshard run` lacks something that this code needs. It uses {}.",
        f"`anyshard run` is blocked, unless your job avoids those lines. {_VERIFY} tells.",
    ),
    "not needed": (
        "Not needed: this code shards with anyshard already.",
        "Start it with plain torchrun.",
    ),
    "no wrapper": (
        "No: `anyshard run` would shard nothing, since this code builds no wrapper and uses no trainer that does.",
        "Wrap the model in `anyshard.ShardedModel`, or scan the library that wraps it.",
    ),
}


@click.command("scan")
@click.argument("path", type=click.Path(exists=True, path_type=Path))
@click.option("--diff", is_flag=True, help="Print the safe rewrites as a patch, and the report to standard error.")
@click.option("--fix", is_flag=True, help="Make the safe rewrites, and report what is left.")
@click.option("-v", "--verbose", is_flag=True, help="List each use of a backend, each trap, and what blocks --fix.")
@json_option
def command(path: Path, diff: bool, fix: bool, verbose: bool, as_json: bool) -> None:
    """Tell whether `anyshard run` would work on the code in PATH, and what blocks it.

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
        for line in _lines(report, fixed, verbose, rewrites=diff or fix):
            click.echo(printable(line), err=diff)
    is_tied = any(each.backend != "ddp" for each in report.findings)  # DDP ties nobody to a way of sharding
    sys.exit(1 if is_tied or report.skipped else 0)


def _as_dict(report: Report, fixed: list[str], patch: list[bytes] | None) -> dict[str, Any]:
    return {
        "verdict": report.verdict.answer,
        "wrappers": report.verdict.wrappers,
        "blockers": [each._asdict() for each in report.verdict.blockers],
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


def _lines(report: Report, fixed: list[str], verbose: bool, rewrites: bool) -> Iterator[str]:
    yield from _verdict(report, None if verbose else _MOST_LINES)
    if verbose:
        for each in report.findings:
            kind = "" if each.kind == "use" else f"trap {each.kind}: "
            yield f"{each.file}:{each.line}: {each.backend}: {kind}{each.what} -> {each.equivalent}"
    for file, line, reason in report.obstacles if verbose or rewrites else ():
        yield f"{file}{f':{line}' if line else ''}: blocks --fix: {reason}"
    yield from (f"{file}: rewritten" for file in fixed)
    uses = sum(each.kind == "use" for each in report.findings)
    traps, skipped = len(report.findings) - uses, f", {len(report.skipped):,} skipped" if report.skipped else ""
    more = " --verbose lists them." if report.findings and not verbose else ""
    yield f"{uses:,} use(s) and {traps:,} trap(s) in {report.file_count:,} file(s){skipped}.{more}"
    if report.fixable:
        drop_ins = " and ".join(f"the {backend} drop-in" for backend in report.movable)
        yield f"--fix would point {len(report.fixable):,} file(s) at {drop_ins}. --diff shows how."
    elif report.obstacles and (verbose or rewrites):
        yield "No file is rewritten while any of that blocks --fix. `anyshard run` needs no rewrite."
    yield _ANSWERS[report.verdict.answer][1]


def _verdict(report: Report, most: int | None) -> Iterator[str]:
    from anyshard.scan.catalog import TITLES
    from anyshard.scan.verdict import CHANGES

    answer, wrappers, blockers, changes = report.verdict
    yield _ANSWERS[answer][0].format(", ".join(TITLES.get(each, each) for each in wrappers))
    grave = [each for each in report.findings if each.kind in _GRAVE]
    for heading, lines in (
        (
            "It stops with an error if it comes to:",
            [_at(each, f"{each.what} -> {each.equivalent}") for each in blockers],
        ),
        ("It differs from the stock run at:", [_at(each, CHANGES[each.kind]) for each in changes]),
        ("Mend these in any case:", [_at(each, f"{each.kind}: {each.what} -> {each.equivalent}") for each in grave]),
        ("The answer leaves out:", [f"{file}: skipped: {reason}" for file, reason in report.skipped.items()]),
    ):
        lines = list(dict.fromkeys(lines))
        yield from [heading] * bool(lines)
        yield from (f"  {line}" for line in lines[:most])
        if most and len(lines) > most:
            yield f"  and {len(lines) - most:,} more"


def _at(finding: Finding, text: str) -> str:
    return f"{finding.file}:{finding.line}: {text}"
