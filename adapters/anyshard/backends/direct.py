"""A flat tensor on torch's collectives themselves, for two reductions that no backend has.

One needs no gathered weights, as an embedding's. The other is among the ranks that get different batches, under
tensor parallelism.
"""

from __future__ import annotations

import torch

from anyshard.backends.protocol import Holder, HolderSpec
from anyshard.backends.replicas import Replicas
from anyshard.backends.wrapping import beside, can_reduce_in_place
from anyshard.ranks.topology import Team
from anyshard.versions import groups
from anyshard.versions.storages import storage_of


def own_range(flat: torch.Tensor, spec: HolderSpec) -> torch.Tensor:
    team = spec.topology.shard
    shard = flat.chunk(team.size)[team.rank].clone()
    return shard.cpu().pin_memory() if spec.offload and flat.is_cuda else shard


def scatter_mean(gradient: torch.Tensor, spec: HolderSpec, senders: Team) -> torch.Tensor:
    """Each of the `senders` gets its range of their mean. They are some or all of the shard group."""
    team = spec.topology.shard
    rows = gradient.to(spec.reduce_dtype).view(team.size, -1)
    places = None if senders is team else [team.ranks.index(rank) for rank in senders.ranks]
    return senders.scatter_mean(rows, places)


class DirectHolder(Holder):
    gathers_in_place = takes_wide_gradients = can_keep = reduces_ungathered = True

    def __init__(self, flat: torch.Tensor, spec: HolderSpec, senders: Team) -> None:
        self.spec, self._senders, self.shard = spec, senders, own_range(flat, spec)
        self.replicas: Replicas = spec.among(spec.topology.replicas)
        self.frees_lazily = flat.is_cuda and groups.nccl_records_streams()
        self.reduces_in_place = can_reduce_in_place(flat.dtype, spec)
        self._whole = torch.empty_like(flat, dtype=spec.compute_dtype)
        self._storage, self._nbytes = storage_of(self._whole), len(flat) * self._whole.element_size()
        self.free()

    def gather(self) -> torch.Tensor:
        team = self.spec.topology.shard
        if not self._storage.nbytes():
            self._storage.resize_(self._nbytes)
        own = self._whole.data.chunk(team.size)[team.rank]
        team.all_gather(own.copy_(self.shard.to(own.device, non_blocking=True)), self._whole.data)
        return self._whole

    def free(self) -> None:
        if not self.keeps_memory:
            self._storage.resize_(0)

    def reduce(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        self.free()
        return self.reduce_and_keep(gradients)

    def reduce_and_keep(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        return beside(self.shard, self.replicas.average(scatter_mean(gradients.pop(), self.spec, self._senders)))
