"""A model with attention, an MLP and experts, and the ways to spread it over four ranks. Plain, it is the yardstick."""

import dataclasses

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from anyshard.versions.subclasses import is_dtensor
from parity import TORCH, assert_close, generator_for, seeded
from ranks import device, rank

if TORCH >= (2, 4):
    from torch.distributed._tensor import DTensor, Replicate, Shard, distribute_tensor
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, SequenceParallel, parallelize_module

WIDTH, HIDDEN, EXPERTS, LENGTH, VOCABULARY = 6, 10, 4, 4, 11


class AllToAll(torch.autograd.Function):
    """Along the first dimension."""

    @staticmethod
    def forward(ctx, x, group):
        ctx.group, received = group, torch.empty_like(x, memory_format=torch.contiguous_format)
        dist.all_to_all_single(received, x.contiguous(), group=group)
        return received

    @staticmethod
    def backward(ctx, gradient):
        return AllToAll.apply(gradient, ctx.group), None


class Attention(nn.Module):
    """Two heads. With a `group`, each of its two ranks has half of the sequence, and attends with one head."""

    group = None

    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        heads = self.project(x).unflatten(-1, (2, -1)).movedim(2, 0)
        if self.group is not None:
            heads = torch.cat(AllToAll.apply(heads, self.group).unbind(), 1)[None]
        heads = (heads @ heads.mT).softmax(-1) @ heads
        if self.group is not None:
            heads = AllToAll.apply(torch.stack(heads[0].chunk(2, 1)), self.group)
        return heads.movedim(0, 2).flatten(2)


class Mlp(nn.Module):
    def __init__(self, width=WIDTH, hidden=HIDDEN):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden), nn.Linear(hidden, width)

    def spread(self, mesh):
        parallelize_module(self, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})

    def forward(self, x):
        return self.down(self.up(x).tanh())


