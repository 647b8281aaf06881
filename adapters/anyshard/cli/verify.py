"""`anyshard verify`: trains on each backend beside the unsharded model, and compares."""

from __future__ import annotations

import functools
import sys
from pathlib import Path
from typing import Any

import click

from anyshard.cli.factory import find_function, names_a_function
from anyshard.cli.models import model_with_weights
from anyshard.cli.output import json_option, print_json, print_table, printable
from anyshard.cli.plot import check_plot, draw_losses, title_of
from anyshard.cli.sharding import call_by_name, find_optimizer, read_options, sharding_flags
from anyshard.verification.comparing import STEPS, TIMEOUT, WORLD_SIZE, compare_backends, make_config
from anyshard.verification.setup import Setup

_KINDS = ("loss", "gradient", "weight")


@click.command()
@click.argument("model")
@click.option("--loss", required=True, metavar="FILE.py:FUNCTION", help="Takes model, step and rank; returns the loss.")
@click.option("--backends", metavar="A,B", multiple=True, help="By default, all that can run here.")
@click.option("--world-size", default=WORLD_SIZE, metavar="N", help=f"The number of ranks, by default {WORLD_SIZE}.")
@click.option("--steps", default=STEPS, metavar="N", help=f"The steps before the save, by default {STEPS}.")
@sharding_flags
@click.option("--device", metavar="cpu|cuda", help="By default CUDA, if each rank has a GPU. With cuda, one is enough.")
@click.option("--timeout", type=float, metavar="SECONDS", help=f"The longest a step may take, by default {TIMEOUT:g}.")
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the losses into this image.")
@json_option
def command(
    model: str,
    loss: str,
    backends: tuple[str, ...],
    world_size: int,
    steps: int,
    optimizer: str,
    plot: Path | None,
    as_json: bool,
    **flags: Any,
) -> None:
    """Train on each backend beside the unsharded model, with a save and a resume on the next, and compare.

    MODEL is file.py:factory, package.module:factory, or a transformers name or folder. The exit status is 1 if a
    backend differs or fails.
    """
    if plot is not None:
        check_plot(plot)
    # Only the ranks import the user's code, so that the timeout covers that too.
    factory, loss_function = functools.partial(model_with_weights, model), functools.partial(call_by_name, loss)
    specs = [*filter(names_a_function, (model, optimizer)), loss]
    imports = tuple(functools.partial(find_function, spec) for spec in specs)
    config = make_config(read_options(**flags))
    setup = Setup(factory, loss_function, find_optimizer(optimizer), config, steps, imports=imports)
    names = " ".join(backends).replace(",", " ").split() if backends else None
    report = compare_backends(setup, names, world_size, lambda line: click.echo(printable(line), err=True))
    (print_json if as_json else _show)(report)
    if plot is not None:
        draw_losses(report, plot)
    sys.exit(0 if report["same"] else 1)


def _show(report: dict[str, Any]) -> None:
    click.echo(
        f"Largest relative errors on {report['world_size']} {report['device'].upper()} rank(s), with the tolerance of "
        f"{report['dtype']} ({report['tolerance']:.0e}):"
    )
    print_table(("backend", "steps", *_KINDS, "result"), map(_row, report["runs"]))
    lines = [f"Skipped: {reason}" for reason in report["skipped"].values()]
    lines += [f"Note: {note}" for note in report["notes"]]
    lines += [run["message"] for run in report["runs"] if run["message"]] or ["No differences."]
    for line in lines:
        click.echo(printable(line))


def _row(run: dict[str, Any]) -> tuple[str, ...]:
    first, count = run["first_step"], len(run["losses"])
    steps = f"{first}-{first + count - 1}" if count > 1 else str(first) * count
    errors = {kind: "inf" if error is None else f"{error:.1e}" for kind, error in run["errors"].items()}
    return (title_of(run), steps, *(errors.get(kind, "") for kind in _KINDS), run["status"])
