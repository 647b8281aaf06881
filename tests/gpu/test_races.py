"""Training on streams. A host wait orders all that came before it and so hides races: these loops make none.

On a real GPU a recording is empty, and only wrong weights can show a race.
"""

import contextlib
import gc
import itertools
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import simulator
from parity import BACKENDS, SHARDING_BACKENDS, VOCABULARY, WIDTH, Block, assert_same_weights, generator_for, pair, sgd
from ranks import device, on_ranks, rank, run_on_ranks, world

pytestmark = pytest.mark.gpu

BF16 = {"param_dtype": torch.bfloat16}
HYBRID = {"strategy": "hybrid", "shard_size": 2}
NEVER_WAIT = {
    "full": {},
    "bf16": BF16,
    "bf16-reduced-in-fp32": {**BF16, "reduce_dtype": torch.float32},
    "grad_op": {"strategy": "grad_op"},
    "pieces": {"parameters": "local"},
    "none": {"strategy": "none"},
    "none-bf16": {"strategy": "none", **BF16},
    "late-prefetch": {"prefetch": "post"},
    "hybrid": HYBRID,
}
#: These ask the host to wait: to hold back, to learn what was used, or to step on the CPU.
MAY_WAIT = {
    "limited": {"limit_all_gathers": True},
    "unused": {"find_unused_parameters": True},
    "offload": {"offload": True},
    "offload-bf16": {"offload": True, **BF16},
    "offload-none": {"offload": True, "strategy": "none"},
    "offload-hybrid": {"offload": True, **HYBRID},
}
OPTIONS = {**NEVER_WAIT, **MAY_WAIT}
CASES = [*itertools.product(SHARDING_BACKENDS, OPTIONS), ("ddp", "none"), ("ddp", "none-bf16")]
FIRST_STEPS, LATER_STEPS = range(3), range(3, 9)  # setting up may wait


def loss(model, step, index):
    batch = torch.randint(VOCABULARY, (4, 3), generator=generator_for(step, index)).to(device(), non_blocking=True)
    return nn.functional.cross_entropy(model(batch).flatten(0, 1), batch.roll(1).flatten())


def train(model, optimizer, steps):
    """Of every three steps, the first only accumulates, and the second leaves its gradients as zeros."""
    for step in steps:
        with model.no_sync() if step % 3 == 0 else contextlib.nullcontext():
            loss(model, step, rank()).backward()
        if step % 3:
            model.clip_grad_norm_(1e9)
            optimizer.step()
            optimizer.zero_grad(set_to_none=step % 3 == 2)


def train_plain(plain):
    optimizer = sgd(plain)
    for step in (*FIRST_STEPS, *LATER_STEPS):
        for index in range(world()):
            (loss(plain, step, index) / world()).backward()
        if step % 3:
            optimizer.step()
            optimizer.zero_grad()


def unlimited_pair(backend, **options):
    return pair(backend=backend, units=[Block], **{"limit_all_gathers": False, **options})


@pytest.mark.core
@pytest.mark.parametrize("backend, case", CASES)
def test_steps_have_no_race(backend, case):
    def job():
        model, plain = unlimited_pair(backend, **OPTIONS[case])
        optimizer = sgd(model)
        train(model, optimizer, FIRST_STEPS)
        with simulator.recording() as record:
            train(model, optimizer, LATER_STEPS)
        assert record.collectives() or not simulator.is_active()
        if case in NEVER_WAIT:
            assert not record.host_waits
        else:
            assert not [wait for wait in record.host_waits if wait.place.startswith("test_races.py")]
        train_plain(plain)
        assert_same_weights(model, plain, 5e-2 if "bf16" in case else 1e-5)

    run_on_ranks(4 if "hybrid" in case else 2, job)


