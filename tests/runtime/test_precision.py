"""The three dtypes, input casting and loss scaling."""

import pytest
import torch
from torch import nn

from anyshard import ShardedModel
from parity import (
    TORCH,
    WIDTH,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    pair,
    sgd,
    token_loss,
    train_both,
    vector_loss,
    vectors,
)
from ranks import device, on_ranks, rank, world

BF16, FP32 = torch.bfloat16, torch.float32


class Recorder(nn.Linear):
    def forward(self, x, table):
        self.seen = (table["angles"].dtype, table["angles"].item())
        return super().forward(x.to(self.weight.dtype))


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = Recorder(WIDTH, WIDTH)

    def forward(self, x):
        self.seen = x.dtype
        return self.block(x, table={"angles": torch.tensor(1.001)})


@on_ranks(2)
def test_where_inputs_are_cast(sharding_backend):
    exact, rounded = (FP32, pytest.approx(1.001)), (BF16, 1.0)
    expected = {"root": (BF16, exact), "units": (FP32, rounded), "all": (BF16, rounded), "none": (FP32, exact)}
    for where, seen in expected.items():
        options = {} if where == "root" else {"cast_inputs": where}
        model = ShardedModel(Rotary(), backend=sharding_backend, units=[Recorder], param_dtype="bf16", **options)
        model(vectors())
        assert (model.seen, model.block.seen) == seen


@on_ranks(2)
def test_buffer_dtype(backend):
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(WIDTH, 3)
            self.register_buffer("scale", torch.full((WIDTH,), 0.5))
            self.register_buffer("count", torch.tensor(3))

        def forward(self, x):
            return super().forward(x * self.scale)

    model, plain = pair(Scaled, backend=backend, param_dtype="bf16", buffer_dtype="bf16")
    assert (model(vectors()).dtype, model.scale.dtype, model.count.dtype) == (BF16, BF16, torch.int64)
    train_both(model, plain, vector_loss, tolerance=2e-2, with_buffers=False)


@on_ranks(2)
def test_batch_norm_under_bf16(backend):
    def make():
        return nn.Sequential(nn.Conv2d(2, 3, 1), nn.BatchNorm2d(3), nn.Tanh(), nn.Conv2d(3, 1, 1))

    def loss(each, step, index):
        return each(vectors(step, index, (4, 2, 3, 3))).float().square().mean()

    model, plain = pair(make, backend=backend, param_dtype="bf16", buffer_dtype="bf16")
    train_both(model, plain, loss, tolerance=3e-2, with_buffers=False)
    statistics = model.module[1].running_var
    assert statistics.dtype == FP32
    assert not torch.equal(statistics, torch.ones_like(statistics))


@on_ranks(2)
def test_autocast(backend):
    def loss(each, step, index):
        with torch.autocast(device().type, BF16):
            return token_loss(each, step, index)

    train_both(*pair(backend=backend), loss, tolerance=1e-3)


@on_ranks(2)
def test_weights_stored_in_bf16_train_with_a_warning(backend):
    with pytest.warns(UserWarning, match="no fp32 copy"):
        model, plain = pair(lambda: nn.Linear(WIDTH, 3).bfloat16(), backend=backend)
    train_both(
        model, plain, lambda each, step, index: each(vectors(step, index).bfloat16()).float().mean(), tolerance=2e-2
    )


@on_ranks(2)
def test_small_steps_add_up_under_bf16(sharding_backend):
    layer = nn.Linear(2, 1, bias=False)
    nn.init.ones_(layer.weight)
    model = ShardedModel(layer, backend=sharding_backend, param_dtype="bf16")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
    model(torch.ones(2, device=device())).sum().backward()
    for _ in range(100):
        optimizer.step()
    assert_close(model.state_dict()["weight"], torch.full((1, 2), 0.99))


def check_overflow_on_one_rank(backend, make_scaler):
    """Only one element overflows, so only the rank that holds it can see that."""
    model, plain = pair(lambda: nn.Linear(WIDTH, 1, bias=False), backend=backend)
    scaler, optimizers = make_scaler(model), (sgd(model), sgd(plain))
    for step in range(3):
        x = vectors(step, rank())
        x[0, 0] = float("inf") if step == 1 and rank() == 1 else x[0, 0]
        scaler.scale(model(x).mean()).backward()
        scaler.unscale_(optimizers[0])
        if step != 1:
            sum(plain(vectors(step, index)).mean() / world() for index in range(world())).backward()
            assert_same_gradients(model, plain)
            optimizers[1].step()
        scaler.step(optimizers[0])
        scaler.update()
        assert scaler.get_scale() == [2048, 1024, 2048][step]
        for optimizer in optimizers:
            optimizer.zero_grad()
    assert_same_weights(model, plain)
    return scaler


@on_ranks(2)
def test_all_ranks_skip_an_overflow(backend):
    scaler = check_overflow_on_one_rank(backend, lambda model: model.grad_scaler(init_scale=1024, growth_interval=1))
    resumed = ShardedModel(nn.Linear(1, 1)).grad_scaler()
    resumed.load_state_dict(scaler.state_dict())
    assert resumed.get_scale() == 2048


@pytest.mark.skipif(TORCH < (2, 3), reason="torch's own scaler runs on the CPU from 2.3")
@on_ranks(2)
def test_torchs_own_scaler_agrees_too(sharding_backend):
    check_overflow_on_one_rank(sharding_backend, lambda _: torch.amp.GradScaler(device().type, 1024, growth_interval=1))


@pytest.mark.skipif(TORCH < (2, 2), reason="earlier releases have no fp16 kernels on the CPU")
@on_ranks(2)
def test_fp16_with_the_scaler(backend):
    model, plain = pair(backend=backend, param_dtype="fp16")
    scaler, optimizer = model.grad_scaler(init_scale=256), sgd(model)
    scaler.scale(token_loss(model, 0, rank())).backward()
    scaler.unscale_(optimizer)
    sum(token_loss(plain, 0, index) / world() for index in range(world())).backward()
    assert_same_gradients(model, plain, tolerance=3e-3)
