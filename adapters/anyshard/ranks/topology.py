"""Which ranks take part, and who shards with whom."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import math
import os
import socket
import uuid
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.ranks.connection import connection_of
from anyshard.ranks.launch import gpu_of_module, init
from anyshard.ranks.rollcall import RollCall
from anyshard.ranks.watchdog import Watchdog, watchdog_of
from anyshard.tracing import LOG
from anyshard.versions import exchanges, gloo, groups

_OF_THE_GROUPS_TIMEOUT = 0.9


@dataclasses.dataclass(frozen=True)
class Team:
    """A process group with the facts that we ask of it often. A team of one needs no group."""

    group: Any
    ranks: tuple[int, ...]
    rank: int

    @classmethod
    def of(cls, group: Any) -> Team:
        ranks = groups.global_ranks(group) if group is not None else (dist.get_rank(),)
        return cls(group, ranks, ranks.index(dist.get_rank()))

    @property
    def size(self) -> int:
        return len(self.ranks)

    @functools.cached_property
    def id(self) -> int:
        return hash(self.ranks)

    def broadcast(self, tensor: torch.Tensor, source: int, device: torch.device) -> None:
        """Overwrite `tensor` with that of the team's rank `source`, whatever its dtype, strides and device."""
        if self.size == 1 or tensor.numel() == 0:
            return
        sent = tensor.detach().to(device).contiguous()
        LOG.debug("broadcast from rank %d: %d elements", self.ranks[source], sent.numel())
        flat = sent.as_strided((sent.numel(),), (1,))  # one element is contiguous with any stride
        with self.explaining("exchange a tensor"):
            dist.broadcast(flat.view(torch.uint8), self.ranks[source], group=self.group)
        if sent.data_ptr() != tensor.data_ptr():
            tensor.detach().copy_(sent)

    def all_reduce(self, tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.Tensor:
        if self.size > 1:
            LOG.debug("all-reduce over %d ranks: %d elements", self.size, tensor.numel())
            with self.explaining("reduce a tensor"):
                groups.all_reduce(tensor, op, self.group)
        return tensor

    def all_gather(self, part: torch.Tensor, whole: torch.Tensor | None = None) -> torch.Tensor:
        """The ranks' parts, joined along the first dimension. They travel as bytes."""
        if whole is None:
            whole = part.new_empty((self.size * len(part), *part.shape[1:]) if part.dim() else (self.size,))
        LOG.debug("all-gather over %d ranks: %d bytes", self.size, whole.numel() * whole.element_size())
        with self.explaining("gather a tensor"):
            gather = dist.all_gather_into_tensor if part.is_cuda else gloo.all_gather
            gather(whole.view(-1).view(torch.uint8), part.reshape(-1).view(torch.uint8), group=self.group)
        return whole

    def scatter_mean(self, rows: torch.Tensor, places: Sequence[int] | None = None) -> torch.Tensor:
        """The ranks' mean of this one's row. `places` says which row is whose, if there are more. It may edit them."""
        chosen = rows.unbind() if places is None else [rows[place] for place in places]
        if self.size == 1:
            return chosen[0].clone()
        part = torch.empty_like(chosen[0])
        with self.explaining("reduce a tensor"):
            if not rows.is_cuda and rows.dtype != torch.float16:
                gloo.reduce_scatter_list(part, chosen, dist.ReduceOp.AVG, self.group)
            else:  # divided first, so that an fp16 sum cannot overflow
                flat = (rows.view(-1) if places is None else torch.cat(chosen)).div_(self.size)
                (dist.reduce_scatter_tensor if flat.is_cuda else gloo.reduce_scatter)(part, flat, group=self.group)
        return part

    @contextlib.contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        try:
            with exchanges.unheard():
                yield
        except RuntimeError as error:
            self.explain(error, action)
            raise

    def explain(self, error: RuntimeError, action: str) -> None:
        """Raises a clearer error if a collective has failed because of another rank."""
        if groups.means_lost_peer(error) and not isinstance(error, ShardingError):
            watchdog = watchdog_of(self.group)
            cause = None if watchdog is None else watchdog.explanation()
            raise ShardingError(
                cause
                or f"Another rank did not {action} with this one: see that rank's output. The transport said: {error}"
            ) from error


@dataclasses.dataclass(frozen=True, eq=False)
class Topology:
    """`everyone` trains one model; `shard` holds one copy of it; `replicas` hold the same range.

    A weight that tensor or expert parallelism has cut has a topology of its own, whose `shard` holds one slice.
    """

    device: torch.device
    everyone: Team
    #: Those that get different batches. Only under tensor parallelism are they fewer than all.
    data: Team
    #: Those that have the same slice, and average its gradient.
    holders: Team
    shard: Team
    replicas: Team
    #: The shard groups that have one copy of the whole weight between them.
    copy: Team
    #: Each of those, by its slice, as places within `copy`. Empty if the weight is not cut.
    rows: tuple[tuple[int, ...], ...]
    roll_call: RollCall
    watchdog: Watchdog


def find_team(config: ShardConfig, module: object = None) -> Team:
    if not dist.is_initialized():
        init(config.device or (gpu_of_module(module) if isinstance(module, torch.nn.Module) else None))
    mesh = config.mesh
    if mesh is None:
        group = dist.group.WORLD if config.process_group is None else config.process_group
        if not isinstance(group, dist.ProcessGroup):
            raise ShardingError(f"process_group={group!r} is not a process group that this rank belongs to.")
        return Team.of(group)
    if getattr(mesh, "ndim", None) != 1:
        raise ShardingError(
            f"mesh={mesh!r} must be one axis of a device mesh: that of the ranks that get different batches, such as "
            "mesh['dp'], or mesh['dp', 'ep']._flatten(). For hybrid sharding add strategy='hybrid' and shard_size."
        )
    return Team.of(groups.group_of_mesh(mesh))


def roll_call_of(team: Team, config: ShardConfig, call: str = "ShardedModel()") -> RollCall:
    """By default it gives up before the group's collectives do, since NCCL then ends the job without saying why."""
    patience = _OF_THE_GROUPS_TIMEOUT * groups.timeout_of(team.group).total_seconds()
    timeout = min(config.timeout, patience) if config.timeout == ShardConfig.timeout else config.timeout
    return RollCall(connection_of(team.group, team.ranks, team.rank, call, timeout), timeout)


def find_shard_size(config: ShardConfig, team: Team, data: Team, roll_call: RollCall) -> int:
    """For an ordinary weight, which all of `team` have. The option counts data-parallel ranks."""
    if config.strategy != "hybrid":
        return 1 if config.strategy == "none" else team.size
    if config.shard_size is not None:
        if data.size % config.shard_size:
            sizes = [size for size in range(1, data.size + 1) if data.size % size == 0]
            raise ShardingError(
                f"shard_size={config.shard_size} does not divide {data.size} ranks. Use one of {sizes}."
            )
        return config.shard_size * team.size // data.size
    # torchrun numbers its hosts; names alone can repeat across containers.
    hosts = roll_call.exchange("ShardedModel()", f"{os.environ.get('GROUP_RANK', '')}@{socket.gethostname()}")
    counts = list(collections.Counter(hosts).values())
    size = math.gcd(*counts)
    if size < max(counts):
        warnings.warn(
            f"anyshard: the hosts run {counts} ranks, so strategy='hybrid' shards over groups of {size}, "
            "the largest that fit every host. Pass shard_size for larger groups that span hosts.",
            stacklevel=2,
        )
    return size


def arrange(
    everyone: Team, data: Team, shard_size: int, device: torch.device, roll_call: RollCall, indices: Sequence[int] = ()
) -> Topology:
    """On all ranks. For a weight that is cut into slices, `indices` says which each of them has."""
    by_slice: list[list[int]] = [[] for _ in range(max(indices, default=0) + 1)]
    for rank, index in zip(everyone.ranks, indices or itertools.repeat(0)):
        by_slice[index].append(rank)
    starts = range(0, len(by_slice[0]), shard_size)
    copies = [[ranks[start : start + shard_size] for ranks in by_slice] for start in starts]
    team_among = functools.partial(_team_among, everyone, device, roll_call)
    copy = team_among([sorted(itertools.chain(*rows)) for rows in copies])
    rows = next(rows for rows in copies if copy.ranks[0] in itertools.chain(*rows))
    places = {rank: place for place, rank in enumerate(copy.ranks)}
    return Topology(
        device=device,
        everyone=everyone,
        data=data,
        holders=team_among(by_slice),
        shard=team_among([row for rows in copies for row in rows]),
        replicas=team_among([ranks[first::shard_size] for ranks in by_slice for first in range(shard_size)]),
        copy=copy,
        rows=tuple(tuple(places[rank] for rank in row) for row in rows) if indices else (),
        roll_call=roll_call,
        watchdog=roll_call.connection.watchdog,
    )


def _team_among(everyone: Team, device: torch.device, roll_call: RollCall, parts: Sequence[Sequence[int]]) -> Team:
    """The one of these equally large parts that has this rank."""
    if len(parts) == 1:
        return everyone
    if len(parts[0]) == 1:
        return Team.of(None)
    made: dict[Any, Team] = roll_call.connection.shared("splits", dict)
    key = tuple(sorted(map(tuple, parts)))
    if key not in made:
        name = roll_call.from_first("ShardedModel()", f"anyshard-{uuid.uuid4().hex}")
        made[key] = Team.of(groups.split(everyone.group, key, device, name))
        roll_call.connection.watchdog.cover(made[key].group)
    return made[key]
