"""Tensor and expert parallelism with collectives that the script writes itself."""

import collections
import copy
import functools

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard
from meshes.layers import AllToAll
from parity import assert_close, seeded
from ranks import device


def keep(x, group):
    return x


def add(x, group):
    dist.all_reduce(x := x.clone(memory_format=torch.contiguous_format), group=group)
    return x


def split(x, group):
    return x.chunk(group.size())[group.rank()].clone()


def gather(x, group):
    parts = [x.new_empty(x.shape) for _ in range(group.size())]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.cat(parts)


def scatter(x, group):
    return split(add(x, group), group)


class Exchange(torch.autograd.Function):
    """One of the above in forward, and another in backward."""

    @staticmethod
    def forward(ctx, x, group, there, back):
        ctx.back = functools.partial(back, group=group)
        return there(x, group).clone()

    @staticmethod
    def backward(ctx, gradient):
        return ctx.back(gradient), None, None, None


class ByHand(nn.Module):
    """A weight that is not cut, and then two that are. Without a group it is the plain model.

    `way` names the method that computes with this rank's slices.
    """

    group = None

    def __init__(self, way):
        super().__init__()
        self.way, self.stem = way, nn.Linear(4, 4)
        self.up, self.down = (nn.Parameter(torch.randn(2, 4, 4) / 2) for _ in range(2))

    def forward(self, x):
        x = self.stem(x if torch.is_tensor(x) else x["x"] if isinstance(x, collections.UserDict) else x.x)
        if self.group is None:
            return ((x @ self.up).tanh() @ self.down).sum(0)
        up, down = self.up.to_local()[0], self.down.to_local()[0]
        return getattr(self, self.way)(x, lambda x: (x @ up).tanh() @ down)

    def pass_on(self, x, there, back):
        return Exchange.apply(x, self.group, there, back)

    # Tensor parallelism: the ranks have one loss.
    def columns_and_rows(self, x, layer):
        return self.pass_on(layer(self.pass_on(x, keep, add)), add, keep)

    def in_place(self, x, layer):
        dist.all_reduce((y := layer(self.pass_on(x, keep, add))).detach(), group=self.group)
        return y

    def gathered_output(self, x, layer):
        return self.pass_on(layer(self.pass_on(x, keep, add))[None], gather, split).sum(0)

    def gathered_with_an_offset(self, x, layer):
        """As each rank's log-sum-exp of its own words."""
        return self.gathered_output(x, lambda x: layer(x) + 16) - 32

    def frozen_layer_last(self, x, layer):
        return self.pass_on(self.pass_on(self.columns_and_rows(x, layer), keep, add) / 2, add, keep)

    def other_group_first(self, x, layer):
        return Exchange.apply(self.columns_and_rows(x, layer), dist.group.WORLD, keep, self.use_the_group)

    @staticmethod
    def use_the_group(x, group):
        add(x, group)
        return x

    def by_sequence(self, x, layer):
        return self.pass_on(self.gathered_tokens(self.pass_on(x, split, gather), layer), gather, split)

    def recomputed(self, x, layer):
        return checkpoint(lambda x: self.frozen_layer_last(x, layer) * x.new_ones(4), x, use_reentrant=False)

    def split_for_experts(self, x, layer):
        y = self.all_to_all(self.pass_on(x, split, gather), layer)
        parts = list(gather(y.detach(), self.group).chunk(2))
        parts[self.group.rank()] = y
        return torch.cat(parts)

    # Experts: each rank has its own.
    def all_to_all(self, x, layer):
        add(x.detach(), self.group)  # as for the statistics of a router
        return AllToAll.apply(layer(AllToAll.apply(torch.stack([x, x]), self.group)), self.group).sum(0)

    def functional(self, x, layer):
        from torch.distributed._functional_collectives import all_to_all_single_autograd as send

        return send(layer(send(torch.stack([x, x]), None, None, self.group)), None, None, self.group).sum(0)

    def gathered_tokens(self, x, layer):
        return self.pass_on(layer(self.pass_on(x, gather, scatter)), scatter, gather)


class Case:
    """On two pairs of ranks. `only_cut` freezes the weight that is not cut."""

    def __init__(self, mesh, way, axes, only_cut=False, **options):
        from torch.distributed._tensor import Shard, distribute_tensor

        self.plain = seeded(lambda: ByHand(way)).to(device())
        self.plain.stem.requires_grad_(not only_cut)
        module = copy.deepcopy(self.plain)
        module.group = self.group = mesh["cut"].get_group()
        module.up, module.down = (
            nn.Parameter(distribute_tensor(each.data, mesh["cut"], [Shard(0)])) for each in (module.up, module.down)
        )
        data = {"mesh": mesh["dp"]} if axes == "dp" else {"process_group": dist.group.WORLD}
        self.model = anyshard.ShardedModel(module, **data, **options)

    def assert_right(self, loss, plain_losses):
        loss.backward()
        (sum(plain_losses) / len(plain_losses)).backward()
        for (name, ours), plain in zip(self.model.named_parameters(), self.plain.parameters()):
            if plain.requires_grad:
                assert_close(torch.tensor(ours.grad.tolist()), plain.grad.cpu(), 1e-5, name)


def batch(index):
    return seeded(lambda: torch.randn(6, 4), index).to(device())


def loss_on(model, index, noise=None):
    """`noise` seeds a dropout."""
    y = model(batch(index))
    return (y if noise is None else y * (batch(10 + noise) > 0)).square().mean()
