"""When one rank stumbles, all get the plain result, or an error that says who did what, and no save holds damage.

The ranks' timeout is two minutes and that of our own calls nine, so no test here can pass by waiting for either.
"""

import contextlib
import re
import time

import pytest
import torch
import torch.distributed as dist

from anyshard import ShardingError
from anyshard.ranks.trail import STALL
from faults import Fault, Layer, Trapped, loss_of, take_plain_step, take_step
from parity import assert_same_weights, pair, sgd
from ranks import die, on_ranks, rank, run_on_ranks, world

pytestmark = pytest.mark.unforked
STEPS, SOON = 5, 60


def trapped(**options):
    return pair(lambda: Trapped().double(), units=[Layer], **options)


def outcome(fault, folder, **options):
    """The error that this rank got, or None if it has the plain model's weights."""
    model, plain = trapped(**options)
    optimizer = sgd(model)
    try:
        for step in range(STEPS):
            take_step(model, optimizer, step, fault)
        model.save(folder / "last", optimizer)
    except ShardingError as error:
        with contextlib.suppress(ShardingError):
            model.save(folder / "rescued", optimizer)
            assert_same_weights(model, trained(plain, fault.step))
        return str(error)
    assert_same_weights(model, trained(plain, STEPS))
    return None


def trained(plain, steps):
    optimizer = sgd(plain)
    for step in range(steps):
        take_plain_step(plain, optimizer, step)
    return plain


def errors_of(fault, folder, ranks=2, **options):
    may_die = fault.ranks if fault.kind == "death" else ()
    errors = run_on_ranks(ranks, outcome, fault, folder, timeout=SOON, may_die=may_die, **options)
    errors = [error for index, error in enumerate(errors) if index not in may_die]
    assert all(errors) or not any(errors)
    assert not any(errors) or not (folder / "last").exists()
    return errors


@pytest.mark.parametrize(
    ("place", "options"),
    [
        pytest.param(("forward", 3), {}, marks=pytest.mark.core),
        (("forward", 6), {"parameters": "global"}),
        (("backward", 3), {"parameters": "global", "find_unused_parameters": True}),
        (("backward", 0), {}),
    ],
)
def test_a_retry_on_one_rank_is_right_or_fails_on_all(sharding_backend, place, options, tmp_path):
    for error in errors_of(Fault("out of memory", 3, (1,), place), tmp_path, backend=sharding_backend, **options):
        assert error is None or re.search("out of step: rank 0 .* rank 1 .* restart from the last save", error)


@pytest.mark.parametrize("place", [("forward", 3), ("backward", 3)])
def test_a_retry_on_all_ranks_goes_on(sharding_backend, place, tmp_path):
    assert not any(errors_of(Fault("out of memory", 3, (0, 1), place), tmp_path, backend=sharding_backend))


@pytest.mark.parametrize(
    ("kind", "parameters"), [pytest.param("skipped batch", "local", marks=pytest.mark.core), ("skipped step", "global")]
)
def test_a_skip_on_one_rank_names_the_rank_and_the_repair(sharding_backend, kind, parameters, tmp_path):
    for error in errors_of(Fault(kind, 3, (2,)), tmp_path, ranks=3, backend=sharding_backend, parameters=parameters):
        assert re.search(r"rank 2 (went on to|at) .* (skip it on all|all must skip it)", error)


@on_ranks(2)
def test_a_rank_that_skips_to_a_collective_of_its_own_is_named():
    model, _ = trapped()
    optimizer = sgd(model)
    for step in range(3):
        take_step(model, optimizer, step)
    loss = loss_of(model, 3, rank(), world())
    if rank() == 0:
        with pytest.raises(ShardingError, match=r"Rank 1 is in a call of torch\.distributed"):
            loss.backward()
    dist.all_reduce(loss.detach())


@pytest.mark.parametrize(
    ("dead", "place"), [pytest.param(0, ("forward", 3), marks=pytest.mark.core), (2, ("backward", 2))]
)
def test_a_death_in_a_step_is_named(sharding_backend, dead, place, tmp_path):
    for error in errors_of(Fault("death", 3, (dead,), place), tmp_path, ranks=3, backend=sharding_backend):
        assert f"Rank {dead} has died" in error


CALLS = {
    "save": lambda model, folder: model.save(folder / "next"),
    "background save": lambda model, folder: model.save(folder / "next", blocking=False).result(),
    "load": lambda model, folder: model.load(folder / "first"),
    "state_dict": lambda model, folder: model.state_dict(rank0_only=True),
    "gathered": lambda model, folder: model.gathered().__enter__(),
    "clip": lambda model, folder: model.clip_grad_norm_(1),
    "evaluation": lambda model, folder: torch.no_grad()(loss_of)(model.eval(), 0),
}


@pytest.mark.parametrize("call", CALLS)
def test_a_death_is_named_in_each_call(call, tmp_path):
    def job():
        model, _ = trapped()
        take_step(model, sgd(model), 0)
        model.save(tmp_path / "first")
        dist.barrier()
        if rank() == 1:
            time.sleep(0.2)
            die()
        with pytest.raises(ShardingError, match="Rank 1 has died"):
            CALLS[call](model, tmp_path)

    run_on_ranks(2, job, timeout=SOON, may_die=[1])
    assert not (tmp_path / "next").exists()


def test_a_slow_rank_is_waited_for_in_a_step(tmp_path):
    assert not any(errors_of(Fault("delay", 3, (1,), ("backward", 3)), tmp_path))


@on_ranks(2)
def test_a_slow_rank_is_waited_for_in_a_save(tmp_path):
    model, _ = trapped()
    time.sleep(rank() * (STALL + 1))
    model.save(tmp_path / "late", extra=7)
    assert model.load(tmp_path / "late") == 7


@on_ranks(2)
def test_a_wait_that_times_out_says_where_the_missing_rank_is(tmp_path):
    model, _ = trapped()
    if rank() == 0:
        model._sharded.topology.roll_call.timeout = 0.3
        with pytest.raises(ShardingError, match=r"Right now: rank 1 at .*test_stumbles\.py:\d+"):
            model.save(tmp_path / "last")
        (tmp_path / "done").touch()
    while not (tmp_path / "done").exists():
        time.sleep(0.05)
