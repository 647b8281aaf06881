"""Which ranks take part, and who shards with whom."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import math
import os
import socket
import uuid
import warnings
from collections.abc import Iterator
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
from anyshard.versions import gloo, groups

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

    def all_gather(self, part: torch.Tensor) -> torch.Tensor:
        """The ranks' parts, joined along the first dimension. They travel as bytes."""
        whole = part.new_empty((self.size * len(part), *part.shape[1:]) if part.dim() else (self.size,))
        LOG.debug("all-gather over %d ranks: %d bytes", self.size, whole.numel() * whole.element_size())
        with self.explaining("gather a tensor"):
            gather = dist.all_gather_into_tensor if part.is_cuda else gloo.all_gather
            gather(whole.view(-1).view(torch.uint8), part.reshape(-1).view(torch.uint8), group=self.group)
        return whole

    def reduce_scatter(self, flat: torch.Tensor) -> torch.Tensor:
        """This rank's range of the sum."""
        part = flat.new_empty(len(flat) // self.size)
        with self.explaining("reduce a tensor"):
            (dist.reduce_scatter_tensor if flat.is_cuda else gloo.reduce_scatter)(part, flat, group=self.group)
        return part

    @contextlib.contextmanager
    def explaining(self, action: str) -> Iterator[None]:
        try:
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
    """`everyone` trains one model; `shard` holds one copy of it; `replicas` hold the same range."""

    device: torch.device
    everyone: Team
    shard: Team
    replicas: Team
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
            f"mesh={mesh!r} must be one axis of a device mesh, such as mesh['dp']. "
            "For hybrid sharding on that axis add strategy='hybrid' and shard_size."
        )
    return Team.of(groups.group_of_mesh(mesh))


def roll_call_of(team: Team, config: ShardConfig, call: str = "ShardedModel()") -> RollCall:
    """By default it gives up before the group's collectives do, since NCCL then ends the job without saying why."""
    patience = _OF_THE_GROUPS_TIMEOUT * groups.timeout_of(team.group).total_seconds()
    timeout = min(config.timeout, patience) if config.timeout == ShardConfig.timeout else config.timeout
    return RollCall(connection_of(team.group, team.ranks, team.rank, call, timeout), timeout)


def find_shard_size(config: ShardConfig, team: Team, roll_call: RollCall) -> int:
    if config.strategy != "hybrid":
        return 1 if config.strategy == "none" else team.size
    if config.shard_size is not None:
        if team.size % config.shard_size:
            sizes = [size for size in range(1, team.size + 1) if team.size % size == 0]
            raise ShardingError(
                f"shard_size={config.shard_size} does not divide {team.size} ranks. Use one of {sizes}."
            )
        return config.shard_size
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


def arrange(team: Team, shard_size: int, device: torch.device, roll_call: RollCall) -> Topology:
    alone = Team.of(None)
    watchdog = roll_call.connection.watchdog
    if shard_size == team.size:
        return Topology(device, team, team, alone, roll_call, watchdog)
    if shard_size == 1:
        return Topology(device, team, alone, team, roll_call, watchdog)
    splits: dict[int, tuple[Any, Any]] = roll_call.connection.shared("splits", dict)
    if shard_size not in splits:
        rows = [team.ranks[start : start + shard_size] for start in range(0, team.size, shard_size)]
        name = roll_call.from_first("ShardedModel()", f"anyshard-{uuid.uuid4().hex}")
        splits[shard_size] = (
            groups.split(team.group, rows, device, f"{name}-shard"),
            groups.split(team.group, list(zip(*rows)), device, f"{name}-replicas"),
        )
    shard, replicas = splits[shard_size]
    watchdog.cover(shard)
    watchdog.cover(replicas)
    return Topology(device, team, Team.of(shard), Team.of(replicas), roll_call, watchdog)
