"""One weight with FSDP2's gather hooks, in whole rows. Its class says what is sent, so no backend can hold it."""

from __future__ import annotations

import math
from typing import Any

import torch

from anyshard.backends.direct import own_range, scatter_mean
from anyshard.backends.protocol import Holder, HolderSpec
from anyshard.backends.replicas import Replicas
from anyshard.backends.wrapping import beside
from anyshard.versions import fsdp2


class HookedHolder(Holder):
    takes_wide_gradients = True

    def __init__(self, flat: torch.Tensor, spec: HolderSpec, hooks: Any) -> None:
        self.spec, self._hooks, self._team = spec, hooks, spec.topology.shard
        self.replicas: Replicas = spec.among(spec.topology.replicas)
        self._mesh = fsdp2.mesh_of(self._team.group, flat.device)
        self.shard = own_range(flat, spec)
        #: The weight as the hooks make it, and the tensors that hold it. Each gather makes new ones.
        self.whole: torch.Tensor | None = None
        self.memory: list[torch.Tensor] = []
        #: It stands for the weight in autograd's graph, and is never read.
        self.blank = flat.new_full((), math.nan, dtype=spec.compute_dtype).expand(len(flat))

    def gather(self) -> torch.Tensor:
        spec, shape = self.spec, self._hooks.shape
        rows = self._hooks.wrap(self.shard.to(spec.topology.device, non_blocking=True).view(-1, *shape[1:]))
        parts, metadata = self._hooks.before_gather(rows, self._mesh, (spec.compute_dtype, spec.reduce_dtype))
        gathered = tuple(map(self._team.all_gather, parts))
        whole, inner = rows.fsdp_post_all_gather(gathered, metadata, spec.compute_dtype)
        if whole.shape != shape:  # the last ranks have rows of padding
            whole = torch.as_strided(whole, shape, torch.empty(shape, device="meta").stride(), 0)
        self.whole, self.memory = whole, [*gathered, *inner]
        return self.blank

    def free(self) -> None:
        self.whole, self.memory = None, []

    def reduce(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        self.free()
        return beside(self.shard, self.replicas.average(scatter_mean(gradients.pop(), self.spec, self._team)))
