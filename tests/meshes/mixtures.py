"""Mixtures whose experts are plain modules on some of the ranks."""

import torch
import torch.distributed as dist
from torch import nn

from parity import WIDTH, Block, seeded, vector_loss
from ranks import device, rank, world


def own_group(parts):
    """Every rank makes every group."""
    return next(group for ranks, group in [(each, dist.new_group(each)) for each in parts] if rank() in ranks)


def groups_of(size):
    return [list(range(first, world(), world() // size)) for first in range(world() // size)]


class Mixture(nn.Module):
    """A batch passes all experts that it is given, between shared blocks."""

    def __init__(self, experts, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.experts, self.last = Block(), nn.ModuleDict(), nn.Linear(WIDTH, WIDTH)
        self.experts.update({str(each): seeded(lambda: Block(3 + each), 10 * seed + each + 1) for each in experts})  # noqa: B023
        self.used = list(self.experts)
        self.to(device())

    def forward(self, x):
        x = self.first(x)
        for name in self.used:
            x = self.experts[name](x)
        return self.last(x)


def plain_backward(plain, experts_of, step):
    """The mean loss of all ranks' batches, each through its rank's experts."""
    for index in range(world()):
        plain.used = [str(each) for each in experts_of(index)]
        (vector_loss(plain, step, index) / world()).backward()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        vector_loss(model, step, rank()).backward()
        optimizer.step()


def weights_of(model):
    wholes = {name: getattr(each, "full_tensor", each.detach)() for name, each in model.state_dict().items()}
    return {name: torch.tensor(each.tolist()) for name, each in wholes.items()}


def assert_part_of(model, plain, tolerance=1e-5):
    expected = weights_of(plain)
    for name, value in weights_of(model).items():
        torch.testing.assert_close(value, expected[name], rtol=0, atol=tolerance, msg=name)
