"""What a step need not send: an embedding's weights for backward, and each micro-batch's gradients between hosts."""

import contextlib

import pytest
import torch
from torch import nn

from anyshard.plan.cost import collectives_of
from parity import (
    TORCH,
    VOCABULARY,
    WIDTH,
    Block,
    Net,
    assert_close,
    assert_same_gradients,
    backward_both,
    count_calls,
    pair,
    seeded,
    token_loss,
    train_both,
)
from ranks import device, on_ranks, rank


class Scaled(nn.Embedding):
    def forward(self, tokens):
        return super().forward(tokens) * 3


class Squared(nn.Embedding):
    """Its backward does need the weight."""

    def forward(self, tokens):
        return super().forward(tokens) + self.weight.square().mean(0)


@pytest.mark.core
@pytest.mark.parametrize(
    "options", [{}, {"memory_budget": "1MiB"}, {"offload": True}, {"strategy": "grad_op"}], ids=str
)
@on_ranks(3)
def test_backward_gathers_an_embedding_only_if_it_needs_the_weight(sharding_backend, options):
    usual = 1 + hasattr(nn.Embedding(1, 1)(torch.tensor(0)).grad_fn, "_saved_weight")  # old releases save it
    for cls, gathers in (nn.Embedding, usual), (Scaled, usual), (Squared, 2):

        def make(cls=cls):
            return nn.Sequential(cls(VOCABULARY, WIDTH), Block(), nn.Linear(WIDTH, VOCABULARY))

        model, plain = pair(make, backend=sharding_backend, units=[cls, Block], **options)
        train_both(model, plain)
        calls = count_calls(model, "gather")
        backward_both(model, plain)
        assert_same_gradients(model, plain)
        assert calls.count("unit '0'") == (gathers if options in ({}, {"offload": True}) else 1)
        if gathers == 1 and not options:
            assert len(calls) == collectives_of(model.plan, model._sharded.config)["all_gather"]


@contextlib.contextmanager
def counting_crossings(model):
    """The means over the replicas that really go out."""
    crossings, replicas = [], [handle.holder.replicas for handle in model._runtime.handles]
    for each in replicas:

        def average(gradient, each=each, real=each.average):
            crossings.extend([each] * (not each.waits))
            return real(gradient)

        each.average = average
    yield crossings
    for each in replicas:
        del each.average


class Sometimes(Net):
    skips = False

    def forward(self, tokens):
        x = self.embed(tokens)
        for block in self.blocks[: 1 if self.skips else None]:
            x = block(x)
        return self.head(x)


@pytest.mark.core
@pytest.mark.parametrize("shard_size", [2, 1])
@on_ranks(4)
def test_sharded_accumulation_crosses_hosts_once(sharding_backend, shard_size):
    model, plain = pair(Sometimes, backend=sharding_backend, strategy="hybrid", shard_size=shard_size, units=[Block])
    for last_skips in False, True, False:
        with counting_crossings(model) as crossings:
            for step in range(3):
                model.module.skips = plain.skips = last_skips and step == 2
                with model.no_sync(sharded=True) if step < 2 else contextlib.nullcontext():
                    backward_both(model, plain, step)
                assert step == 2 or not crossings
                assert all(handle.pending is None for handle in model._runtime.handles)
        assert len(crossings) == len(model._runtime.handles)
        assert_same_gradients(model, plain)
        model.zero_grad(set_to_none=True)
        plain.zero_grad(set_to_none=True)


@on_ranks(4)
def test_whoever_reads_a_gradient_that_has_not_crossed_gets_the_mean(sharding_backend):
    model, plain = pair(backend=sharding_backend, strategy="hybrid", shard_size=2, units=[Block])
    backward_both(model, plain)
    kept = model.module.head.weight.grad
    for read in (
        lambda: assert_same_gradients(model, plain),
        lambda: assert_close(kept.norm(), plain.head.weight.grad.norm()),
        lambda: assert_close(*(nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (model, plain))),
    ):
        with model.no_sync(sharded=True):
            backward_both(model, plain, 1)
            read()
    train_both(model, plain)


@pytest.mark.skipif(TORCH < (2, 6), reason="it needs FSDP2's public names")
@on_ranks(4)
def test_the_fsdp2_drop_in_puts_off_its_all_reduce():
    from torch.distributed.device_mesh import init_device_mesh

    from anyshard.dropin.fsdp2 import fully_shard

    module, plain = (seeded(Net).to(device()) for _ in range(2))
    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("replicate", "shard"))
    for each in (*module.blocks, module):
        fully_shard(each, mesh=mesh)
    for step in range(3):
        module.set_requires_all_reduce(step == 2)
        backward_both(module, plain, step)
        assert (module.head.bias.grad is None) == (step < 2)  # as in torch
    for ours, theirs in zip(module.parameters(), plain.parameters()):
        assert_close(ours.grad.full_tensor(), theirs.grad)


@pytest.mark.skipif(TORCH < (2, 6), reason="torch has these two from 2.6")
@on_ranks(3)
def test_clipping_in_two_calls():
    model, plain = pair()
    backward_both(model, plain)
    for each in model, plain:
        norm = nn.utils.get_total_norm([parameter.grad for parameter in each.parameters()])
        nn.utils.clip_grads_with_norm_(each.parameters(), 0.1, norm)
    assert_same_gradients(model, plain)
    nn.utils.clip_grads_with_norm_(model.parameters(), 0.1, torch.tensor(1.0 + rank()))
    with pytest.raises(RuntimeError, match="differ"):
        token_loss(model, 0, rank()).backward()