@pytest.mark.core
@pytest.mark.parametrize("backend", BACKENDS)
@on_ranks(2)
def test_steps_may_run_on_a_stream_of_the_users(backend):
    model, plain = unlimited_pair(backend)
    optimizer, side = sgd(model), torch.cuda.Stream()
    train(model, optimizer, FIRST_STEPS)
    with simulator.recording() as record:
        for step in LATER_STEPS:
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side if step % 2 else None):
                train(model, optimizer, [step])
            torch.cuda.current_stream().wait_stream(side)
    assert not record.host_waits
    train_plain(plain)
    assert_same_weights(model, plain)


def faults_of_training(backend, plant):
    model, _ = unlimited_pair(backend)
    plant()
    with simulator.expecting_faults() as faults:
        train(model, sgd(model), LATER_STEPS)
    return faults


@pytest.mark.simulated
@pytest.mark.parametrize("removed", ["by the computation", "for the computation"])
@on_ranks(2)
def test_a_removed_stream_wait_is_caught(sharding_backend, removed):
    def keeping_the_other_waits(wait):
        def maybe_wait(stream, other):
            if (stream == torch.cuda.default_stream()) != (removed == "by the computation"):
                wait(stream, other)

        return maybe_wait

    def remove_waits():
        for name in ("wait_event", "wait_stream"):
            setattr(torch.cuda.Stream, name, keeping_the_other_waits(getattr(torch.cuda.Stream, name)))

    assert any(fault.startswith("race") for fault in faults_of_training(sharding_backend, remove_waits))


def before_each_reduction(change):
    """Passes the tensor that is about to be reduced through `change`, under each name that torch has had for it."""

    def changing(reduce):
        return lambda group, output, whole, *rest: reduce(group, output, change(whole), *rest)

    for name in ("_reduce_scatter_base", "reduce_scatter_single"):
        if hasattr(dist.ProcessGroup, name):
            setattr(dist.ProcessGroup, name, changing(getattr(dist.ProcessGroup, name)))


@pytest.mark.simulated
@on_ranks(2)
def test_an_early_free_is_caught(sharding_backend):
    def copy_that_nobody_keeps(whole):
        """It is written and read in good order, but its memory goes back to the computation at once."""
        with torch.cuda.stream(torch.cuda.default_stream()):
            copy = torch.empty_like(whole)
        torch.cuda.current_stream().wait_stream(torch.cuda.default_stream())
        return copy.copy_(whole)

    faults = faults_of_training(sharding_backend, lambda: before_each_reduction(copy_that_nobody_keeps))
    assert faults and all(fault.startswith("reuse after free") for fault in faults)


@pytest.mark.simulated
def test_a_host_tensor_in_a_collective_is_caught(sharding_backend):
    with pytest.raises(pytest.fail.Exception, match=r"must be CUDA|device type cpu"):
        run_on_ranks(2, faults_of_training, sharding_backend, lambda: before_each_reduction(torch.Tensor.cpu))


@pytest.mark.simulated
def test_a_fault_fails_the_job_though_its_values_are_right():
    def job():
        values = torch.ones(1, device=device())
        os.environ.pop(simulator.reporting.LOG, None)  # or the launcher would fail this whole run
        with torch.cuda.stream(torch.cuda.Stream()):
            assert (values + 1).item() == 2

    with pytest.raises(pytest.fail.Exception, match="saw faults:\nrace"):
        run_on_ranks(1, job)


@pytest.mark.simulated
@pytest.mark.parametrize("call", ["one unit", "no backward"])
@on_ranks(2)
def test_a_dropped_model_leaves_no_gather_in_flight(backend, call):
    model, _ = unlimited_pair(backend, **BF16)
    train(model, sgd(model), FIRST_STEPS)
    if call == "one unit":
        model.blocks[0](torch.ones(WIDTH, dtype=torch.bfloat16, device=device()))  # which prefetches the next
    else:
        loss(model, 0, rank())
    held = torch.cuda.memory_allocated()
    del model
    gc.collect()
    assert torch.cuda.memory_allocated() < held
    torch.ones(1, device=device())
    assert not simulator.faults()
