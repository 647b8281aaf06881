"""Which modules become units. Planning needs no ranks."""

import functools

import pytest
import torch
from torch import nn
from torch.distributed.fsdp.wrap import size_based_auto_wrap_policy, transformer_auto_wrap_policy

from anyshard import ShardConfig, ShardingError
from anyshard.plan.build import make_plan
from parity import WIDTH, Block, Net, pair, train_both, vector_loss
from ranks import on_ranks

BLOCKS = ["blocks.0", "blocks.1", "blocks.2"]


def units_of(model, **options):
    return [unit.name for unit in make_plan(model, ShardConfig(**options), "fsdp1", 3, 3).units[1:]]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"units": Block},
        {"units": [Block]},
        {"units": ["Block"]},
        {"units": ["parity.Block"]},
        {"units": ["blocks.*"]},
        {"units": lambda module: isinstance(module, Block)},
        {"units": lambda name, module: name in BLOCKS},
        {"units": functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block})},
        {"units": functools.partial(size_based_auto_wrap_policy, min_num_params=90)},
        {"min_params": 90},
    ],
)
def test_each_way_to_choose(options):
    assert units_of(Net(), **options) == BLOCKS


def test_the_models_own_declarations_come_first():
    model = Net()
    model._no_split_modules = ["LayerNorm"]
    assert units_of(model) == [f"{block}.norm" for block in BLOCKS]
    model = Net()
    model.get_fsdp_wrap_policy = lambda: lambda module: module is model.blocks[1]
    assert units_of(model) == ["blocks.1"]


def test_a_container_is_never_a_unit():
    assert units_of(Net(), min_params=200) == []
    with pytest.raises(ShardingError, match=r"containers without a forward.*'blocks\.\*'"):
        units_of(Net(), units=[nn.ModuleList])


def test_the_plan_prints_as_a_table():
    text = str(make_plan(Net(), ShardConfig(exclude="head.bias"), "fsdp1", 3, 3))
    assert "| blocks.2 " in text
    assert "whole (excluded)" in text
    assert "Tied: embed.weight = head.weight" in text


@pytest.mark.parametrize("units", [["embed"], ["Linear", "Embedding", "Block"], []], ids=["tie", "nested", "root"])
@on_ranks(3)
def test_any_choice_trains_alike_and_keeps_ties(sharding_backend, units):
    model, plain = pair(backend=sharding_backend, units=units)
    assert model.plan.ties == [("embed.weight", "head.weight")]
    train_both(model, plain)
    assert model.head.weight is model.embed.weight


def large_layers(count):
    return {f"layer{index}": nn.Linear(1024, 1024, device="meta") for index in range(count)}


class Attributes(nn.Module):
    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            self.add_module(name, child)

    def forward(self, x):
        return x


def with_shared_body(body):
    return Attributes(query=Attributes(body=body), document=Attributes(body=body))


def tie_layers(first, second):
    for ours, theirs in zip(first.children(), second.children()):
        theirs.weight, theirs.bias = ours.weight, ours.bias
    return first, second


@pytest.mark.parametrize(
    "make",
    [
        lambda: Attributes(**large_layers(12)),
        lambda: with_shared_body(Attributes(**large_layers(12))),
        lambda: nn.Sequential(*tie_layers(Attributes(**large_layers(12)), Attributes(**large_layers(12)))),
        lambda: Attributes(body=Attributes(encoder=Attributes(**large_layers(6)), rest=nn.ModuleDict(large_layers(6)))),
        lambda: nn.Sequential(Attributes(**large_layers(6)), Attributes(**large_layers(6))),
    ],
)
def test_no_default_unit_has_over_a_third_of_a_large_model(make):
    plan = make_plan(make(), ShardConfig(), "fsdp1", 3, 3)
    sizes = [sum(bucket.length for bucket in unit.buckets) for unit in plan.units]
    assert max(sizes) <= sum(sizes) / 3


class Towers(nn.Module):
    """Twins that are tied weight by weight, a body with two parents, and weights that only this forward uses."""

    def __init__(self):
        super().__init__()
        first, second, body = (nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6))) for _ in range(3))
        self.twins = nn.ModuleList(tie_layers(first, second))
        self.query, self.document = nn.Sequential(body, nn.Tanh()), nn.Sequential(nn.Tanh(), body)
        self.loose = nn.ParameterList(nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH) for _ in range(12))

    def forward(self, x):
        x = self.query(self.twins[0](x)) + self.document(self.twins[1](x + 1))
        return sum(x @ weight for weight in self.loose)


@on_ranks(2)
def test_shared_tied_and_loose_weights_are_split_and_train_alike(sharding_backend, monkeypatch):
    monkeypatch.setattr("anyshard.plan.units._SMALL_BYTES", 0)
    monkeypatch.setattr("anyshard.plan.units._LARGEST_SHARE", 1 / 8)
    model, plain = pair(Towers, backend=sharding_backend)
    lengths = [bucket.length for bucket in model.plan.buckets()]
    assert max(lengths) <= sum(lengths) / 8
    assert all("loose" in slot.name for bucket in model.plan.units[0].buckets for slot in bucket.slots)
    train_both(model, plain, vector_loss)
