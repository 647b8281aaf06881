"""Whose each optimizer is, in a folder with several models. accelerate numbers the two apart."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import StoredTensor
from anyshard.formats.foreign.companions import OPTIMIZER, OptimizerFiles, optimizers_in
from anyshard.formats.foreign.locate import read_saved
from anyshard.formats.foreign.sections import split
from anyshard.formats.foreign.target import Saved, Target
from anyshard.formats.hints import Shape
from anyshard.formats.storage import Location

_Shapes = collections.Counter[Shape]


def paired(saved: Saved) -> Saved:
    """With `own_optimizers` set. If the user named an optimizer, this is its model."""
    home, models = saved.home, saved.models
    if home is None or set(models) <= {0}:
        return saved
    optimizers = {number: paths[0] for number, paths in optimizers_in(home).items()}
    owners, notes = _owners(home, models, optimizers)
    if (named := named_optimizer(home)) in owners:
        if len(owners[named]) != 1:
            raise _unsettled(optimizers[named], models)
        saved = _read(home, models[owners[named][0]])
        saved.home = home
    saved.own_optimizers = {number for number, each in owners.items() if each == [saved.number]}
    if doubtful := [number for number, each in owners.items() if len(each) > 1 and saved.number in each]:
        saved.optimizer_doubt = _unsettled(optimizers[doubtful[0]], models)
    if len(models) > 1:
        notes.append(f"The folder has {len(models)} models. This is number {saved.number}: for another, pass its file.")
    saved.notes += notes
    return saved


def named_optimizer(home: Target) -> int | None:
    """Its number, if the user named an optimizer's file or folder, or a file in that."""
    places = (home.given, home.given.parent) if home.given else ()
    matches = (OPTIMIZER.fullmatch(path.name) for path in places if path.parent == home.folder)
    return next((int(match[1] or 0) for match in matches if match), None)


def _read(home: Target, model: Location) -> Saved:
    return read_saved(Target(home.folder, model, home.hints))


def _owners(
    home: Target, models: dict[int, Location], optimizers: dict[int, Location]
) -> tuple[dict[int, list[int]], list[str]]:
    """For each optimizer, the models that it may be for."""
    if len(models) == 1 or not optimizers:  # the other models' files are gone
        return {number: [number] for number in optimizers if number in models}, []
    try:
        have = {n: _shapes(split(_read(home, path).trees[0]).weights.values()) for n, path in models.items()}
        need = {number: _state_shapes(path) for number, path in optimizers.items()}
    except ShardingError as error:
        return {number: list(models) for number in optimizers}, [str(error)]
    owners = {n: [model for model in models if not need[n] - have[model]] or list(models) for n in optimizers}
    is_unsettled = any(len(each) > 1 for each in owners.values())
    is_one_each = models.keys() == owners.keys() and all(number in each for number, each in owners.items())
    together = sum(need.values(), _Shapes())
    if is_unsettled and is_one_each and all(together - shapes for shapes in have.values()):
        note = "Each model has an optimizer, and the shapes do not tell which. They are paired by their numbers."
        return {number: [number] for number in optimizers}, [note]
    return owners, []


def _shapes(values: Iterable[Any]) -> _Shapes:
    return _Shapes(value.shape for value in values if isinstance(value, StoredTensor) and value.shape)


def _state_shapes(path: Location) -> _Shapes:
    states = (state for first in OptimizerFiles(path).states[:1] for state in first["state"].values())
    return _Shapes(shape for state in states for shape in _shapes(state.values()))


def _unsettled(optimizer: Location, models: dict[int, Location]) -> ShardingError:
    return ShardingError(
        f"Nothing says which of {some_of(path.name for path in models.values())} {str(optimizer)!r} is for. To get "
        "it, copy it and its model into a folder of their own, with no numbers in their names."
    )
