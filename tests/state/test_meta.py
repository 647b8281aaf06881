"""Models that are built on the meta device."""

import pytest
import torch
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.state import summon
from parity import (
    Block,
    Net,
    assert_same_weights,
    pair,
    seeded,
    sgd,
    train_both,
)
from ranks import device, on_ranks, rank


def to_meta(module):
    """As `with torch.device("meta")` would build it, which torch 1.13 lacks."""
    blanks = {}
    for each in module.modules():
        for name, parameter in each._parameters.items():
            if parameter is not None:
                blank = nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
                each._parameters[name] = blanks.setdefault(parameter, blank)
        each._buffers.update({name: buffer.to("meta") for name, buffer in each._buffers.items()})
    return module


class Rotary(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequencies", torch.arange(11.0), persistent=False)
        self.register_buffer("steps", torch.tensor(0))

    def forward(self, tokens):
        return super().forward(tokens) + self.frequencies.sin()

    def init_weights(self):
        self.apply(fill)
        self.head.weight = self.embed.weight


def fill(module):
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()
    if isinstance(module, Rotary):
        module.frequencies = torch.arange(11.0)
        module.shift.normal_()
        module.steps.zero_()


@pytest.mark.parametrize("init", [fill, "init_weights"])
@on_ranks(3)
def test_a_function_or_a_method_fills_it(sharding_backend, init):
    summon._MIN_OPEN_BYTES = 100  # so that weights are dropped along the way, as in a large model
    module, plain = to_meta(Rotary()), Rotary().to(device())
    torch.manual_seed(rank())
    model = ShardedModel(module, backend=sharding_backend, init=init)
    torch.manual_seed(0)
    plain.init_weights()
    plain.to(device())
    assert model.head.weight is model.embed.weight
    train_both(model, plain)


@on_ranks(2)
def test_an_initialiser_may_hold_on_to_weights_and_views():
    def late(module):
        if isinstance(module, Net):
            kept = [module.embed.weight, module.blocks[0].up.weight.data[1], module.blocks[0].up.bias]
            for parameter in module.parameters():
                parameter.data.fill_(0.5)
            kept[0].data.mul_(2), kept[1].zero_()
            kept[2].data = torch.arange(5.0, device=device())

    summon._MIN_OPEN_BYTES = 10
    model, plain = pair()
    assert_same_weights(model.apply(late), plain.apply(late), tolerance=0)


@on_ranks(3)
def test_a_checkpoint_fills_it(sharding_backend, tmp_path):
    source, plain = pair(Rotary)
    source.save(tmp_path)
    module = to_meta(Rotary())
    with pytest.raises(ShardingError, match=r"'frequencies' came from the meta device.*non-persistent buffer"):
        ShardedModel(module, backend=sharding_backend, init=tmp_path)
    module.frequencies = torch.arange(11.0)
    train_both(ShardedModel(module, backend=sharding_backend, init=tmp_path), plain)


@on_ranks(2)
def test_real_on_rank_0_and_meta_elsewhere(backend):
    module = to_meta(Rotary()) if rank() else seeded(Rotary)
    train_both(ShardedModel(module, backend=backend), seeded(Rotary).to(device()))


@on_ranks(3)
def test_what_is_left_unfilled_is_named(sharding_backend):
    def careless(module):
        if isinstance(module, nn.LayerNorm):
            module.weight[:-1] = 1
            module.bias.zero_()
        elif hasattr(module, "reset_parameters"):
            module.reset_parameters()

    with pytest.raises(ShardingError, match=r"'norm.weight', 'norm.bias', 'up.weight'.* came from the meta.*Pass init"):
        ShardedModel(to_meta(Block()), backend=sharding_backend)
    with pytest.raises(ShardingError, match=r"^'blocks.0.norm.weight', .*'shift', 'frequencies', 'steps' came from"):
        ShardedModel(to_meta(Rotary()), backend=sharding_backend, init=careless)


@on_ranks(2)
def test_init_leaves_real_weights_alone(sharding_backend):
    plain = seeded(lambda: nn.Sequential(Block(), Block())).to(device())
    module = nn.Sequential(seeded(Block), to_meta(Block()))
    state = ShardedModel(module, backend=sharding_backend, init=fill).state_dict()
    assert torch.equal(state["0.up.weight"], plain[0].up.weight)
    assert state["1.up.weight"].isfinite().all()


@on_ranks(2)
def test_an_optimizer_of_the_meta_parameters_must_be_adopted(sharding_backend):
    module, plain = to_meta(Rotary()) if rank() else seeded(Rotary), seeded(Rotary).to(device())
    optimizer = sgd(module)
    model = ShardedModel(module, backend=sharding_backend)
    if rank():
        with pytest.raises(ShardingError, match=r"would train nothing. Call model.adopt"):
            optimizer.step()
    train_both(model, plain, optimizers=(model.adopt(optimizer), sgd(plain)))
