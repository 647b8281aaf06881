"""`anyshard inspect`."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import click
from rich.filesize import decimal

from anyshard.cli.output import json_option, print_json, print_table, printable, progress_bar
from anyshard.cli.sources import as_path, hint_options, make_hints, survey
from anyshard.formats import editing
from anyshard.formats.contents import Contents, OptimizerRecord, StoredTensor, map_leaves
from anyshard.formats.storage import Location
from anyshard.formats.streaming import stream


@click.command("inspect")
@click.argument("path", callback=as_path)
@hint_options
@click.option("--check", is_flag=True, help="Also read every tensor, which finds damage by its checksums.")
@json_option
def command(
    path: Location, model: str | None, units: tuple[str, ...], groups: str | None, check: bool, as_json: bool
) -> None:
    """Show what a checkpoint is and holds, and which options it needs to be converted."""
    contents = survey(path, make_hints(model, units, groups))
    if check:
        _read_all(contents)
    report = _report(contents)
    if as_json:
        print_json(report)
        return
    ties = report["ties"]
    print_table(
        ("name", "shape", "dtype", "tied to"),
        ((name, each["shape"], each["dtype"], ties.get(name, "")) for name, each in report["tensors"].items()),
    )
    for line in _summary(report):
        click.echo(printable(line))


def _read_all(contents: Contents) -> None:
    with progress_bar("Checking", contents.weight_bytes(copying_ties=True) + contents.optimizer_bytes) as advance:
        watched, leaves = editing.watched(contents, advance), list[Any]()
        states = [record.state for record in watched.optimizers.values()]
        map_leaves([watched.tensors, states, watched.extras], leaves.append)
        collections.deque(stream([leaf for leaf in leaves if isinstance(leaf, StoredTensor)]), maxlen=0)


def _report(contents: Contents) -> dict[str, Any]:
    problems = dict.fromkeys(str(each) for each in (contents.weights_problem, contents.optimizer_problem) if each)
    first, tensors = contents.extras[0], contents.tensors
    return {
        "format": contents.format,
        "ranks": contents.ranks,
        "files": [file.name for file in contents.files],
        "elements": sum(tensors[name].numel for name in set(contents.first_names().values())),
        "bytes": contents.weight_bytes(),
        "tensors": {name: {"shape": list(each.shape), "dtype": each.dtype_name} for name, each in tensors.items()},
        "ties": contents.ties(),
        "omitted": contents.omitted,
        "optimizers": {key: _optimizer(record) for key, record in contents.optimizers.items()},
        "extra": [str(key) for key in first]
        if isinstance(first, dict)
        else []
        if first is None
        else [type(first).__name__],
        "extra_per_rank": len(contents.extras) > 1,
        "needs": list(problems),
        "metadata": contents.metadata,
        "left_out": [path.name for path in contents.left_out],
        "notes": contents.all_notes,
    }


def _optimizer(record: OptimizerRecord) -> dict[str, Any]:
    return {
        "class": record.class_path,
        "state": sorted({str(key) for state in record.state.values() for key in state}),
        "parameters_with_state": sum(map(bool, record.state.values())),
        "groups": [
            {"settings": {str(key): repr(group[key]) for key in group if key != "params"}, "params": group["params"]}
            for group in record.groups
        ],
    }


def _summary(report: dict[str, Any]) -> Iterator[str]:
    yield f"Format: {report['format']}, {len(report['files']):,} file(s)"
    yield f"Weights: {len(report['tensors']):,} tensors, {report['elements']:,} elements, {decimal(report['bytes'])}"
    if report["omitted"]:
        yield f"Left out on purpose: {len(report['omitted']):,} frozen parameters"
    for key, optimizer in report["optimizers"].items():
        title = " ".join(filter(None, ("Optimizer", key, optimizer["class"])))
        kinds = ", ".join(optimizer["state"]) or "state"
        yield f"{title}: {kinds} for {optimizer['parameters_with_state']:,} parameters"
        for index, group in enumerate(optimizer["groups"]):
            settings = [
                f"{name}={group['settings'][name]}" for name in ("lr", "weight_decay") if name in group["settings"]
            ]
            yield ", ".join([f"  Group {index}: {len(group['params']):,} parameters", *settings])
    if report["extra"]:
        yield f"Extra{' for each rank' if report['extra_per_rank'] else ''}: {', '.join(report['extra'])}"
    yield from (f"Note: {note}" for note in report["notes"])
    yield from (f"To convert it: {need}" for need in report["needs"])
