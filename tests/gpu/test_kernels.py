"""What the simulated GPU lacks, beside DDP: cuDNN, fused attention, Triton, graphs, and kernels that take time."""

import functools

import pytest
import torch
from torch import nn

import simulator
from parity import SHARDING_BACKENDS, generator_for, seeded
from ranks import device, on_ranks, rank
from under_ddp import ddp, sharding

pytestmark = [
    pytest.mark.core,
    pytest.mark.gpu,
    pytest.mark.skipif(simulator.is_active(), reason="it needs a real GPU"),
]


class Stack(nn.Module):
    """Its first weight has an odd size, so the next one is aligned only if we pad."""

    def __init__(self, make, depth=3):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(3))
        self.blocks = nn.ModuleList(make() for _ in range(depth))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x * self.scale.mean()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.gru = nn.LSTM(22, 11, 2, bidirectional=True), nn.GRU(22, 22)

    def forward(self, x):
        self.lstm.flatten_parameters()
        return x + self.gru(self.lstm(x)[0])[0]


def convolution():
    layers = nn.Sequential(nn.Conv2d(5, 16, 3, padding=1), nn.SyncBatchNorm(16), nn.GELU(), nn.Conv2d(16, 5, 1))
    return layers.to(memory_format=torch.channels_last)


def attention(width=64):
    return nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1, momentum=0.5)


def changes(wrap, make, shape, optimizer=sgd, autocast=None, compiler=None, steps=3):
    """Of each weight, after steps in which the host never waits."""
    module = seeded(lambda: Stack(make))
    before = {name: weight.detach().clone() for name, weight in module.named_parameters()}
    model = wrap(module)
    optimizer, forward = optimizer(model.parameters()), compiler(model) if compiler else model
    # The first step overflows.
    scaler = torch.amp.GradScaler(init_scale=2.0**40, backoff_factor=2.0**-30, enabled=autocast == torch.float16)
    for batch in [torch.randn(shape, generator=generator_for(step, rank())).to(device()) for step in range(steps)]:
        with torch.autocast(device().type, autocast, enabled=autocast is not None):
            loss = (forward(batch) - batch.roll(1, -1)).float().square().mean()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
    after = model.module.state_dict()
    return torch.cat([(after[name].cpu() - weight).flatten() for name, weight in before.items()])


def assert_as_ddp(tolerance, *job, options=({},), backends=SHARDING_BACKENDS, **loop):
    expected = changes(ddp, *job, **loop)
    assert expected.norm() > 0
    for backend in backends:
        for given in options:
            error = (changes(sharding(backend, **given), *job, **loop) - expected).norm() / expected.norm()
            assert error < tolerance, f"{backend}, {given}: {error:.1e}"


@on_ranks(2)
def test_cudnn():
    assert_as_ddp(1e-3, Recurrent, (6, 4, 22))
    assert_as_ddp(1e-3, convolution, (4, 5, 8, 8))


@on_ranks(2)
def test_fused_attention_under_autocast():
    assert_as_ddp(2e-2, attention, (4, 32, 64), autocast=torch.bfloat16)
    assert_as_ddp(5e-3, attention, (4, 32, 64), autocast=torch.float16)


@on_ranks(2)
def test_fused_and_capturable_optimizers_skip_an_overflow():
    for given in ({"fused": True}, {"capturable": True}):
        # A large eps keeps the scale of the gradients in view.
        def adam(parameters, given=given):
            return torch.optim.AdamW(parameters, lr=0.1, eps=1.0, **given)

        assert_as_ddp(5e-3, attention, (4, 32, 64), adam, autocast=torch.float16)


@on_ranks(2)
def test_units_that_take_longer_than_the_host():
    options = ({}, {"offload": True}, {"memory_budget": "1GiB"})
    assert_as_ddp(1e-3, lambda: attention(768), (16, 512, 768), options=options)


@on_ranks(2)
def test_inductor():
    job = (attention, (4, 32, 64))
    assert_as_ddp(1e-3, *job, options=({"compile": True},))
    assert_as_ddp(1e-3, *job, compiler=torch.compile, backends=["auto"])


@on_ranks(2)
def test_inductors_graphs():
    job, graphs = (attention, (4, 32, 64)), functools.partial(torch.compile, mode="reduce-overhead")
    expected = changes(ddp, *job, steps=5)
    assert (changes(sharding("auto"), *job, compiler=graphs, steps=5) - expected).norm() < 1e-3 * expected.norm()
