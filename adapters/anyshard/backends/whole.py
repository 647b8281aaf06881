"""A flat tensor that every rank holds whole: nothing to gather, and gradients are averaged."""

from __future__ import annotations

import torch

from anyshard.backends.protocol import Holder, HolderSpec
from anyshard.backends.replicas import Replicas
from anyshard.backends.wrapping import beside, can_reduce_in_place
from anyshard.versions.storages import storage_of


class WholeHolder(Holder):
    takes_wide_gradients = True
    replicas: Replicas

    def __init__(self, flat: torch.Tensor, spec: HolderSpec) -> None:
        self.spec, self.replicas = spec, spec.among(spec.topology.holders)
        self.reduces_in_place = can_reduce_in_place(flat.dtype, spec)
        offloads = spec.offload and flat.is_cuda
        self.shard = flat.cpu().pin_memory() if offloads else flat
        self._copy: torch.Tensor | None = None
        if offloads or spec.compute_dtype != flat.dtype:
            self.gather_into_copy()

    def gather_into_copy(self) -> None:
        """Before the first gather."""
        self._copy = torch.empty_like(self.shard, dtype=self.spec.compute_dtype, device=self.spec.topology.device)
        self.free()

    def gather(self) -> torch.Tensor:
        if self._copy is None:
            return self.shard
        if not self.keeps_memory:
            storage_of(self._copy).resize_(self._copy.numel() * self._copy.element_size())
        return self._copy.copy_(self.shard.to(self._copy.device, non_blocking=True))

    def free(self) -> None:
        if self._copy is not None and not self.keeps_memory:
            storage_of(self._copy).resize_(0)

    def reduce(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        self.free()
        return beside(self.shard, self.replicas.average(gradients.pop()))
