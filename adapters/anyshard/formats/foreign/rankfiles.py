"""The files that the ranks of one save wrote, found from their names."""

from __future__ import annotations

import dataclasses
import re

from anyshard.errors import ShardingError
from anyshard.formats.manifest import missing
from anyshard.formats.storage import Location, names_in

MAX_RANKS = 1 << 16
# The last such number: fairseq's experts are "checkpoint-rank-0-shard1.pt".
_RANKED = re.compile(r"(.*(?<![a-z])(?:shard|rank)[-_]?)([0-9]{1,9})(?![0-9])(.*)", re.IGNORECASE | re.DOTALL)
_WORLD = re.compile(r"(?:world_size_|(?:shard|rank)[-_]?[0-9]+-of-)([0-9]{1,9})", re.IGNORECASE)


def family_of(name: str) -> tuple[str, str]:
    """What the names of one save's files have in common."""
    match = _RANKED.fullmatch(name)
    return (match[1].lower(), match[3].lower()) if match else (name, "")


def has_rank(name: str) -> bool:
    return _RANKED.fullmatch(name) is not None


@dataclasses.dataclass(frozen=True)
class RankFiles:
    """In rank order. A file with no rank in its name stands alone."""

    paths: tuple[Location, ...]

    @classmethod
    def around(cls, path: Location) -> RankFiles:
        if not has_rank(path.name):
            return cls((path,))
        family, by_rank = family_of(path.name), dict[int, Location]()
        for sibling in (path.with_name(name) for name in names_in(path.parent)):
            match = _RANKED.fullmatch(sibling.name)
            if match and family_of(sibling.name) == family and by_rank.setdefault(int(match[2]), sibling) != sibling:
                raise ShardingError(f"{str(sibling)!r} and {by_rank[int(match[2])].name!r} name one rank. Remove one.")
        world = _WORLD.search(path.name)
        count = max(max(by_rank, default=0) + 1, int(world[1]) if world else 0)
        if count > MAX_RANKS:
            raise ShardingError(f"The files around {str(path)!r} are numbered past the limit of {MAX_RANKS:,} ranks.")
        for rank in range(count):
            if rank not in by_rank:
                raise missing(_path_of(path, rank))
        return cls(tuple(by_rank[rank] for rank in range(count)))

    def disagree(self, rank: int, about: str, other: int = 0) -> ShardingError:
        return ShardingError(
            f"{str(self.paths[rank])!r} and {self.paths[other].name!r} differ in {about}, so they are not shards of "
            "one save. Put the files of one save in a folder of their own."
        )

    def differing(self, rank: int, name: str, other: int = 0) -> ShardingError:
        return ShardingError(
            f"{str(self.paths[rank])!r} and {self.paths[other].name!r} have different values for the whole parameter "
            f"{name!r}. Either each rank had its own expert under that name, which one model cannot hold, or they are "
            "not shards of one save."
        )

    def incomplete(self, name: str, ranks: int = 0) -> ShardingError:
        first, count = self.paths[0], len(self.paths)
        if not has_rank(first.name):
            return ShardingError(
                f"{str(first)!r} has only one rank's pieces of {name!r}. If the other ranks wrote files, name them "
                "all alike, as in 'model.rank_0.pt'. If only rank 0 saved, the rest is lost: use another checkpoint."
            )
        if 0 < ranks <= count:
            return ShardingError(f"The files around {str(first)!r} lack a piece of {name!r}: two are of one rank.")
        saved = f"{ranks} ranks saved" if ranks else "more ranks saved"
        return ShardingError(
            f"{str(_path_of(first, count))!r} is missing: {saved}, and the {count} file(s) here have only a part of "
            f"{name!r}. Copy all of the checkpoint's files into one folder."
        )


def _path_of(sibling: Location, rank: int) -> Location:
    match = _RANKED.fullmatch(sibling.name)
    assert match is not None
    digits = len(match[2]) if match[2].startswith("0") else 1
    return sibling.with_name(f"{match[1]}{rank:0{digits}}{match[3]}")
