"""Saving on one backend and rank count, and going on with another."""

import pytest
import torch

from anyshard import ShardedModel
from parity import BACKENDS, Net, assert_same_weights, seeded, token_loss
from ranks import device, rank, run_on_ranks, world

pytestmark = pytest.mark.core
MICRO_BATCHES = 6


def adamw(model):
    """A large eps, so that the gradient's scale matters."""
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0, "betas": (0.8, 0.9)},
    ]
    return torch.optim.AdamW(groups, lr=0.05, eps=0.1, weight_decay=0.2)


def train(model, optimizer, steps, first=0, stride=1):
    for step in steps:
        indices = range(first, MICRO_BATCHES, stride)
        sum(token_loss(model, step, index) / len(indices) for index in indices).backward()
        optimizer.step()
        optimizer.zero_grad()
        optimizer.param_groups[0]["lr"] *= 0.9


def start(backend, folder):
    model = ShardedModel(seeded(Net), backend=backend)
    optimizer = adamw(model)
    train(model, optimizer, range(2), rank(), world())
    model.save(folder, optimizer=optimizer, extra={"step": 2})


def resume(backend, folder, **options):
    model = ShardedModel(seeded(Net, 7), backend=backend, **options)
    optimizer = adamw(model)
    extra = model.load(folder, optimizer=optimizer)
    train(model, optimizer, range(extra["step"], 3), rank(), world())
    plain = seeded(Net).to(device())
    train(plain, adamw(plain), range(3))
    assert_same_weights(model, plain)


@pytest.fixture(scope="module", params=BACKENDS)
def saved_on_3(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "my run é"
    run_on_ranks(3, start, request.param, folder)
    return folder


def test_every_pair_resumes_from_3_ranks_on_2(saved_on_3, backend):
    run_on_ranks(2, resume, backend, saved_on_3)


@pytest.mark.parametrize(("before", "after"), [(1, 3), (2, 1)])
def test_other_rank_counts_and_units(tmp_path, before, after):
    run_on_ranks(before, start, "fairscale", tmp_path)
    run_on_ranks(after, resume, "fsdp1", tmp_path, units=["Linear"], exclude=["blocks.0.norm"])
