"""Every way into a model gathers what it needs."""

import inspect

import pytest
import torch
from torch import nn

from anyshard import ShardingError
from parity import (
    WIDTH,
    Block,
    Net,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    gathered_bytes,
    pair,
    sgd,
    token_loss,
    tokens,
    train_both,
    vectors,
)
from ranks import on_ranks, rank, world


class FeatureBlock(Block):
    def features(self, x):
        return self(x) @ self.up.weight.T + self.up.bias


class Talker(Net):
    greeting = "hello"

    def __init__(self):
        super().__init__(FeatureBlock)

    def train_step(self, batch):
        return {"loss": self(batch).square().mean() + self.blocks[1].features(self.embed(batch)).mean()}

    def penalised(self, batch):
        return self(batch).square().mean() + sum(parameter.norm() for parameter in self.parameters())

    @torch.no_grad()
    def generate(self, batch, length):
        for _ in range(length):
            batch = torch.cat([batch, self(batch)[:, -1:].argmax(-1)], 1)
        return batch

    def init_weights(self, value):
        for parameter in self.blocks.parameters():
            parameter.data.copy_(torch.linspace(0, value, parameter.numel()).view_as(parameter))

    def make_optimizer(self):
        return torch.optim.Adagrad([p for p in self.parameters() if p.ndim > 1], lr=0.1, initial_accumulator_value=1)

    def clear(self):
        self.zero_grad(set_to_none=True)


@on_ranks(2)
def test_methods_of_the_root_train(backend):
    model, plain = pair(Talker, backend=backend)
    train_both(model, plain, lambda each, step, index: each.train_step(tokens(step, index))["loss"])
    train_both(model, plain, lambda each, step, index: each.penalised(tokens(step, index)))
    assert gathered_bytes(model) == 0


@pytest.mark.core
@on_ranks(2)
def test_generate_with_a_different_length_on_each_rank(backend, kind):
    model, plain = pair(Talker, backend=backend, parameters=kind)
    for length in (2 + 2 * rank(), 3 - 2 * rank()):
        assert torch.equal(model.generate(tokens(0, rank()), length), plain.generate(tokens(0, rank()), length))
        assert gathered_bytes(model) == 0
    train_both(model, plain)


@on_ranks(2)
def test_children_can_be_called_directly(sharding_backend, kind):
    model, plain = pair(Talker, backend=sharding_backend, methods=["blocks.*.features"], parameters=kind)

    def loss(each, step, index):
        x = each.blocks[0](each.embed(tokens(step, index)))
        return each.blocks[1].features(x).square().mean() + each.head(each.blocks[2](x)).square().mean()

    train_both(model, plain, loss)
    train_both(model, plain, lambda each, step, index: token_loss(getattr(each, "module", each), step, index))


@on_ranks(2)
def test_methods_that_write_weights_keep_full_precision(backend):
    model, plain = pair(Talker, backend=backend, param_dtype="bf16")
    for each in (model, plain):
        each.init_weights(0.1234567)
        each.apply(lambda module: nn.init.constant_(module.bias, 1.001) if isinstance(module, nn.Linear) else None)
    assert_same_weights(model, plain, tolerance=0)


@on_ranks(2)
def test_a_method_can_build_the_optimizer_and_clear_gradients(sharding_backend, kind):
    model, plain = pair(Talker, backend=sharding_backend, parameters=kind)
    optimizers = model.make_optimizer(), plain.make_optimizer()
    train_both(model, plain, optimizers=optimizers)
    model.clear()
    assert all(piece.grad is None for piece in model.parameters())


@on_ranks(2)
def test_other_attributes_pass_through(kind):
    model, _ = pair(Talker, parameters=kind)
    model.greeting += " again"
    assert model.greeting == model.module.greeting == "hello again"
    assert model.eval() is model
    assert not (model.training or model.blocks[0].training)
    assert list(inspect.signature(model.generate).parameters) == ["batch", "length"]
    assert list(inspect.signature(model.module.forward).parameters) == ["tokens"]
    assert not hasattr(model, "nothing")


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(), Block())
        self.critic = nn.Sequential(Block(), Block(), nn.Linear(WIDTH, 1))
        self.generator_ema = nn.Sequential(nn.Linear(WIDTH, WIDTH), Block(), Block()).requires_grad_(False)

    def train_step(self, noises, optimizers):
        """The plain model gets every rank's noise."""
        fakes = [self.generator(noise) for noise in noises]
        self.critic.requires_grad_(True)
        self.zero_grad(set_to_none=True)
        sum(self.critic(fake.detach()).sigmoid().mean() / len(fakes) for fake in fakes).backward()
        nn.utils.clip_grad_norm_(self.critic.parameters(), 0.1)
        optimizers["critic"].step()
        self.critic.requires_grad_(False)
        self.zero_grad(set_to_none=True)
        sum(self.critic(fake).square().mean() / len(fakes) for fake in fakes).backward()
        optimizers["generator"].step()
        for average, new in zip(self.generator_ema.parameters(), self.generator.parameters()):
            average.data.lerp_(new.data, 0.5)
        return self.generator_ema(vectors()).detach()

    forward = train_step


