"""Offloaded weights are copied to the GPU while the host runs on. Nothing may write them meanwhile."""

import pytest
import torch
from torch import nn

import simulator
from anyshard import ShardedModel
from parity import TORCH, WIDTH, Block, assert_same_gradients, assert_same_weights, pair, sgd, vector_loss
from ranks import device, on_ranks, rank, world

pytestmark = pytest.mark.gpu


class Stack(nn.Sequential):
    def __init__(self):
        super().__init__(Block(), Block(), Block())

    def train_step(self, optimizer):
        self(ones()).sum().backward()
        with torch.no_grad():
            self(ones())
        optimizer.step()


def ones():
    """Made on the device, since a copy from the host would wait."""
    return torch.ones(2, WIDTH, device=device())


def offloaded(backend, **options):
    return ShardedModel(Stack(), backend=backend, units=[Block], offload=True, **options)


WRITES = {
    "update_ema": lambda model, other, optimizer, kept: model.update_ema(other, 0.9),
    "step": lambda model, other, optimizer, kept: optimizer.step(),
    "kept aliases": lambda model, other, optimizer, kept: [alias.mul_(0.5) for alias in kept],
    "step within a method": lambda model, other, optimizer, kept: model.train_step(optimizer),
}


@pytest.mark.simulated
@pytest.mark.parametrize("strategy", ["full", "none"])
@on_ranks(2)
def test_weights_may_be_written_after_a_forward(sharding_backend, strategy):
    model, other = offloaded(sharding_backend, strategy=strategy), offloaded(sharding_backend, strategy=strategy)
    optimizer, kept = sgd(model), [piece.data for piece in model.parameters()]
    for name, write in WRITES.items():
        for _ in range(2):
            model(ones()).sum().backward()
            with torch.no_grad(), simulator.recording() as record:
                model(ones())
            assert record.named("H2D")
            write(model, other, optimizer, kept)
        assert not simulator.faults(), name


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, {"param_dtype": "bf16"}, {"strategy": "none"}], ids=str)
@on_ranks(2)
def test_gradients_add_up_on_the_host_with_few_waits(sharding_backend, options):
    model, plain = pair(
        Stack, backend=sharding_backend, units=[Block], offload=True, limit_all_gathers=False, **options
    )
    for step in range(3):
        loss = vector_loss(model, step, rank())
        with simulator.recording() as record:
            loss.backward()
        assert len(record.host_waits) <= 2 or (sharding_backend == "fsdp1" and TORCH < (2, 1))
        sum(vector_loss(plain, step, index) / world() for index in range(world())).backward()
    assert all(piece.grad.device.type == "cpu" for piece in model.parameters())
    assert_same_gradients(model, plain, 1e-1 if "param_dtype" in options else 1e-5)
    assert_same_weights(model, plain)


@pytest.mark.core
@pytest.mark.parametrize("offload", [False, True])
@on_ranks(2)
def test_a_hook_may_read_gradients_that_were_reduced_a_moment_ago(sharding_backend, offload):
    model = ShardedModel(Stack(), backend=sharding_backend, units=[Block], offload=offload, parameters="local")
    seen = []
    last = list(model.module[2].parameters())
    model.module[0].up.register_full_backward_hook(lambda *_: seen.extend(piece.grad.clone() for piece in last))
    model(ones()).sum().backward()
    assert len(seen) == len(last)
    assert all(torch.equal(early, piece.grad) for early, piece in zip(seen, last))
