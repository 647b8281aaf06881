"""Draws small models, options and rank counts. ANYSHARD_TEST_SEEDS=500 draws more."""

import os
import random

import pytest
import torch
from torch import nn

from anyshard import ShardedModel
from parity import (
    BACKENDS,
    assert_close,
    assert_same_gradients,
    assert_same_weights,
    backward_both,
    seeded,
    sgd,
    vectors,
)
from ranks import device, run_on_ranks, world

SEEDS = range(int(os.environ.get("ANYSHARD_TEST_SEEDS", 16)))


class Node(nn.Module):
    def __init__(self, draw, width, depth, earlier):
        super().__init__()
        hidden = draw.choice([1, 2, 3, 13])
        self.up, self.down = nn.Linear(width, hidden, bias=draw.random() < 0.7), nn.Linear(hidden, width)
        self.gain = nn.Parameter(torch.rand(draw.choice([(), (1,), (width,)])))
        if earlier and draw.random() < 0.3:
            self.down.bias = draw.choice(earlier).down.bias
        count = draw.randint(0, 3) if depth else 0
        self.children_ = nn.ModuleList(
            draw.choice(earlier) if earlier and draw.random() < 0.15 else Node(draw, width, depth - 1, earlier)
            for _ in range(count)
        )
        self.route = [*range(count), *draw.choices(range(count), k=draw.randint(0, 1) if count else 0)]
        draw.shuffle(self.route)
        earlier.append(self)

    def forward(self, x):
        hidden = self.up(x).tanh()
        for index in self.route:
            x = self.children_[index](x)
        return (x * self.gain + self.down(hidden)).tanh()


def draw_model(seed):
    draw = random.Random(seed)
    model = Node(draw, draw.choice([1, 3, 5]), 2, [])
    for parameter in list(model.parameters())[1:]:
        parameter.requires_grad_(draw.random() < 0.75)
    return model


def draw_options(draw, model):
    backend = draw.choice(BACKENDS)
    modules = [name for name, module in model.named_modules() if name and not isinstance(module, nn.ModuleList)]
    options = {
        "backend": backend,
        "units": draw.choice([None, [Node], [nn.Linear], draw.sample(modules, 2)]),
        "strategy": draw.choice(["full", "full", "grad_op", "none", "full" if backend == "ddp" else "hybrid"]),
        "frozen": draw.choice(["shard", "replicate"]),
        "exclude": draw.sample([name for name, _ in model.named_parameters()], draw.randint(0, 2)),
        "activation_checkpointing": draw.choice([None, None, "full", "selective"]),
        "prefetch": draw.choice(["pre", "post", None]),
        "offload": backend != "ddp" and draw.random() < 0.2,
        "reshard_root": draw.random() < 0.5,
        "find_unused_parameters": draw.random() < 0.3,
        "parameters": draw.choice(["global", "global", "global", "local"]),
    }
    if options["strategy"] == "hybrid":
        options["shard_size"] = 2 if world() % 2 == 0 else world()
    return options


def check(seed, folder):
    draw, plain = random.Random(-seed), seeded(lambda: draw_model(seed)).to(device())

    def loss(each, step, index):
        return each(vectors(step, index, (2, plain.up.in_features))).square().mean()

    plain_optimizer = sgd(plain)
    for step in range(2):
        options = draw_options(draw, plain)
        print(options)
        model = ShardedModel(seeded(lambda: draw_model(seed), step), **options)
        optimizer = sgd(model)
        if step:
            model.load(folder, optimizer=optimizer)
        if draw.random() < 0.5:
            with model.no_sync():
                backward_both(model, plain, 7, loss)
        backward_both(model, plain, step, loss)
        assert_close(model.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
        assert_same_gradients(model, plain)
        for each in (optimizer, plain_optimizer):
            each.step()
            each.zero_grad(set_to_none=True)
        model.save(folder, optimizer=optimizer)
    assert_same_weights(model, plain)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_drawn_model_trains_and_resumes_like_the_plain_one(seed, tmp_path):
    run_on_ranks(random.Random(seed).choice([1, 2, 2, 3, 3, 4]), check, seed, tmp_path)
