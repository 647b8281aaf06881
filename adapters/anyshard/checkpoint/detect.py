"""Opens a checkpoint of any format, from its folder or any one of its files."""

from __future__ import annotations

from pathlib import Path

from anyshard.checkpoint.contents import Contents
from anyshard.checkpoint.foreign.opening import read_foreign
from anyshard.checkpoint.hints import Hints
from anyshard.checkpoint.manifest import MANIFEST, OUR_FILE, reading
from anyshard.checkpoint.reader import read_native
from anyshard.errors import ShardingError, did_you_mean

__all__ = ["Hints", "open_checkpoint", "survey_checkpoint"]


def survey_checkpoint(path: Path, hints: Hints) -> Contents:
    """Goes as far as the hints allow. What they do not settle is in `weights_problem` and `optimizer_problem`."""
    with reading(path):
        if not path.exists():
            siblings = [sibling.name for sibling in path.parent.iterdir()] if path.parent.is_dir() else []
            raise ShardingError(f"{str(path)!r} does not exist.{did_you_mean(path.name, siblings)}")
        if not path.is_dir() and not path.is_file():
            raise ShardingError(f"{str(path)!r} is a pipe or a device. Save it as a file first.")
        folder = path if path.is_dir() else path.parent
        names = [each.name for each in folder.iterdir()] if path.is_dir() else [path.name]
        is_ours = MANIFEST in names or any(map(OUR_FILE.fullmatch, names))
        if is_ours and not (folder / MANIFEST).exists():
            raise ShardingError(
                f"{str(folder / MANIFEST)!r} is missing: the first save to this folder did not finish, or the file was "
                "not copied. Use another checkpoint. If the folder has an older one in another format, name its file."
            )
    return read_native(folder) if is_ours else read_foreign(path, hints)


def open_checkpoint(path: Path, hints: Hints) -> Contents:
    contents = survey_checkpoint(path, hints)
    if problem := contents.weights_problem or contents.optimizer_problem:
        raise problem
    return contents
