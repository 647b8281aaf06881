"""Opens a checkpoint of any format, from its folder or any one of its files."""

from __future__ import annotations

import contextlib

from anyshard.errors import ShardingError, did_you_mean
from anyshard.formats import adapters
from anyshard.formats.contents import Contents
from anyshard.formats.foreign.locate import read_saved, starts_a_checkpoint, target_of
from anyshard.formats.foreign.opening import read_foreign
from anyshard.formats.foreign.pretrained import index_of, read_weights
from anyshard.formats.foreign.target import Saved, Target
from anyshard.formats.groups import choose_part, parts_in
from anyshard.formats.hints import Hints
from anyshard.formats.manifest import MANIFEST, OUR_FILE, reading
from anyshard.formats.reader import read_native
from anyshard.formats.storage import Location, for_reading, names_in

__all__ = ["Hints", "open_checkpoint", "open_pretrained", "survey_checkpoint"]


def survey_checkpoint(path: Location, hints: Hints) -> Contents:
    """Goes as far as the hints allow. What they do not settle is in `weights_problem` and `optimizer_problem`."""
    contents = _survey(for_reading(path), hints)
    contents.protected.append(path)
    return contents


def _survey(path: Location, hints: Hints) -> Contents:
    with reading(path):
        if not path.exists():
            siblings = []
            with contextlib.suppress(OSError):
                siblings = names_in(path.parent)
            raise ShardingError(f"{str(path)!r} does not exist.{did_you_mean(path.name, siblings)}")
        if not path.is_dir() and not path.is_file():
            raise ShardingError(f"{str(path)!r} is a pipe or a device. Save it as a file first.")
        is_first = hints.turn is None or hints.turn[0] == 0  # one rank's listing is enough
        if path.is_dir() and (part := choose_part(path, hints.group, is_first)) != path:
            _require_alone(target_of(path, hints), part, [])
            path = part
        target = target_of(path, hints)
        if not _is_ours(path, target):
            return read_foreign(read_saved(target), target)
        if not (target.folder / MANIFEST).exists():
            raise ShardingError(
                f"{str(target.folder / MANIFEST)!r} is missing: the first save to this folder did not finish, or the "
                "file was not copied. Use another checkpoint. If the folder has an older one in another format, name "
                "its file."
            )
        if target.named is None and path.name != MANIFEST and is_first:
            _require_alone(target, target.folder / MANIFEST, parts_in(target.folder))
    return _with_models_names(read_native(target.folder, hints.turn), hints)


def _is_ours(path: Location, target: Target) -> bool:
    if target.named or path.name == MANIFEST:
        return path.name == MANIFEST or bool(OUR_FILE.fullmatch(path.name))
    # A listing is as long as the ranks that wrote, so it is asked for last.
    return (target.folder / MANIFEST).exists() or any(OUR_FILE.fullmatch(each.name) for each in target.entries)


def _require_alone(target: Target, ours: Location, parts: list[Location]) -> None:
    """Nothing in the files says which of two saves is the later, and a copy changes their times."""
    try:
        entries = target.entries
    except (PermissionError, FileNotFoundError):  # a web server, for one, need not list its folders
        return
    if others := [path for path in entries if starts_a_checkpoint(path.name)] + parts:
        raise ShardingError(
            f"{str(target.folder)!r} holds two checkpoints, and either may be the older. For anyshard's, pass "
            f"{str(ours)!r}. For the other, pass {str(others[0])!r}. Or move one away."
        )


def _with_models_names(contents: Contents, hints: Hints) -> Contents:
    """An adapter that was converted without the model still has the names of peft's files."""
    new = adapters.names_in_model(contents.tensors, hints)
    contents.tensors = {new.get(name, name): tensor for name, tensor in contents.tensors.items()}
    for record in contents.optimizers.values():
        record.state = {new.get(name, name): state for name, state in record.state.items()}
        record.groups = [{**group, "params": [new.get(n, n) for n in group["params"]]} for group in record.groups]
    if not contents.omitted and adapters.is_adapter_alone(contents.tensors) and hints.outline:
        contents.omitted = adapters.frozen_and_absent(contents.tensors, hints.outline, is_adapter=True)
    return contents


def open_pretrained(path: Location) -> Contents:
    """Those weights of a transformers folder, even if a trainer has left more exact ones beside them."""
    with reading(path):
        target = target_of(path, Hints(weights_only=True))
        return read_foreign(Saved.of(*read_weights(path, target, index_of(path, target)), None), target)


def open_checkpoint(path: Location, hints: Hints) -> Contents:
    contents = survey_checkpoint(path, hints)
    if problem := contents.weights_problem or contents.optimizer_problem:
        raise problem
    return contents
