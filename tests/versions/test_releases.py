"""Faults that belong to single releases of torch, and a torch that we do not know."""

import gc
import importlib
import sys

import pytest

from anyshard import ShardedModel, ShardingError
from anyshard.versions import fsdp2
from parity import BACKENDS, Net, assert_same_gradients, pair, seeded, token_loss, train_both
from ranks import device, on_ranks, rank, world

pytestmark = pytest.mark.core


@on_ranks(2)
def test_a_garbage_collection_before_backward_changes_nothing(backend):
    """torch 2.0 drops a graph node's hooks with its Python wrapper, if that is part of a cycle."""
    model, plain = pair(backend=backend)

    def leave_a_cycle(module, args, output):
        cycle = [output.grad_fn]
        cycle.append(cycle)

    for block in model.blocks:
        block.register_forward_hook(leave_a_cycle)
    loss = token_loss(model, 0, rank())
    gc.collect()
    loss.backward()
    for index in range(world()):
        (token_loss(plain, 0, index) / world()).backward()
    assert_same_gradients(model, plain)


def remove_private_name(backend):
    """Takes one away in this rank, as a later release might, and returns it."""
    if backend == "fairscale":
        owner, name = sys.modules["fairscale.nn"].FullyShardedDataParallel, "_lazy_init"
    elif backend == "fsdp1":
        (owner,) = {
            module.FlatParamHandle
            for path, module in sys.modules.items()
            if path.startswith("torch.distributed.fsdp") and "FlatParamHandle" in vars(module)
        }
        name = "post_reshard"
    else:
        owner, name = importlib.import_module(fsdp2.PACKAGE).FSDPModule, "_get_fsdp_state"
    delattr(owner, name)
    return name


@on_ranks(2)
def test_a_moved_name_is_named_with_the_backends_that_still_work(sharding_backend):
    name, module = remove_private_name(sharding_backend), seeded(Net)
    with pytest.raises(ShardingError, match=name) as raised:
        ShardedModel(module, backend=sharding_backend)
    working = str(raised.value).partition("still work: ")[2].partition(".")[0].split(", ")
    assert sorted(working) == sorted(set(BACKENDS) - {sharding_backend})
    train_both(ShardedModel(module, backend=working[0]), seeded(Net).to(device()))


@on_ranks(2)
def test_a_second_broken_backend_is_not_recommended():
    remove_private_name("fairscale")
    remove_private_name("fsdp1")
    with pytest.raises(ShardingError, match=r"still work: (fsdp2, )?ddp\."):
        ShardedModel(Net(), backend="fsdp1")
