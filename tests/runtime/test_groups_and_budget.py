"""Small units that share collectives, and units that a memory budget keeps gathered. Neither may change a result."""

import functools

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anyshard
from anyshard import ShardedModel, ShardingError
from anyshard.plan.cost import collectives_of
from parity import SHARDING_BACKENDS, Net, count_calls, seeded, token_loss, tokens
from ranks import on_ranks, rank
from under_ddp import Job, assert_as_under_ddp, assert_same, plain, sharding

DEEP = functools.partial(Net, depth=12)
ROOMY = {"memory_budget": "1MiB"}


def counted(model):
    """Lists that grow with each real gather and reduction."""
    gathers, reductions = count_calls(model, "gather"), count_calls(model, "reduce")
    return lambda: (len(gathers), len(reductions), gathers.clear(), reductions.clear())[:2]


@on_ranks(2)
def test_only_unnamed_units_of_global_parameters_are_grouped():
    groups = {unit.group for unit in anyshard.shard(DEEP()).plan.units} - {()}
    assert groups == {tuple(f"blocks.{first + each}" for each in range(3)) for first in (0, 3, 6, 9)}
    assert "blocks.3 to blocks.5" in repr(anyshard.shard(DEEP()).plan)
    large = nn.Sequential(*(nn.Linear(1100, 1100) for _ in range(8)))
    for model in (
        ShardedModel(DEEP(), parameters="local"),
        anyshard.shard(DEEP(), units=["Block"]),
        anyshard.shard(large),
    ):
        assert not any(unit.group for unit in model.plan.units)


def habits(job):
    """Each of them must make a unit that is still gathered stale."""
    seen, layer, kept = job.train(2), job.module.blocks[4].up, []
    layer.register_forward_hook(lambda module, args, output: kept.append(module.weight))

    def loss():
        with torch.no_grad():
            seen.append(plain(job.loss()))

    with job.model.no_sync():
        job.loss().backward()
    job.loss().backward()
    job.optimizer.step()
    seen.append(plain(kept[-1]))
    loss()
    layer.weight.data.mul_(2)
    loss()
    if rank() == 0:
        with torch.no_grad():
            job.module(tokens())
    job.module.load_state_dict({name: value * 0.5 for name, value in job.module.state_dict().items()})
    loss()
    later = job.module.blocks[7].up.weight
    job.module.blocks[6].up.register_forward_hook(lambda *_: (later.data.mul_(0.9), None)[1])
    return seen + job.train(2)


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, ROOMY], ids=["grouped", "budgeted"])
@on_ranks(3)
def test_results_are_those_of_ddp(sharding_backend, options):
    assert_as_under_ddp(habits, sharding_backend, options=options, make=DEEP)


@pytest.mark.parametrize(
    "options", [{"param_dtype": "bf16"}, {"offload": True}, {"strategy": "hybrid", "shard_size": 2}]
)
@on_ranks(4)
def test_a_budget_changes_nothing_beside_other_options(sharding_backend, options):
    jobs = [Job(sharding(sharding_backend, **options, **extra), DEEP) for extra in ({"units": ["Block"]}, ROOMY)]
    for job in jobs:
        job.loss().backward()
        job.train(2, before_step=lambda job=job: job.loss().backward())
    assert_same(*(plain(job.module.state_dict()) for job in jobs), 1e-6, "weights")


class Skipping(Net):
    skipped, is_reentrant = (), False

    def forward(self, tokens):
        x = self.embed(tokens)
        for index, block in enumerate(self.blocks):
            if index not in self.skipped:
                x = checkpoint(block, x, use_reentrant=True) if self.is_reentrant else block(x)
        return self.head(x)


@on_ranks(3)
def test_a_unit_that_no_rank_runs_gets_no_gradient(sharding_backend):
    outcomes = []
    for options in {"units": ["Block"]}, {}, ROOMY:
        job, seen = Job(sharding(sharding_backend, **options), functools.partial(Skipping, depth=12)), []
        for skipped in (4, 6 + rank()), (), (3, 8), (0, 11):
            job.module.skipped = skipped
            seen += job.train(1, before_step=lambda job=job: [block.up.bias.grad for block in job.module.blocks])
        outcomes.append([seen, plain(job.module.state_dict())])
    assert [index for index, gradient in enumerate(outcomes[0][0][0]) if gradient is None] == [4]
    for outcome in outcomes[1:]:
        assert_same(outcome, outcomes[0], 1e-5, "grouped")


