"""Frozen, odd and unused parameters."""

import pytest
import torch
from torch import nn

import simulator
from anyshard import ShardedModel
from anyshard.tensors.tensor import storage_behind
from parity import (
    WIDTH,
    Block,
    Net,
    assert_same_gradients,
    backward_both,
    gathered_bytes,
    pair,
    sgd,
    token_loss,
    train_both,
    vector_loss,
    vectors,
)
from ranks import on_ranks, rank


def with_frozen(*names):
    model = Net()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(names))
    return model


@pytest.mark.parametrize("frozen", ["shard", "replicate"])
@on_ranks(3)
def test_frozen_parts_stay_bit_identical(backend, frozen):
    names = ("embed", "blocks.0", "blocks.1.up.weight", "blocks.2")
    model, plain = pair(lambda: with_frozen(*names), backend=backend, frozen=frozen, strategy="grad_op")
    loss = token_loss(model, 0, rank())
    assert gathered_bytes(model) == sum(4 * b.length for b in model.plan.buckets() if b.trainable and b.shard_size > 1)
    del loss
    train_both(model, plain)
    state = model.state_dict()
    assert all(torch.equal(state[name], p) for name, p in plain.named_parameters() if name.startswith(names))
    assert model._sharded.params[0].is_split != (frozen == "replicate" or backend == "ddp")


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(64, 64).requires_grad_(False)
        self.down, self.up = nn.Linear(64, 2, bias=False), nn.Linear(2, 64, bias=False)

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


@on_ranks(2)
def test_gradient_memory_follows_the_adapter(sharding_backend):
    model, plain = pair(lambda: nn.Sequential(Lora(), Lora()), backend=sharding_backend)
    optimizer = model.optimizer(torch.optim.AdamW)
    backward_both(model, plain, loss=lambda each, step, index: each(vectors(step, index, (3, 64))).square().mean())
    assert_same_gradients(model, plain)
    optimizer.step()
    gradients = [param.local.grad.storage() for param in model._sharded.params if param.trainable]
    assert sum({storage.data_ptr(): storage.size() for storage in gradients}.values()) == 256
    assert sum(storage_behind(state["exp_avg"]).part.numel() for state in optimizer.state.values()) == 256


@on_ranks(2)
def test_requires_grad_changes_between_steps(backend, kind):
    model, plain = pair(lambda: with_frozen("blocks.0", "blocks.1.up"), backend=backend, parameters=kind)
    optimizers = sgd(model), sgd(plain)
    for step, frozen in enumerate([("blocks.0", "blocks.1.up"), ("blocks.2", "embed"), (), ("blocks.1.norm.bias",)]):
        for each in (model, plain):
            for name, parameter in each.named_parameters():
                parameter.requires_grad_(not name.startswith(frozen))
        train_both(model, plain, steps=[step], optimizers=optimizers)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature, self.tiny = nn.Parameter(torch.tensor(1.5)), nn.Parameter(torch.randn(1))
        self.empty = nn.Parameter(torch.randn(0, 3), requires_grad=False)
        self.conv = nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.codes = nn.Parameter(torch.randint(-128, 127, (3, WIDTH), dtype=torch.int8), requires_grad=False)
        self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
        self.low = nn.Parameter(torch.randn(WIDTH).bfloat16(), requires_grad=False)
        self.wide = nn.Parameter(torch.randn(WIDTH, dtype=torch.float64))
        self.phase = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex64))
        self.sparse = nn.Embedding(3, WIDTH)

    def forward(self, x):
        image = self.conv(x.reshape(1, 2, 2, WIDTH).contiguous(memory_format=torch.channels_last))
        x = x[:, self.order] * self.temperature + self.tiny * image.mean() + self.codes.float().mean(0) / 100
        return (x * self.low.float() + self.wide.float() + (x * self.phase).imag + self.sparse.weight[1]).tanh()


@pytest.mark.core
@on_ranks(3)
def test_scalar_tiny_channels_last_and_mixed_dtypes(backend, tmp_path, kind):
    model, plain = pair(lambda: nn.Sequential(Odd(), Odd()), backend=backend, parameters=kind)
    assert [p.ndim for p in model.parameters()] == [p.ndim for p in plain.parameters()]
    optimizers = sgd(model), sgd(plain)
    train_both(model, plain, vector_loss, optimizers=optimizers)
    model.save(tmp_path, optimizer=optimizers[0])
    resumed = ShardedModel(nn.Sequential(Odd(), Odd()), backend=backend, units=[], parameters=kind)
    optimizers = sgd(resumed), optimizers[1]
    resumed.load(tmp_path, optimizer=optimizers[0])
    train_both(resumed, plain, vector_loss, steps=[2], optimizers=optimizers)


@pytest.mark.xfail(simulator.is_active(), reason="the simulated GPU has no sparse tensors")
@on_ranks(2)
def test_sparse_gradients(sharding_backend):
    def make():
        model = Net()
        model.embed = nn.Embedding(11, WIDTH, sparse=True)
        return model

    model, plain = pair(make, backend=sharding_backend)
    backward_both(model, plain)
    assert_same_gradients(model, plain)


@on_ranks(3)
def test_whole_parameters_can_be_used_outside_the_model(backend, kind):
    def make():
        model = Net()
        model.temperature = nn.Parameter(torch.tensor(0.5))
        return model

    def loss(each, step, index):
        return token_loss(each, step, index) * each.temperature.exp() + each.head.bias[index] * each.head.bias.norm()

    model, plain = pair(make, backend=backend, exclude=["head.bias"], parameters=kind)
    assert model.head.bias.shape == plain.head.bias.shape
    train_both(model, plain, loss)


class Heads(nn.Module):
    def __init__(self, sizes):
        super().__init__()
        self.trunk, self.branch = Block(), Block()
        self.heads = nn.ModuleList(nn.Linear(WIDTH, size) for size in sizes)

    def forward(self, x, head=0, takes_branch=True):
        x = self.trunk(x)
        return self.heads[head](self.branch(x) if takes_branch else x).square().mean()


@pytest.mark.parametrize("sizes", [(3, 3, 3), (2, 5, 4)])
@on_ranks(2)
def test_ranks_use_different_parameters_and_units(backend, sizes, kind):
    model, plain = pair(
        lambda: Heads(sizes), backend=backend, units=[Block], find_unused_parameters=True, parameters=kind
    )
    train_both(model, plain, lambda each, step, index: each(vectors(step, index), index, step == index), steps=range(3))


@on_ranks(3)
def test_ranks_run_units_in_different_orders(sharding_backend):
    class Routed(Net):
        def forward(self, x, route):
            for index in route:
                x = self.blocks[index](x)
            return self.head(x).square().mean()

    routes = [(0, 1, 2), (2, 1), (1, 1, 0), ()]
    model, plain = pair(Routed, backend=sharding_backend, find_unused_parameters=True)
    train_both(model, plain, lambda each, step, index: each(vectors(step, index), routes[(step + index) % 4]))


@pytest.mark.parametrize("finds", [False, True])
@on_ranks(2)
def test_a_unit_skipped_in_the_last_micro_batch(sharding_backend, finds):
    model, plain = pair(lambda: Heads([3]), backend=sharding_backend, units=[Block], find_unused_parameters=finds)
    for _ in range(2):
        with model.no_sync():
            backward_both(model, plain, 0, lambda each, step, index: each(vectors(step, index)))
        backward_both(model, plain, 1, lambda each, step, index: each(vectors(step, index), takes_branch=False))
        assert_same_gradients(model, plain)
