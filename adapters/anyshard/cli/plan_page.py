"""The report of `anyshard plan`, for people."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import click

from anyshard.cli.output import print_table, printable
from anyshard.errors import some_of
from anyshard.sizes import show_bytes


def show_plan(report: dict[str, Any]) -> None:
    _say(f"{report['model']}: {report['parameters']:,} parameters, {report['trainable_parameters']:,} trained")
    _say(
        f"{report['backend']}, strategy {report['strategy']}: {report['world_size']:,} rank(s) in shard groups of "
        f"{report['shard_size']:,}, with {report['optimizer']}"
    )
    print_table(("unit", "class", "parameters", "stored", "computed", "held", "per rank"), _unit_rows(report["units"]))
    for names in report["ties"]:
        _say(f"Tied: {' = '.join(names)}")
    if report["frozen"]:
        _say(f"Frozen: {some_of(report['frozen'])}")
    for why in dict.fromkeys(report["replicated"].values()):
        _say(f"Replicated ({why}): {some_of(name for name, reason in report['replicated'].items() if reason == why)}")
    for title, key in (("held per rank", "bytes_per_rank"), ("sent per rank and step", "bytes_sent_per_step")):
        sizes = {name: size for name, size in report[key].items() if size or name != "offloaded"}
        rows = ((name.replace("_", " "), "-" * (name == "offloaded") + show_bytes(sizes[name])) for name in sizes)
        print_table((title, "bytes"), rows)
    counts = report["collectives_per_step"].items()
    print_table(("collectives per step", "count"), ((name.replace("_", " "), f"{n:,}") for name, n in counts))
    for name, support in report["backends"].items():
        _say(f"{name}: {support['missing'] or '; '.join(_feature_phrases(support['features']))}")
    for note in report["notes"]:
        _say(f"Note: {note}")
    if report["memory"]:
        _say(_verdict(report))


def _say(line: str) -> None:
    click.echo(printable(line))


def _unit_rows(units: list[dict[str, Any]]) -> Iterator[tuple[str, ...]]:
    """Units that differ only in their numbers share a row."""
    alike: dict[tuple[str, ...], list[str]] = {}
    for unit in units:
        for part in unit["parts"]:
            held = ("" if part["trainable"] else "frozen, ") + ("sharded" if part["sharded"] else "whole")
            held += ", kept gathered" * (unit["kept_gathered"] and part["sharded"])
            kind = f"{len(unit['group'])} x {unit['class']}" if unit["group"] else unit["class"]
            cells = (kind, f"{part['parameters']:,}", part["stored"], part["computed"], held)
            pattern = re.sub(r"(?<![^.])\d+(?![^.])", "*", unit["name"])
            alike.setdefault((pattern, *cells, show_bytes(part["bytes_per_rank"])), []).append(unit["name"])
    for (pattern, *row), names in alike.items():
        yield (f"{pattern} ({len(names):,}, each)" if len(names) > 1 else names[0] or "(root)", *row)


def _feature_phrases(features: dict[str, dict[str, str]]) -> Iterator[str]:
    for name, support in features.items():
        yield f"{name} is {support['level']}" + (f" ({support['reason']})" if support["reason"] else "")


def _verdict(report: dict[str, Any]) -> str:
    limit, fewest = show_bytes(report["memory"]["limit"]), report["memory"]["fewest_ranks"]
    if fewest is None:
        return f"No number of ranks fits into {limit}. Try smaller units, strategy full, or param_dtype bf16."
    start = "" if report["memory"]["fits"] else f"{report['world_size']:,} rank(s) do not fit. "
    return f"{start}The fewest ranks that fit into {limit}, before activations: {fewest:,}"
