"""torchao's float8 gather, emulated, beside stock FSDP2."""

import copy
import logging
import re

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.multiprocessing.reductions import StorageWeakRef
from torchao import float8

from anyshard import ShardedModel
from anyshard.dropin import fsdp2
from parity import assert_close, seeded, vectors
from ranks import device, on_ranks, rank

WIDTH = 32


def net(place=None):
    blocks = (nn.Sequential(nn.Linear(WIDTH, 48), nn.Tanh(), nn.Linear(48, WIDTH)) for _ in range(3))
    config = float8.Float8LinearConfig(enable_fsdp_float8_all_gather=True, emulate=True)
    model = seeded(lambda: nn.Sequential(*blocks)).to(place or device())
    return float8.convert_to_float8_training(model, config=config)


def with_fsdp2(shard, model, **options):
    for module in (*model, model):
        shard(module, **options)
    return model


def loss(model, step, index):
    return model(vectors(step, index, (16, WIDTH))).float().square().mean()


def train(model, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(3):
        optimizer.zero_grad()
        loss(model, step, rank()).backward()
        optimizer.step()
        float8.precompute_float8_dynamic_scale_for_fsdp(model)
    with torch.no_grad():
        return loss(model, 9, 0)


@on_ranks(2)
def test_it_gives_the_result_of_fsdp2(sharding_backend):
    expected = train(with_fsdp2(fully_shard, net()))
    in_bf16 = train(with_fsdp2(fully_shard, net(), mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32)))
    optimizer = torch.optim.SGD((module := net()).parameters(), lr=0.5)
    model = ShardedModel(module, backend=sharding_backend)
    assert_close(train(model, optimizer), expected, 1e-6)
    with torch.no_grad():
        if rank() == 0:
            assert_close(loss(model, 9, 0), expected, 1e-6)
        dist.barrier()
        with model.gathered():
            assert_close(loss(model, 9, 0), expected, 1e-6)
        assert_close(loss(copy.deepcopy(module), 9, 0), expected, 1e-6)
    assert_close(train(ShardedModel(net(), backend=sharding_backend, param_dtype="bf16")), in_bf16, 1e-6)
    assert_close(train(ShardedModel(net(), backend=sharding_backend, activation_checkpointing="full")), expected, 1e-6)
    assert_close(train(with_fsdp2(fsdp2.fully_shard, net(), backend=sharding_backend)), expected, 1e-6)


@on_ranks(2)
def test_a_model_from_the_meta_device():
    def filled(shard):
        with torch.device("meta"):
            model = net("meta")
        with_fsdp2(shard, model).to_empty(device=device())
        with torch.no_grad():
            for number, each in enumerate(model.parameters()):
                each.fill_(0.01 * (number % 5 - 1))
        return model

    assert_close(train(filled(fsdp2.fully_shard)), train(filled(fully_shard)), 1e-6)


@on_ranks(3)
def test_it_sends_one_byte_per_weight_and_keeps_none_for_backward(sharding_backend, caplog):
    model = ShardedModel(
        net(), backend=sharding_backend, units=lambda module: len(list(module.children())) == 3, reshard_root=True
    )
    hooked = [each for each in model._runtime.handles if each.layout.has_hooks]
    memory, gather = [], type(hooked[0].holder).gather
    for handle in hooked:
        handle.holder.gather = lambda holder=handle.holder: (
            gather(holder),
            memory.append(StorageWeakRef(holder.memory[0].untyped_storage())),
        )[0]
    with caplog.at_level(logging.DEBUG, "anyshard"):
        result = loss(model, 0, rank())
    sent = [int(each) for each in re.findall(r"all-gather over 3 ranks: (\d+) bytes", caplog.text)]
    assert sent == [48 * WIDTH, 33 * 48] * 3  # 32 rows are padded to 33
    assert len(memory) == 6 and all(each.expired() for each in memory)
    result.backward()
    plain = net()
    for index in range(3):
        (loss(plain, 0, index) / 3).backward()
    assert_close(model.module[0][2].weight.grad, plain[0][2].weight.grad)
