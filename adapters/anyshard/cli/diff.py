"""`anyshard diff`."""

from __future__ import annotations

import dataclasses

import click

from anyshard.cli.output import json_option, print_json, print_table, progress_bar
from anyshard.cli.sources import as_path, hint_options, make_hints, print_notes, survey
from anyshard.formats import editing
from anyshard.formats.compare import differences
from anyshard.formats.storage import Location


@click.command("diff")
@click.argument("a", callback=as_path)
@click.argument("b", callback=as_path)
@hint_options
@click.option("--weights-only", is_flag=True, help="Compare neither optimizer state nor extra.")
@click.option("--atol", type=click.FloatRange(min=0), default=0.0, help="Ignore differences up to this size.")
@json_option
def command(
    a: Location,
    b: Location,
    model: str | None,
    units: tuple[str, ...],
    groups: str | None,
    weights_only: bool,
    atol: float,
    as_json: bool,
) -> None:
    """Show how two checkpoints differ, whatever their formats. The exit status is 1 if they do."""
    if atol != atol:
        raise click.BadParameter("it is not a number", param_hint="--atol")
    hints = make_hints(model, units, groups, weights_only=weights_only)
    first, second = survey(a, hints), survey(b, hints)
    has_optimizer = [bool(each.optimizers or each.optimizer_problem) for each in (first, second)]
    for each in (first, second):
        if problem := each.weights_problem or (each.optimizer_problem if all(has_optimizer) else None):
            raise problem
    notes = first.all_notes + second.all_notes
    for what, has in (("optimizer state", has_optimizer), ("an extra", [first.has_extra, second.has_extra])):
        if sum(has) == 1 and not weights_only:
            notes.append(f"Only {'A' if has[0] else 'B'} has {what}, so that is not compared.")
    size = first.weight_bytes(copying_ties=True) + first.optimizer_bytes * (all(has_optimizer) and not weights_only)
    with progress_bar("Comparing", size) as advance:
        found = list(differences(editing.watched(first, advance), second, atol, weights_only))
    if as_json:
        print_json({"same": not found, "differences": list(map(dataclasses.asdict, found)), "notes": notes})
    else:
        print_notes(notes)
        if found:
            print_table(("in", "name", "difference"), ((each.section, each.name, each.detail) for each in found))
        click.echo(f"{len(found):,} difference(s)." if found else "No differences.")
    raise SystemExit(1 if found else 0)
