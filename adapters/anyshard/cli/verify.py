"""`anyshard verify`: its flags, and the report on a model that has trained beside its unsharded twin."""

from __future__ import annotations

import functools
import os
import sys
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from anyshard.cli.factory import find_function, names_a_function
from anyshard.cli.models import model_with_weights
from anyshard.cli.output import json_option, print_json, print_table, printable
from anyshard.cli.plot import check_plot, draw_losses, draw_runs, title_of
from anyshard.cli.sharding import call_by_name, find_optimizer, read_options, sharding_flags
from anyshard.cli.verify_script import SCRIPT_STEPS, SCRIPT_TIMEOUT, show_script_report, verify_script
from anyshard.errors import ShardingError
from anyshard.verification.comparing import STEPS, TIMEOUT, WORLD_SIZE, compare_backends, make_config
from anyshard.verification.setup import Setup

_KINDS = ("loss", "gradient", "weight")
_FOR_A_MODEL = ("loss", "optimizer", "device")
_FOR_A_SCRIPT = ("script", "module", "in_copy", "spawns", "no_stock", "ignore", "keep")


@click.command()
@click.argument("arguments", nargs=-1, metavar="[MODEL | -- ARGS...]")
@click.option("--script", type=click.Path(exists=True, dir_okay=False), help="A training script, which gets the ARGS.")
@click.option("-m", "--module", metavar="NAME", help="In place of --script, as for `python -m`.")
@click.option("--loss", metavar="FILE.py:FUNCTION", help="For a MODEL. Takes model, step and rank; returns the loss.")
@click.option("--backends", metavar="A,B", multiple=True, help="By default, all that can run here.")
@click.option("--world-size", default=WORLD_SIZE, metavar="N", help=f"The number of ranks, by default {WORLD_SIZE}.")
@click.option(
    "--steps", type=int, metavar="N", help=f"By default {SCRIPT_STEPS} for a script, and {STEPS} for a MODEL."
)
@click.option("--in-copy", is_flag=True, help="Run the script in a fresh copy of the current folder each time.")
@click.option("--spawns", is_flag=True, help="The script starts its ranks itself.")
@click.option("--no-stock", is_flag=True, help="Leave out the run of the script as it stands.")
@click.option("--ignore", metavar="GLOB", multiple=True, help="Parameters, saved tensors or files not to compare.")
@click.option("--keep", type=click.Path(path_type=Path), help="A new folder for each run's logs and files.")
@sharding_flags
@click.option("--device", metavar="cpu|cuda", help="By default CUDA, if each rank has a GPU. With cuda, one is enough.")
@click.option(
    "--timeout",
    type=float,
    metavar="SECONDS",
    help=f"The longest a step may take. By default {SCRIPT_TIMEOUT:g} for a script, and {TIMEOUT:g} for a MODEL.",
)
@click.option("--plot", type=click.Path(dir_okay=False, path_type=Path), help="Draw the report into this image.")
@json_option
def command(
    arguments: tuple[str, ...], backends: tuple[str, ...], plot: Path | None, as_json: bool, **flags: Any
) -> None:
    """Check that sharding leaves a job's numbers as they are. The exit status is 1 if a backend differs or fails.

    \b
    Run a script as it stands and under `anyshard run`, and compare each step and checkpoint:
      anyshard verify --steps 20 --script train.py -- --lr 3e-4 --output-dir {scratch}

    \b
    Or train a MODEL beside its unsharded twin, with a save and a resume on the next backend:
      anyshard verify model.py:build --loss model.py:loss

    No file that was there before is changed by a script. {scratch} stands for an empty folder. MODEL is
    file.py:factory, package.module:factory, or a transformers name or folder.
    """
    if plot is not None:
        check_plot(plot)
    names = " ".join(backends).replace(",", " ").split() if backends else None
    is_script = bool(flags["script"] or flags["module"])
    for name in _FOR_A_MODEL if is_script else _FOR_A_SCRIPT:
        if click.get_current_context().get_parameter_source(name) is not ParameterSource.DEFAULT:
            use = "a MODEL. A script chooses that itself" if is_script else "--script"
            raise click.UsageError(f"--{name.replace('_', '-')} goes only with {use}.")
        del flags[name]
    if is_script:
        if plot is not None and os.path.lexists(plot):
            raise ShardingError(f"--plot {str(plot)!r} exists, and verify changes no file. Choose another name.")
        report = verify_script(arguments, names, _progress, **flags)
    else:
        report = _verify_model(arguments, names, **flags)
    show, draw = (show_script_report, draw_runs) if is_script else (_show, draw_losses)
    (print_json if as_json else show)(report)
    if plot is not None:
        draw(report, plot)
    sys.exit(0 if report["same"] else 1)


def _progress(line: str) -> None:
    click.echo(printable(line), err=True)


def _verify_model(
    arguments: tuple[str, ...],
    backends: list[str] | None,
    loss: str | None,
    world_size: int,
    steps: int | None,
    optimizer: str,
    **flags: Any,
) -> dict[str, Any]:
    if len(arguments) != 1 or loss is None:
        raise click.UsageError("Pass a training script with --script, or one MODEL and its --loss.")
    model, steps = arguments[0], STEPS if steps is None else steps
    # Only the ranks import the user's code, so that the timeout covers that too.
    factory, loss_function = functools.partial(model_with_weights, model), functools.partial(call_by_name, loss)
    specs = [*filter(names_a_function, (model, optimizer)), loss]
    imports = tuple(functools.partial(find_function, spec) for spec in specs)
    config = make_config(read_options(**flags))
    setup = Setup(factory, loss_function, find_optimizer(optimizer), config, steps, imports=imports)
    return compare_backends(setup, backends, world_size, _progress)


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
