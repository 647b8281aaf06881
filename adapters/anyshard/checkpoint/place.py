"""Where a model's ranks save within the folder that they are given."""

from __future__ import annotations

import contextlib
import secrets
from typing import NamedTuple

import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.formats.groups import Group, group_of
from anyshard.formats.manifest import MANIFEST
from anyshard.formats.storage import Location
from anyshard.ranks.signals import SIGNALS
from anyshard.ranks.topology import Team
from anyshard.versions.groups import default_store
from anyshard.versions.store import claim

#: How often this process has begun to save, by the job and the part's folder.
_SAVES: dict[tuple[str, str], int] = {}


class SaveFolder(NamedTuple):
    folder: Location
    #: None if the ranks are the whole job.
    group: Group | None


def group_for(team: Team) -> Group | None:
    if team.size == dist.get_world_size():
        return None
    job = claim(default_store(), "anyshard/job", secrets.token_hex(8))
    return Group(sorted(team.ranks), dist.get_world_size(), job)


def place_of_next_save(team: Team, folder: Location, is_interrupted: bool = False) -> SaveFolder:
    """Call it once for each save. One that fails counts too, so that the groups' next saves match again."""
    if (group := group_for(team)) is None:
        return SaveFolder(folder, None)
    part = folder / group.name
    key = group.job, str(part.absolute())
    if key not in _SAVES:
        _SAVES[key] = 0
        with contextlib.suppress(ShardingError, OSError):  # torchrun keeps the store when it restarts the ranks
            if (part / MANIFEST).exists() and (last := group_of(part)).job == group.job:
                _SAVES[key] = last.number
    _SAVES[key] += 1
    return SaveFolder(part, group._replace(number=_SAVES[key], is_interrupted=is_interrupted or SIGNALS.is_handling))
