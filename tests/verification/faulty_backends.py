"""Backends of another package, which run on FSDP1 and each get one thing wrong."""

import os

import torch.distributed as dist

from anyshard.backends.fsdp1 import Fsdp1


class _Faulty(Fsdp1):
    def hold(self, flat, spec):
        holder, steps, length = super().hold(flat, spec), iter(range(100)), flat.numel()
        reduce = holder.reduce
        # The shortest tensor is that of the rehearsal.
        if length > 2 * dist.get_world_size():
            holder.reduce = lambda *args, **kwargs: self.spoil(reduce(*args, **kwargs), next(steps))
        return holder


class Doubling(_Faulty):
    name = "doubling"

    def spoil(self, gradient, step):
        return gradient * 2


class Slipping(_Faulty):
    name = "slipping"

    def spoil(self, gradient, step):
        """Once, on one rank, in small units only."""
        return gradient * 1.01 if (step, dist.get_rank()) == (1, 1) and gradient.numel() < 8 else gradient


class Dying(_Faulty):
    name = "dying"

    def spoil(self, gradient, step):
        return os._exit(7) if step == 1 and dist.get_rank() == 1 else gradient