@on_ranks(2)
def test_the_plan_predicts_the_collectives_at_each_setting_of_the_dial(sharding_backend):
    with pytest.raises(ShardingError, match=r"The least that would do is .* \((\d+) bytes\)") as refusal:
        anyshard.shard(DEEP(), memory_budget="1KiB")
    least, gathers = int(refusal.value.args[0].split("(")[-1].split()[0]), []
    for budget in least, least + 1400, 2 * least:
        job = Job(sharding(sharding_backend, memory_budget=budget), DEEP)
        predicted, take = collectives_of(job.model.plan, job.model._sharded.config), counted(job.model)
        job.train(2)
        take()
        job.loss().backward()
        assert take() == (predicted["all_gather"], predicted["reduce_scatter"])
        job.loss().backward()
        assert take() == (predicted["all_gather_per_further_batch"], predicted["reduce_scatter"])
        gathers.append((predicted["all_gather"], predicted["all_gather_per_further_batch"]))
    assert gathers[0] > gathers[1] > gathers[2] == (5, 0)


@on_ranks(2)
def test_frozen_weights_are_gathered_once_and_reentrant_checkpointing_reduces_once():
    def make():
        module = Skipping(depth=12)
        module.is_reentrant = True
        for block in module.blocks:
            block.up.requires_grad_(False)
        return module

    for options, expected in ({}, (17, 5)), (ROOMY, (5, 5)):
        job = Job(sharding(SHARDING_BACKENDS[-1], **options), make)
        job.train(2)
        take = counted(job.model)
        job.train(1)
        assert take() == expected


@on_ranks(2)
def test_with_local_parameters_a_budget_saves_the_gathers_of_backward(sharding_backend):
    model = ShardedModel(seeded(Net), backend=sharding_backend, parameters="local", **ROOMY)
    take = counted(model)
    token_loss(model, 0, rank()).backward()
    assert take() == (4, 4)


@pytest.mark.parametrize("budget", ["20", "lots", -1, 1.5, True])
def test_a_budget_is_a_size(budget):
    with pytest.raises(ShardingError, match="a size such as '20GiB'"):
        anyshard.ShardConfig(memory_budget=budget)
    assert anyshard.ShardConfig(memory_budget=" 1.5 kib").memory_budget == 1536


def edits_through_kept_parameters(job):
    """In a unit that is running, that is gathered with its group, that waits for backward, and in the root."""
    blocks = job.module.blocks
    own, neighbour, head = blocks[3].up.weight, blocks[4].up.weight, job.module.head.weight

    def edit(*_):
        with torch.no_grad():
            own.clamp_(-0.2, 0.2)
        own.data.mul_(1.1)
        neighbour.data = neighbour.data * 0.9

    blocks[3].up.register_forward_pre_hook(edit)
    seen = job.train(2)
    loss = job.loss()
    for weight in head, neighbour, blocks[11].up.weight:
        weight.data.mul_(0.5)
    loss.backward()
    return [seen, plain([each.grad for each in job.module.parameters()])]


@pytest.mark.core
@pytest.mark.parametrize("options", [{}, ROOMY], ids=["grouped", "budgeted"])
@on_ranks(2)
def test_edits_reach_weights_that_are_gathered(sharding_backend, options):
    assert_as_under_ddp(edits_through_kept_parameters, sharding_backend, options=options, make=DEEP)


def idle_edits_on_one_rank(job):
    seen, kept = job.train(3), job.module.blocks[5].up.weight

    @torch.no_grad()
    def edit(layer, args):
        for weight in (layer.weight, kept) if rank() == 0 else ():
            weight.clamp_(-9, 9)

    job.module.blocks[4].up.register_forward_pre_hook(edit)
    return seen + job.train(2)


@pytest.mark.parametrize("options", [{}, ROOMY], ids=["grouped", "budgeted"])
@on_ranks(2)
def test_an_edit_on_one_rank_that_changes_nothing_keeps_the_ranks_in_step(options):
    assert_as_under_ddp(idle_edits_on_one_rank, "fsdp1", options=options, make=DEEP)


@on_ranks(2)
def test_edits_both_ways_in_one_forward_are_refused():
    model = anyshard.shard(seeded(Net))
    kept = model.blocks[1].up.weight

    def edit(layer, args):
        layer.weight.data.mul_(2)
        kept.data.add_(1)

    model.blocks[1].up.register_forward_pre_hook(edit)
    with pytest.raises(ShardingError, match="both through its module and through a reference"):
        token_loss(model, 0, rank())