class Experts(nn.Module):
    """Each gets every token, scaled by its gate. With a `group`, the tokens travel to the experts' ranks."""

    group = None

    def __init__(self, width=WIDTH, count=EXPERTS):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(count, width, width) / width**0.5)
        self.bias = nn.Parameter(0.1 * torch.randn(count, 1, width))

    def spread(self, mesh):
        self.group = mesh.get_group()
        for name, each in list(self.named_parameters()):
            setattr(self, name, nn.Parameter(distribute_tensor(each.data, mesh, [Shard(0)]), each.requires_grad))

    def forward(self, x):
        weight, bias = (each.to_local() if is_dtensor(each) else each for each in (self.weight, self.bias))
        if self.group is None:
            return (x @ weight + bias).tanh()
        arrived = AllToAll.apply(x.unflatten(0, (self.group.size(), -1)), self.group)
        return AllToAll.apply((arrived @ weight + bias).tanh(), self.group).flatten(0, 1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.norm, self.mlp = Attention(), nn.LayerNorm(WIDTH), Mlp()
        self.router, self.experts = nn.Linear(WIDTH, EXPERTS), Experts()

    def forward(self, x):
        x = x + self.attention(x)
        x = x + self.mlp(self.norm(x))
        tokens = x.flatten(0, 1)
        return x + self.experts(self.router(tokens).softmax(-1).T[..., None] * tokens).sum(0).view_as(x)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.register_buffer("shift", torch.randn(VOCABULARY))

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks:
            x = block(x)
        return self.head(x).float() + self.shift


def mesh_of(**sizes):
    return init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def spread_experts(module, mesh):
    for block in module.blocks:
        block.experts.spread(mesh)


def split_mlps(module, mesh, with_norms=False):
    """The head's 11 rows do not divide evenly."""
    for block in module.blocks:
        block.mlp.spread(mesh)
        if with_norms:  # a rank normalises its part of the sequence, and so has a part of the norm's gradient
            block.norm.register_forward_pre_hook(lambda _, args: _by_sequence(args[0], mesh))
            parallelize_module(block.norm, mesh, SequenceParallel())
    parallelize_module(module.head, mesh, ColwiseParallel(output_layouts=Replicate()))


def _by_sequence(x, mesh):
    return DTensor.from_local(x, mesh, [Replicate()], run_check=False).redistribute(mesh, [Shard(1)])


@dataclasses.dataclass
class Layout:
    #: The ranks that get different tokens, and the number of whole batches among them.
    data: object
    batches: int
    #: This rank's batch, and its part of each sequence.
    index: int
    positions: slice = dataclasses.field(default_factory=lambda: slice(None))


def spread(module, name):
    """Changes the module in place."""
    world = mesh_of(world=4) if TORCH >= (2, 4) else None
    if name == "data":
        return Layout(world, 4, rank())
    if name == "sequence":
        group = [dist.new_group([0, 1]), dist.new_group([2, 3])][rank() // 2]
        for block in module.blocks:
            block.attention.group = group
        return Layout(world, 2, rank() // 2, slice(rank() % 2 * LENGTH // 2, (1 + rank() % 2) * LENGTH // 2))
    if name in ("experts", "one expert each"):
        spread_experts(module, mesh_of(dp=2, ep=2)["ep"] if name == "experts" else world)
        return Layout(world, 4, rank())
    mesh = mesh_of(dp=1, tp=4) if name == "only tensor" else mesh_of(dp=2, tp=2)
    if name == "only tensor":
        parallelize_module(module.head, mesh["tp"], ColwiseParallel(output_layouts=Replicate()))
    else:
        split_mlps(module, mesh["tp"], with_norms=name == "tensor with norms")
    if name == "tensor and experts":
        spread_experts(module, mesh["dp"])
    return Layout(mesh["dp"], mesh["dp"].size(), mesh["dp"].get_local_rank())


NEEDS_DTENSORS = pytest.mark.skipif(TORCH < (2, 4), reason="sharding a DTensor needs torch 2.4")
LAYOUTS = ["sequence", "experts", "one expert each", "tensor", "tensor with norms", "only tensor", "tensor and experts"]


def cases(layouts, core=()):
    marks = {each: [NEEDS_DTENSORS] * (each != "sequence") + [pytest.mark.core] * (each in core) for each in layouts}
    return pytest.mark.parametrize("layout", [pytest.param(each, marks=marks[each]) for each in layouts])


def loss_of(model, step, index, positions=slice(None)):
    batch = torch.randint(VOCABULARY, (3, LENGTH), generator=generator_for(step, index)).to(device())
    return nn.functional.cross_entropy(model(batch[:, positions]).flatten(0, 1), batch.roll(1)[:, positions].flatten())


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5, weight_decay=0.01)


class Pair:
    """The spread and sharded model, and the plain one on all batches."""

    def __init__(self, layout, optimizer=sgd, seed=0, wrap=anyshard.ShardedModel, **options):
        module, self.plain = (seeded(Net, seed).to(device()) for _ in range(2))
        self.layout = spread(module, layout)
        self.model, self.steps = wrap(module, mesh=self.layout.data, **options), 0
        self.optimizer, self.plain_optimizer = optimizer(self.model.parameters()), optimizer(self.plain.parameters())

    def loss(self):
        return loss_of(self.model, self.steps, self.layout.index, self.layout.positions)

    def plain_loss(self):
        return sum(loss_of(self.plain, self.steps, index) for index in range(self.layout.batches)) / self.layout.batches

    def backward(self, penalty=lambda module: 0):
        (self.loss() + penalty(self.model)).backward()
        (self.plain_loss() + penalty(self.plain)).backward()
        self.steps += 1

    def step(self):
        for optimizer in self.optimizer, self.plain_optimizer:
            optimizer.step()
            optimizer.zero_grad()

    def train(self, steps=2):
        for _ in range(steps):
            self.backward()
            self.step()

    def assert_same(self, read=lambda parameter: parameter, tolerance=1e-5):
        for (name, ours), plain in zip(self.model.named_parameters(), self.plain.parameters()):
            assert_close(torch.tensor(read(ours).tolist()), read(plain).detach(), tolerance, name)

    def assert_same_gradients(self, tolerance=1e-5):
        self.assert_same(lambda parameter: parameter.grad, tolerance)
