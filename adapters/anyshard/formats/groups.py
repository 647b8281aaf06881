"""A model on only some of a job's ranks saves into a subfolder, so that other groups can save to the same folder."""

from __future__ import annotations

import contextlib
import re
import zlib
from typing import NamedTuple

from anyshard.errors import ShardingError, name_ranks, some_of
from anyshard.formats.index import read_outline
from anyshard.formats.manifest import MANIFEST, reading
from anyshard.formats.storage import Location, names_in

_NAME = re.compile(r"group-[0-9]+-of-[0-9]+-[0-9a-f]{8}")


class Group(NamedTuple):
    """The ranks of a model, and which of their saves this is."""

    ranks: list[int]
    job_size: int
    job: str
    #: How many times they have saved to this folder in this job.
    number: int = 0
    #: Within a signal's handler, which each group may have run at another step.
    is_interrupted: bool = False

    @property
    def name(self) -> str:
        return f"group-{self.ranks[0]}-of-{self.job_size}-{zlib.crc32(repr(self.ranks).encode()):08x}"


def parts_in(folder: Location) -> list[Location]:
    """The subfolders that groups have finished saving to."""
    names: list[str] = []
    with contextlib.suppress(OSError):  # a web server, for one, need not list its folders
        names = sorted(filter(_NAME.fullmatch, names_in(folder)))
    return [folder / name for name in names if (folder / name / MANIFEST).exists()]


def group_of(part: Location) -> Group:
    with reading(part / MANIFEST):
        return Group(**read_outline(part)["group"])


def choose_part(folder: Location, reader: Group | None, checks_siblings: bool = True) -> Location:
    """The folder itself if it has no parts. `reader` is None for a whole job, or a command."""
    parts = [] if (folder / MANIFEST).exists() else parts_in(folder)
    if not parts:
        return folder
    if reader is not None and (own := next((each for each in parts if each.name == reader.name), None)) is not None:
        if checks_siblings:
            _require_one_save(own, [each for each in parts if each != own], reader)
        return own
    if len(parts) > 1:
        raise ShardingError(
            f"{str(folder)!r} has the parts of {len(parts)} groups of ranks: {some_of(each.name for each in parts)}. "
            f"Name the one that is meant, as in {str(parts[0])!r}."
        )
    if reader is not None and (saver := group_of(parts[0])).job_size == reader.job_size:
        raise ShardingError(
            f"{str(folder)!r} has a part of {name_ranks(saver.ranks)}, and none of {name_ranks(reader.ranks)}. Use a "
            f"save that all groups have finished. If that part is meant, pass {str(parts[0])!r}."
        )
    return parts[0]


def _require_one_save(own: Location, siblings: list[Location], reader: Group) -> None:
    ours = group_of(own)
    for sibling in siblings:
        theirs = group_of(sibling)
        # One that is behind in this very job may still be writing. If it is not, it refuses ours.
        is_behind = ours.job == reader.job and (theirs.job != ours.job or theirs.number < ours.number)
        if (theirs.job, theirs.number) != (ours.job, ours.number) and not is_behind:
            problem = "are from different saves"
        elif ours.is_interrupted or theirs.is_interrupted:
            problem = "were saved in a signal's handler, and may be of different steps"
        else:
            continue
        raise ShardingError(
            f"The parts {own.name!r} and {sibling.name!r} of {str(own.parent)!r} {problem}. Use another checkpoint. "
            f"To load a part regardless, name it, as in {str(own)!r}."
        )
