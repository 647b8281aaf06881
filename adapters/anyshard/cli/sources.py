"""The options with which the checkpoint commands learn what the files do not say."""

from __future__ import annotations

import json
from typing import Any, Callable, TypeVar

import click

from anyshard.cli.output import printable
from anyshard.errors import ShardingError
from anyshard.formats.contents import Contents
from anyshard.formats.detect import survey_checkpoint
from anyshard.formats.editing import tie_as_model
from anyshard.formats.hints import MODEL_ORDER, Hints
from anyshard.formats.storage import Location, as_location

_Function = TypeVar("_Function", bound=Callable[..., Any])
_MAX_GROUPS_BYTES = 1 << 26
_OPTIONS = (
    click.option("--model", metavar="FILE.py:FACTORY", help="Builds the plain model, for files that lack its shapes."),
    click.option(
        "--units", metavar="UNIT", multiple=True, help="A class name or glob of the modules that were wrapped."
    ),
    click.option(
        "--groups",
        metavar="FILE",
        help=f"JSON with the parameter names of each optimizer group, as the optimizer got them. Or {MODEL_ORDER!r}, "
        "if each group had them in the model's order.",
    ),
)


def hint_options(command: _Function) -> _Function:
    for option in reversed(_OPTIONS):
        command = option(command)
    return command


def as_path(context: click.Context, parameter: click.Parameter, text: str) -> Location:
    if not text:
        raise click.BadParameter("the path is empty")
    return as_location(text)


def make_hints(model: str | None, units: tuple[str, ...], groups: str | None, **more: Any) -> Hints:
    factory = None
    if model is not None:
        from anyshard.cli.factory import build_model  # only a model needs torch

        factory = build_model(model)
    if groups is None or groups.strip().lower() == MODEL_ORDER:
        return Hints(factory, units or None, None if groups is None else MODEL_ORDER, **more)
    return Hints(factory, units or None, _read_groups(as_location(groups)), **more)


def _read_groups(path: Location) -> dict[str, list[list[str]]]:
    try:
        with path.open("rb") as file:
            text = file.read(_MAX_GROUPS_BYTES + 1)
        if len(text) > _MAX_GROUPS_BYTES:
            raise ValueError(f"it is over {_MAX_GROUPS_BYTES:,} bytes")
        given = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise ShardingError(f"--groups {str(path)!r} cannot be read as JSON: {error}.") from error
    by_key = given if isinstance(given, dict) else {"": given}
    if not by_key or not all(_is_nested(groups, (list, list, str)) for groups in by_key.values()):
        raise ShardingError(
            f'--groups {str(path)!r} must be a list of lists of names, such as [["fc.weight"], ["fc.bias"]]. For '
            "several optimizers, it is an object with such a list for each."
        )
    return by_key


def _is_nested(value: Any, kinds: tuple[Any, ...]) -> bool:
    return isinstance(value, kinds[0]) and (len(kinds) == 1 or all(_is_nested(item, kinds[1:]) for item in value))


def survey(path: Location, hints: Hints) -> Contents:
    contents = survey_checkpoint(path, hints)
    if hints.outline is not None and contents.weights_problem is None:
        tie_as_model(contents, hints.outline)
    return contents


def print_notes(notes: list[str]) -> None:
    for note in notes:
        click.echo(f"Note: {printable(note)}", err=True)
