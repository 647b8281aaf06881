"""A sharded model, its copy and fairscale's wrapper each stand in front of a module, and add no part to any name."""

import copy

import pytest
import torch
from torch import nn

import anyshard
from anyshard.dropin.fairscale import FullyShardedDataParallel
from parity import TORCH, Block, assert_close, seeded, vectors
from ranks import device, on_ranks

FRONTS = {
    "model": anyshard.shard,
    "copy": lambda module: copy.deepcopy(anyshard.shard(module)),
    "copy of a copy": lambda module: copy.deepcopy(copy.deepcopy(anyshard.shard(module))),
    "fairscale": FullyShardedDataParallel,
}


@pytest.mark.parametrize("kind", FRONTS)
@on_ranks(2)
def test_a_parent_finds_everything_at_its_plain_path(kind):
    parent, plain = nn.Sequential(FRONTS[kind](seeded(Block))), nn.Sequential(seeded(Block, 1)).to(device())
    front = parent[0]
    for each in (front, plain[0]):
        each.register_buffer("count", torch.zeros(1, device=device()))
        each.count = torch.ones(1, device=device())
    assert [name for name, _ in parent.named_parameters()] == [name for name, _ in plain.named_parameters()]
    assert front.module.count.item() == 1
    parent.load_state_dict(plain.state_dict())
    assert_close(parent(vectors()), plain(vectors()))
    assert list(parent.state_dict()) == list(plain.state_dict())
    parent.eval()
    assert not front.training and not front.module.training and not front.up.training
    del front.count
    assert not list(parent.buffers())


@pytest.mark.skipif(TORCH < (2, 4), reason="it needs a recent torch.compile")
@pytest.mark.parametrize("kind", ["model", "copy"])
@on_ranks(2)
def test_a_front_compiles_alone_and_within_a_parent(kind):
    front, plain = FRONTS[kind](seeded(Block)), seeded(Block).to(device())
    for each in (front, nn.Sequential(front)):
        assert_close(torch.compile(each, backend="eager")(vectors()), plain(vectors()))
