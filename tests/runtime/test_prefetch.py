"""Fetching the next unit ahead of its use must never show."""

import gc
import re
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import simulator
from parity import Block, Net, assert_close, pair, tokens, train_both, vector_loss, vectors
from ranks import on_ranks, rank


class Skipping(Net):
    def forward(self, tokens, skipped=None):
        x = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            x = x if index == skipped else block(x)
        return self.head(x)


@on_ranks(2)
def test_training_goes_on_after_ranks_evaluated_different_units(sharding_backend):
    model, plain = pair(lambda: Skipping(depth=4), backend=sharding_backend)
    train_both(model, plain)
    with torch.no_grad():
        model.eval()(tokens(), skipped=1 if rank() == 0 else None)
    train_both(model.train(), plain)


class ReadsAhead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(Block(), Block()), Block()

    def train_step(self, x):
        penalty, hidden = self.head.up.weight.norm(), self.body(x)
        loss = (hidden @ self.head.up.weight.t()).square().mean() + self.head(hidden).square().mean() + penalty
        loss.backward()
        return loss.detach()


@on_ranks(2)
def test_a_step_reads_the_next_unit_before_it_runs(sharding_backend):
    model, plain = pair(ReadsAhead, backend=sharding_backend, units=[Block])
    model.body[1].register_forward_pre_hook(lambda *_: time.sleep(0.05 * rank()))
    for step in range(3):
        assert_close(model.train_step(vectors(step)), plain.train_step(vectors(step)))


class Momentum(nn.Module):
    def __init__(self, edit):
        super().__init__()
        self.query, self.key = Block(), Block().requires_grad_(False)
        self.cached, self.edit = list(self.key.parameters()), edit

    def forward(self, x):
        query = self.query(x)
        with torch.no_grad():
            for parameter in self.cached:
                self.edit(parameter)
            key = self.key(x)
        return query - key


EDITS = {
    "in place": lambda parameter: parameter.mul_(0.5),
    "through data": lambda parameter: parameter.data.mul_(0.5),
    "by assignment": lambda parameter: setattr(parameter, "data", parameter * 0.5),
}


@pytest.mark.parametrize("edit", EDITS)
@on_ranks(2)
def test_a_forward_edits_the_next_unit_through_parameters_that_it_kept(sharding_backend, edit):
    model, plain = pair(lambda: Momentum(EDITS[edit]), backend=sharding_backend, units=[Block])
    with simulator.expecting_faults() as faults:
        for step in range(3):
            assert_close(vector_loss(model, step, rank()), vector_loss(plain, step, rank()))
    # On a GPU the edit may overtake the prefetch. The losses show that what was prefetched is thrown away.
    assert all(re.search(r"write by .* \[the default stream\] may overtake a read by", fault) for fault in faults), (
        faults
    )


@on_ranks(2)
def test_a_model_may_be_dropped_while_a_gather_is_under_way(sharding_backend):
    def run_out_of_memory(*_):
        raise MemoryError

    def fail():
        model, plain = pair(backend=sharding_backend)
        train_both(model, plain)
        model.blocks[1].register_forward_pre_hook(lambda *_: time.sleep(1.0 * rank()))
        model.blocks[1].up.register_forward_hook(run_out_of_memory)
        with pytest.raises(MemoryError):
            model(tokens())

    gc.freeze()  # so that collecting takes less time than the other rank sleeps
    fail()
    gc.collect()
    dist.barrier()
    train_both(*pair(backend=sharding_backend))
