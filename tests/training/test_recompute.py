"""Activation checkpointing and torch.compile."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from anyshard.versions.transforms import can_compile, has_selective_checkpointing
from parity import WIDTH, Block, Net, assert_same_gradients, assert_same_weights, pair, token_loss, train_both, vectors
from ranks import on_ranks, rank


class CountOperators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("mode", ["full", "selective"])
@on_ranks(2)
def test_trained_units_are_recomputed_and_no_name_changes(sharding_backend, mode):
    def make():
        model = Net()
        model.blocks[1].requires_grad_(False)
        return model

    model, plain = pair(make, backend=sharding_backend, activation_checkpointing=mode)
    assert [name for name, _ in model.named_modules()] == [name for name, _ in plain.named_modules()]
    train_both(model, plain)
    runs = []
    for index, block in enumerate(model.blocks):
        block.up.register_forward_hook(lambda *_, index=index: runs.append(index))
    token_loss(model, 0, rank()).backward()
    assert runs == [0, 1, 2, 2, 0]


@pytest.mark.skipif(not has_selective_checkpointing(), reason="before torch 2.5 it recomputes everything")
@on_ranks(1)
def test_selective_keeps_matrix_products():
    for mode, repeats in (("full", True), ("selective", False)):
        model, _ = pair(activation_checkpointing=mode)
        loss = token_loss(model, 0, 0)
        with CountOperators() as operators:
            loss.backward()
        assert "sigmoid.default" in operators.names
        assert ("addmm.default" in operators.names) == repeats


class Cloning(Block):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.full((WIDTH,), 0.5))

    def forward(self, x):
        return (super().forward(x).clone() * self.scale).tanh()


@on_ranks(2)
def test_selective_does_not_count_our_copies_of_buffers():
    def make():
        model = Net()
        model.blocks[1] = Cloning()
        return model

    train_both(*pair(make, units=[Block], activation_checkpointing="selective"))


class Cache:
    def __init__(self):
        self.keys = []


class Stateful(Block):
    def __init__(self):
        super().__init__()
        self.norm, self.drop = nn.BatchNorm1d(WIDTH), nn.Dropout(0.5)

    def forward(self, x, cache):
        cache.keys.append(self.drop(super().forward(x)))
        return torch.stack(cache.keys).tanh().mean(0)


class Caching(Net):
    def forward(self, x):
        cache = Cache()
        for block in self.blocks:
            x = block(x, cache=cache)
        assert len(cache.keys) == len(self.blocks)
        return self.head(x)


@on_ranks(2)
def test_statistics_dropout_and_caches_move_once(sharding_backend):
    model, plain = pair(lambda: Caching(Stateful), backend=sharding_backend, activation_checkpointing="full")
    for each in (model, plain):
        torch.manual_seed(1)
        each(vectors()).square().mean().backward()
    assert_same_gradients(model, plain)
    assert_same_weights(model, plain)


@pytest.mark.skipif(not can_compile(), reason="this torch has no compiler for this Python, which the plan notes")
@on_ranks(2)
def test_each_checkpointed_block_compiles_as_one_graph(sharding_backend):
    graphs = []

    def compiler(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.backends.registry.lookup_backend("aot_eager")(graph, inputs)

    options = {"backend": compiler, "fullgraph": True}
    model, plain = pair(
        lambda: Net(depth=2), backend=sharding_backend, compile=options, activation_checkpointing="selective"
    )
    train_both(model, plain, steps=range(3))
    assert 1 <= len(graphs) <= 2
