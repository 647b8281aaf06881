"""What a usual step must not spend. Times belong to the benchmarks; these count."""

import os
import sys

import pytest
import torch

from anyshard.versions.threads import threads_named
from parity import TORCH, count_calls, pair, sgd, token_loss
from ranks import device, on_ranks, rank

READS_FROM_THE_DEVICE = {"item", "tolist", "cpu", "numpy"}
WAITS_FOR_THE_DEVICE = {"aten::_local_scalar_dense", "aten::nonzero", "aten::equal"}


def step(model, optimizer, number):
    token_loss(model, number, rank()).backward()
    model.clip_grad_norm_(0.1)
    optimizer.step()
    optimizer.zero_grad()


def waits_in(action):
    """The calls in `action` with which the host would wait for a GPU."""
    called = set()

    def note(frame, event, function):
        if event == "c_call" and frame.f_globals["__name__"] != "anyshard.ranks.ballot":  # whose tensors are the host's
            called.add(function.__name__)

    with torch.autograd.profiler.profile() as profile:
        sys.setprofile(note)
        action()
        sys.setprofile(None)
    return called & READS_FROM_THE_DEVICE | {event.name for event in profile.function_events} & WAITS_FOR_THE_DEVICE


@pytest.mark.parametrize("options", [{}, {"param_dtype": "bf16"}], ids=str)
@on_ranks(2)
def test_a_usual_step_reads_nothing_from_the_device(sharding_backend, options):
    model, _ = pair(backend=sharding_backend, **options)
    optimizer = sgd(model)
    assert waits_in(lambda: token_loss(model, 0, rank()).item()), "this must see a read"
    for number in range(2):
        step(model, optimizer, number)
    assert not waits_in(lambda: step(model, optimizer, 2))


@pytest.mark.core
@on_ranks(2)
def test_a_usual_step_moves_no_more_than_the_backend_would(sharding_backend):
    model, _ = pair(backend=sharding_backend)
    optimizer = sgd(model)
    step(model, optimizer, 0)
    gathers, reductions = count_calls(model, "gather"), count_calls(model, "reduce")
    step(model, optimizer, 1)
    blocks = [f"unit 'blocks.{index}'" for index in range(3)]
    assert gathers == ["the root unit", *blocks, *reversed(blocks)]
    assert reductions == [*reversed(blocks), "the root unit"]


@on_ranks(2)
def test_every_block_is_reduced_before_the_embedding_gets_its_gradient(sharding_backend):
    model, _ = pair(backend=sharding_backend)
    reductions, seen = count_calls(model, "reduce"), []

    def note_reductions(module, inputs, output):
        output.grad_fn.register_hook(lambda *gradients: seen.extend(reductions))

    model.embed.register_forward_hook(note_reductions)
    token_loss(model, 0, rank()).backward()
    assert seen == [f"unit 'blocks.{index}'" for index in (2, 1, 0)]


@pytest.mark.skipif(sys.platform != "linux" or TORCH < (2, 13), reason="it needs a gloo that names its threads")
@on_ranks(2)
def test_only_gloos_socket_threads_give_way():
    for thread in threads_named(""):
        os.sched_setscheduler(thread, os.SCHED_OTHER, os.sched_param(0))
    pair()
    giving_way = [thread for thread in threads_named("") if os.sched_getscheduler(thread) == os.SCHED_BATCH]
    assert bool(giving_way) == (device().type == "cpu")
    assert set(giving_way) <= set(threads_named("gloo_tcp_loop"))
