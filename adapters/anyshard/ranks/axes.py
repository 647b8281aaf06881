"""The ranks of a model that tensor or expert parallelism has spread, and which of them hold the same slices."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.plan.outer import Outer, Partition
from anyshard.ranks.agreement import CALL
from anyshard.ranks.rollcall import RollCall
from anyshard.ranks.topology import Team
from anyshard.versions import groups


def require_data_axis(config: ShardConfig, outers: Mapping[str, Outer]) -> None:
    """Both kinds cut weights alike, and their gradients differ by a factor."""
    name = next(iter(outers))
    if config.exposes_shards:
        raise ShardingError(f"{name!r} is a DTensor, which needs global parameters. Drop parameters='local'.")
    if config.mesh is None and config.process_group is None:
        raise ShardingError(
            f"{name!r} is a DTensor, so say which ranks get different batches: mesh=mesh['dp'] under tensor "
            "parallelism, or for experts, whose ranks all do, process_group=dist.group.WORLD."
        )


def find_everyone(data: Team, roll_call: RollCall, outers: Iterable[Outer], device: torch.device) -> Team:
    """The data-parallel ranks, and all that share a mesh with one of them. `roll_call` is that of the former."""
    own = {rank for mesh in {outer.mesh for outer in outers} for rank in mesh.mesh.flatten().tolist()}
    ranks = tuple(sorted(set(data.ranks).union(*roll_call.exchange(CALL, sorted(own)))))
    return data if len(ranks) == data.size else Team.of(groups.of_ranks(ranks, data.group, device))


def find_partitions(roll_call: RollCall, outers: Mapping[str, Outer], shard_size: int) -> dict[Outer, Partition]:
    """Each slice has as many copies as an ordinary weight, where its ranks can be divided so."""
    sliced = {name: outer for name, outer in outers.items() if outer.is_sliced}
    if not sliced:
        return {}
    first: dict[Any, str] = {}
    kinds = {name: first.setdefault((each.mesh, each.placements), name) for name, each in sliced.items()}
    reports = roll_call.exchange(CALL, {name: sliced[name].index for name in first.values()})
    found, copies = {}, len(reports) // shard_size
    for name in first.values():
        indices = tuple(report.get(name) for report in reports)
        holders = len(indices) // len(sliced[name].slicing.slices)
        if collections.Counter(indices) != dict.fromkeys(range(len(sliced[name].slicing.slices)), holders):
            raise ShardingError(
                f"The slices of {name!r} do not lie on equally many ranks each. Take the meshes of all DTensors, and "
                "the data-parallel one, from one device mesh."
            )
        found[name] = Partition(indices, holders // math.gcd(holders, copies))
    return {outer: found[kinds[name]] for name, outer in sliced.items()}


def values_of_peers(roll_call: RollCall, data: Team, call: str, value: Any) -> list[tuple[int, Any, int, Any]]:
    """Each rank and its JSON value, after the first rank that gets the same batch and that one's value."""
    first: dict[int, tuple[int, Any]] = {}
    reports = zip(roll_call.ranks, roll_call.exchange(call, (data.rank, value)))
    return [(*first.setdefault(batch, (rank, each)), rank, each) for rank, (batch, each) in reports]
