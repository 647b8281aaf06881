"""The 8-bit optimizers of bitsandbytes and torchao: DDP's result, or an error by their first step."""

import functools

import bitsandbytes
import pytest
import torch
import torchao.optim
from torch import nn

import anyshard
from parity import seeded
from ranks import on_ranks, rank
from under_ddp import assert_same, plain

#: As transformers builds it. Neither its class nor its groups tell the number of bits.
BY_ARGUMENT = functools.partial(bitsandbytes.optim.AdamW, optim_bits=8)
BITSANDBYTES = [bitsandbytes.optim.Adam8bit, BY_ARGUMENT, bitsandbytes.optim.Lion8bit]
TORCHAO = [torchao.optim.AdamW8bit, torchao.optim.AdamW4bit, torchao.optim.AdamWFp8]


def net():
    """Ranges of its weights start within blocks."""
    return seeded(lambda: nn.Sequential(nn.Linear(70, 131), nn.Tanh(), nn.Linear(131, 67), nn.Linear(67, 3)))


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        model(torch.randn(5, 70, generator=torch.Generator().manual_seed(2 * step + rank()))).square().mean().backward()
        optimizer.step()
    return plain(dict(model.module.state_dict()))


@pytest.mark.parametrize("per_tensor", [pytest.param(False, marks=pytest.mark.core), True])
@on_ranks(2)
def test_bitsandbytes_trains_saves_and_resumes_as_under_ddp(per_tensor, tmp_path):
    def ours(backend):
        model = anyshard.shard(net(), backend=backend)
        return model, model.optimizer(BY_ARGUMENT, per_tensor=True) if per_tensor else BY_ARGUMENT(model.parameters())

    def stock():
        model = nn.parallel.DistributedDataParallel(net())
        return model, BY_ARGUMENT(model.parameters())

    def save(name, model, optimizer):
        torch.save([model.module.state_dict(), optimizer.state_dict()], tmp_path / f"{name}{rank()}")

    def resume(name, model, optimizer):
        for each, state in zip([model.module, optimizer], torch.load(tmp_path / f"{name}{rank()}")):
            each.load_state_dict(state)
        return train(model, optimizer, [2, 3])

    halfway = train(*(pair := stock()), [0, 1])
    save("stock", *pair)
    expected = train(*pair, [2, 3])
    model, optimizer = ours("fsdp2")
    assert_same(train(model, optimizer, [0, 1]), halfway, 1e-6, "from the start")
    assert optimizer.state[model.module[0].weight]["state1"].dtype == torch.uint8
    model.save(tmp_path / "folder", optimizer)
    save("ours", model, optimizer)
    assert_same(resume("stock", *ours("fairscale")), expected, 1e-6, "from the stock file")
    assert_same(resume("ours", *stock()), expected, 1e-6, "the stock run, from our file")
    model, optimizer = ours("fsdp1")
    model.load(tmp_path / "folder", optimizer)
    assert_same(train(model, optimizer, [2, 3]), expected, 1e-6, "from our folder")


@pytest.mark.core
@on_ranks(2)
def test_the_others_are_refused_by_their_first_step():
    local, whole = anyshard.ShardedModel(net(), parameters="local"), anyshard.shard(net())
    cases = [(local, BITSANDBYTES, "in blocks"), (local, TORCHAO, "tensor class"), (whole, TORCHAO, "tensor class")]
    for model, kinds, reason in cases:
        for kind in kinds:
            with pytest.raises(anyshard.ShardingError, match=reason):
                train(model, kind(model.parameters()), [0])
            with pytest.raises(anyshard.ShardingError, match=reason):
                train(model, model.optimizer(kind), [0])
    train(local, bitsandbytes.optim.AdamW(local.parameters()), [0])  # with 32 bits it is elementwise


@pytest.mark.parametrize(
    ("kind", "parameters"), [(BY_ARGUMENT, "local"), (TORCHAO[0], "local"), (TORCHAO[0], "global")]
)
@on_ranks(2)
def test_one_from_before_sharding_is_refused_at_its_first_step(kind, parameters):
    optimizer = kind((module := net()).parameters())
    model = anyshard.ShardedModel(module, parameters=parameters)
    with pytest.raises(anyshard.ShardingError, match=r"in blocks|tensor class"):
        train(model, optimizer, [0])


@on_ranks(2)
def test_what_a_native_kernel_writes_reaches_the_shards():
    """As those of bitsandbytes do on a GPU, it writes with no sign on the version counter."""
    library = torch.library.Library("kernels", "DEF")
    library.define("fill(Tensor(a!) target) -> ()")
    library.impl("fill", lambda target: target.detach().numpy().fill(3), "CPU")
    weight = anyshard.shard(net()).module[0].weight
    with torch.no_grad():
        torch.ops.kernels.fill(weight)
    assert weight.min() == weight.max() == 3
