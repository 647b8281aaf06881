"""The least that a sharded step can do, to show what any checks must fit into. It is no way to train.

It suits only a `Sequential` of equal layers on CPU ranks, whose weights all train and are never looked at. Its
collectives are anyshard's, in the same groups and order, with no backend. The optimizer gets one flat shard per group.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from anyshard.plan.neighbours import group_neighbours
from anyshard.versions import gloo


class _Group:
    def __init__(self, layers: Sequence[nn.Module]) -> None:
        self.layers, self._weights = layers, [each for layer in layers for each in layer.parameters()]
        self._flat = nn.utils.parameters_to_vector(self._weights).detach()
        nn.utils.vector_to_parameters(self._flat, self._weights)
        self.shard = nn.Parameter(self._flat.view(dist.get_world_size(), -1)[dist.get_rank()].clone())
        self._gathering: list[Any] = []
        self._reducing: list[Any] = []
        self.free()

    def free(self) -> None:
        self._flat.untyped_storage().resize_(0)

    def start_gather(self) -> None:
        if not self._flat.untyped_storage().size():
            self._flat.untyped_storage().resize_(self._flat.nbytes)
            _, self._gathering = gloo.start(lambda: gloo.all_gather(self._flat, self.shard, dist.group.WORLD))

    def gather(self) -> None:
        self.start_gather()
        transfers, self._gathering = self._gathering, []
        gloo.finish(transfers)

    def start_reduction(self) -> None:
        whole = torch.cat([each.grad.flatten() for each in self._weights])
        for each in self._weights:
            each.grad = None
        part = self.shard.grad = torch.empty_like(self.shard)
        _, self._reducing = gloo.start(lambda: gloo.reduce_scatter(part, whole, dist.ReduceOp.AVG, dist.group.WORLD))
        self.free()

    def finish_reduction(self) -> None:
        transfers, self._reducing = self._reducing, []
        gloo.finish(transfers)


class Bare(nn.Module):
    def __init__(self, module: nn.Sequential) -> None:
        super().__init__()
        sizes = {layer: sum(each.nbytes for each in layer.parameters()) for layer in module}
        groups = list(group_neighbours(module, sizes, dist.get_world_size())) or [[layer] for layer in module]
        self._groups = [_Group(layers) for layers in groups]
        self.shards = nn.ParameterList(group.shard for group in self._groups)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for index, group in enumerate(self._groups):
            group.gather()
            following = self._groups[index + 1 : index + 2]
            for each in following:
                each.start_gather()
            for layer in group.layers:
                x = layer(x)
            x.register_hook(functools.partial(self._before_backward, index))
            if following:
                group.free()
        return x

    def _before_backward(self, index: int, _: torch.Tensor) -> None:
        if index + 1 == len(self._groups):
            torch.autograd.Variable._execution_engine.queue_callback(self._after_backward)
        else:
            self._reduce(index + 1)
        self._groups[index].gather()
        if index:
            self._groups[index - 1].start_gather()

    def _reduce(self, index: int) -> None:
        for later in self._groups[index + 1 : index + 2]:
            later.finish_reduction()
        self._groups[index].start_reduction()

    def _after_backward(self) -> None:
        self._reduce(0)
        self._groups[0].finish_reduction()

    def clip(self, most: float) -> None:
        gradients = [each.grad for each in self.shards]
        squares = sum(each.dot(each) for each in gradients)
        dist.all_reduce(squares)
        torch._foreach_mul_(gradients, (most / (squares.sqrt() + 1e-6)).clamp(max=1))
