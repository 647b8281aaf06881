"""The mean over the ranks that hold the same range. Under hybrid sharding this is what crosses hosts."""

from __future__ import annotations

import torch
import torch.distributed as dist

from anyshard.ranks.topology import Team
from anyshard.versions import gloo


class Replicas:
    def __init__(self, team: Team, device: torch.device, dtype: torch.dtype) -> None:
        self.team, self._device, self._dtype = team, device, dtype
        #: Set for a call. The gradient is then only added to `waiting`, which the next call without it takes along.
        self.waits = False
        self.waiting: torch.Tensor | None = None

    def average(self, gradient: torch.Tensor) -> torch.Tensor:
        if self.team.size == 1:
            return gradient
        gloo.catch_up()
        gradient = gradient.to(self._device, non_blocking=True).to(self._dtype)
        if self.waiting is not None:
            gradient, self.waiting = gradient.add_(self.waiting), None
        if self.waits:
            self.waiting = gradient
            return gradient
        # Either way it is divided first, so that an fp16 sum cannot overflow.
        if gradient.is_cuda and "nccl" in str(dist.get_backend(self.team.group)):
            return self.team.all_reduce(gradient, dist.ReduceOp.AVG)
        gradient.div_(self.team.size)
        return gradient if gloo.try_starting_sum(gradient, self.team.group) else self.team.all_reduce(gradient)