@pytest.mark.parametrize("method", ["train_step", "__call__"])
@on_ranks(2)
def test_a_step_that_calls_backward_itself(sharding_backend, method, kind):
    model, plain = pair(
        Gan, backend=sharding_backend, roots=["generator", "critic", "generator_ema"], units=[Block], parameters=kind
    )
    optimizers = [{name: sgd(getattr(each, name)) for name in ("critic", "generator")} for each in (model, plain)]
    for step in range(3):
        sample = getattr(model, method)([vectors(step, rank())], optimizers[0])
        assert_close(sample, plain.train_step([vectors(step, index) for index in range(world())], optimizers[1]))
    assert_same_weights(model, plain)


@on_ranks(2)
def test_hooks_and_recurrent_layers_see_whole_weights(sharding_backend, kind):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.normed = nn.utils.weight_norm(nn.Linear(WIDTH, 5))
            self.parametrized = nn.utils.parametrizations.orthogonal(nn.Linear(5, 5), orthogonal_map="cayley")
            self.lstm = nn.LSTM(5, 3, num_layers=2)
            self.extra = nn.ParameterList([nn.Parameter(torch.randn(3)) for _ in range(2)])

        def forward(self, x):
            x = self.lstm(self.parametrized(self.normed(x.to(next(self.parameters()).dtype))))[0]
            return x * self.extra[0] + sum(self.extra)

    for units in (["normed", "parametrized", "lstm"], []):
        model, plain = pair(Odd, backend=sharding_backend, units=units, parameters=kind)
        train_both(model, plain, lambda each, step, index: each(vectors(step, index)).square().mean())


class Momentum(nn.Module):
    """Writes its weights in forward, in the three usual ways."""

    def __init__(self):
        super().__init__()
        self.query, self.key = Block(), Block().requires_grad_(False)
        self.gain = nn.Parameter(torch.full((WIDTH,), 2.0))

    def forward(self, x):
        for query, key in zip(self.query.parameters(), self.key.parameters()):
            key.data = key.data * 0.5 + query.data * 0.5
        self.query.up.bias.data.clamp_(-0.1, 0.1)
        with torch.no_grad():
            self.gain.clamp_(max=1.5)
        return self.query(x) * self.key(x) * self.gain


@on_ranks(2)
def test_weights_written_in_forward_are_kept(backend, kind):
    model, plain = pair(Momentum, backend=backend, units=[Block], parameters=kind)
    optimizers = sgd(model), sgd(plain)
    for step in range(2):
        model(vectors(step, rank())).mean().backward()
        plain(torch.cat([vectors(step, index) for index in range(world())])).mean().backward()
        assert_same_gradients(model, plain)
        for optimizer in optimizers:
            optimizer.step()
    assert_same_weights(model, plain)


@on_ranks(2)
def test_a_forward_that_changes_the_set_of_parameters_is_an_error():
    for change in (
        lambda layer: delattr(layer, "bias"),
        lambda layer: layer._parameters.pop("bias"),
        lambda layer: layer._parameters.__ior__({"bias": nn.Parameter(torch.ones(WIDTH))}),
    ):
        model, _ = pair(Block)
        model.module.down.register_forward_hook(lambda layer, *_, change=change: (change(layer), None)[1])
        with pytest.raises(ShardingError, match="was added, replaced or deleted"):
            model(vectors())


@on_ranks(2)
def test_a_forward_that_transposes_a_weight_keeps_that():
    def transpose(layer, *_):
        layer.weight.data = layer.weight.data.t()

    model, plain = pair(lambda: nn.Sequential(nn.Linear(WIDTH, WIDTH)))
    for each in model.module, plain:
        each[0].register_forward_hook(transpose)
        with torch.no_grad():
            each(vectors())
    assert_same_weights(model, plain)
