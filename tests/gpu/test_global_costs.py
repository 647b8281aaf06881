"""What global parameters cost on the simulated GPU, beside local ones in the same run."""

import copy

import pytest
import torch
from torch import nn

import anyshard
import simulator
from anyshard import ShardedModel
from anyshard.plan import cost
from ranks import device, on_ranks

pytestmark = pytest.mark.simulated

WIDTH, DEPTH = 128, 16
WEIGHT_BYTES = 4 * WIDTH * WIDTH


def stack(parameters, backend="fsdp1"):
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
    return ShardedModel(layers, backend=backend, units=[nn.Linear], parameters=parameters, limit_all_gathers=False)


def cost_of(action):
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    with simulator.recording() as record:
        action()
    return record, record.worst_memory - before


def later_steps(model, clip, penalty=lambda parameters: 0):
    optimizer = torch.optim.AdamW(model.parameters(), fused=model._sharded.config.memory_budget is not None or None)

    def steps():
        for _ in range(2):
            (model(torch.ones(2, WIDTH, device=device())).sum() + penalty(model.parameters())).backward()
            clip(model)
            optimizer.step()
            optimizer.zero_grad(set_to_none=True)

    steps()
    return cost_of(steps)


CLIPPERS = {
    "ours": lambda model: model.clip_grad_norm_(1),
    "torch's": lambda model: nn.utils.clip_grad_norm_(model.parameters(), 1),
}


@pytest.mark.parametrize("clipper", CLIPPERS)
@on_ranks(2)
def test_a_usual_step_gains_no_host_wait_and_no_memory(sharding_backend, clipper):
    ours, our_memory = later_steps(stack("global", sharding_backend), CLIPPERS[clipper])
    local, local_memory = later_steps(stack("local", sharding_backend), CLIPPERS[clipper])
    assert not ours.host_waits
    assert len(ours.collectives()) <= len(local.collectives())
    assert our_memory <= 1.02 * local_memory


@on_ranks(2)
def test_a_penalty_gathers_nothing():
    model = stack("global")
    usual, usual_memory = later_steps(model, CLIPPERS["ours"])
    record, memory = later_steps(model, CLIPPERS["ours"], lambda parameters: sum(p.pow(2).sum() for p in parameters))
    assert not record.collectives("broadcast")
    assert len(record.collectives("all_gather")) == len(usual.collectives("all_gather"))
    assert memory <= usual_memory + 4 * WEIGHT_BYTES


@on_ranks(2)
def test_an_operation_holds_only_its_own_operands_and_copies_stay_sharded():
    model, kept = stack("global"), []
    assert cost_of(lambda: [p.detach().std() for p in model.parameters()])[1] < 2 * WEIGHT_BYTES
    assert cost_of(lambda: model.apply(lambda layer: getattr(layer, "reset_parameters", tuple)()))[1] < 8 * WEIGHT_BYTES
    before = torch.cuda.memory_allocated()
    kept.append(copy.deepcopy(model))
    model(torch.ones(2, WIDTH, device=device()))
    model.reshard()
    assert torch.cuda.memory_allocated() - before < 0.55 * DEPTH * WEIGHT_BYTES


@pytest.mark.parametrize("budget", ["2.4MiB", "3MiB", "4MiB"])
@on_ranks(2)
def test_the_plan_predicts_what_a_budget_costs(sharding_backend, budget):
    before = torch.cuda.memory_allocated()
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH)))
    model = anyshard.shard(layers, backend=sharding_backend, units=[nn.Linear], memory_budget=budget)
    plan, config = model.plan, model._sharded.config
    record, _ = later_steps(model, CLIPPERS["ours"])
    for kind in "all_gather", "reduce_scatter":
        assert len(record.collectives(kind)) == 2 * cost.collectives_of(plan, config)[kind]
    predicted = cost.memory_of(plan, config, 0, lambda dtype: 8).on_device(config)
    assert predicted <= config.memory_budget
    assert record.worst_memory - before == pytest.approx(predicted, abs=3 * WEIGHT_BYTES)  # the backend's scratch
    assert not record.host_waits
