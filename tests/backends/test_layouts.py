"""Hybrid sharding, given groups and meshes, and offload."""

import datetime
import os

import pytest
import torch
import torch.distributed as dist

from anyshard import ShardedModel, ShardingError
from parity import (
    TORCH,
    Net,
    assert_close,
    assert_same_weights,
    backward_both,
    gathered_bytes,
    held,
    pair,
    seeded,
    sgd,
    token_loss,
    train_both,
)
from ranks import device, from_all, on_ranks, rank


@on_ranks(4)
def test_hybrid_2x2(sharding_backend, tmp_path):
    model, plain = pair(backend=sharding_backend, strategy="hybrid", shard_size=2, exclude=["blocks.0.norm"])
    assert from_all(held(model))[:2] == from_all(held(model))[2:]
    assert held(model) < 0.6 * sum(each.numel() for each in plain.parameters())
    train_both(model, plain, steps=[0])
    backward_both(model, plain, 1)
    assert_close(model.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
    model.save(tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) == 2  # one replica per range
    other = ShardedModel(Net(), backend=sharding_backend)
    other.load(tmp_path)
    assert_same_weights(other, plain)


@pytest.mark.parametrize(("hosts", "shard_size"), [("0011", 2), ("0001", 1)])
@on_ranks(4)
def test_hybrid_follows_the_hosts_even_if_they_are_not_full(hosts, shard_size, recwarn):
    os.environ["GROUP_RANK"] = hosts[rank()]
    model, plain = pair(strategy="hybrid")
    assert model.plan.shard_size == shard_size
    assert any("the hosts run [3, 1] ranks" in str(warning.message) for warning in recwarn) == (shard_size == 1)
    train_both(model, plain, steps=[0])


def train_in_group(members, **options):
    model, plain = ShardedModel(seeded(Net, rank()), **options), seeded(Net, members[0]).to(device())
    assert model.plan.world_size == len(members)
    token_loss(model, 0, rank()).backward()
    sum(token_loss(plain, 0, index) / len(members) for index in members).backward()
    for each in (model, plain):
        sgd(each).step()
    assert_same_weights(model, plain)


@on_ranks(4)
def test_a_given_process_group(backend):
    groups = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    train_in_group([rank() % 2, rank() % 2 + 2], backend=backend, process_group=groups[rank() % 2])


@pytest.mark.core
@pytest.mark.skipif(TORCH < (2, 1), reason="before torch 2.1, only all ranks together can make a group")
@on_ranks(5)
def test_hybrid_within_a_group_leaves_the_names_of_later_groups_alone():
    timeout = datetime.timedelta(seconds=20)
    dist.new_group([0, 1])  # so that the members have different numbers of groups
    group = dist.new_group([0, 1, 2, 3], timeout=timeout)
    if rank() < 4:
        train_in_group([0, 1, 2, 3], process_group=group, strategy="hybrid", shard_size=2)
    dist.all_reduce(count := torch.ones(1, device=device()), group=dist.new_group(timeout=timeout))
    assert count.item() == 5


@pytest.mark.skipif(TORCH < (2, 2), reason="device meshes are public from torch 2.2")
@on_ranks(4)
def test_one_axis_of_a_larger_mesh(backend):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh(device().type, (2, 2), mesh_dim_names=("dp", "tp"))
    with pytest.raises(ShardingError, match="must be one axis"):
        ShardedModel(Net(), backend=backend, mesh=mesh)
    train_in_group([rank() % 2, rank() % 2 + 2], backend=backend, mesh=mesh["dp"])


@pytest.mark.parametrize("param_dtype", [None, "bf16"])
@on_ranks(2)
def test_offload_accumulates_every_micro_batch(sharding_backend, param_dtype):
    model, plain = pair(backend=sharding_backend, offload=True, param_dtype=param_dtype)
    tolerance = 2e-2 if param_dtype else 1e-5
    backward_both(model, plain, 5)
    assert {tensor.device.type for piece in model.parameters() for tensor in (piece, piece.grad)} == {"cpu"}
    train_both(model, plain, tolerance=tolerance)


@pytest.mark.parametrize(("prefetch", "units_at_once"), [("pre", 3), ("post", 2), (None, 2)])
@on_ranks(2)
def test_prefetch_bounds_what_backward_holds(sharding_backend, prefetch, units_at_once):
    model, plain = pair(lambda: Net(depth=4), backend=sharding_backend, prefetch=prefetch, limit_all_gathers=False)
    sizes, seen = [4 * bucket.length for bucket in model.plan.buckets()], []
    model.blocks[2].up.register_full_backward_hook(lambda *_: seen.append(gathered_bytes(model)))
    train_both(model, plain)
    assert set(seen) == {sum(sizes[:units_at_once])}


@on_ranks(2)
def test_forward_fetches_the_next_unit_from_the_second_step_on(sharding_backend):
    model, plain = pair(backend=sharding_backend)
    sizes, seen = [4 * bucket.length for bucket in model.plan.buckets()], []
    model.blocks[1].up.register_forward_hook(lambda *_: seen.append(gathered_bytes(model)))
    train_both(model, plain, steps=range(3))
    assert seen == [sum(sizes[:2]), sum(sizes[:3]), sum(sizes[:3])]


@on_ranks(2)
def test_backend_options_reach_the_backend():
    model, plain = pair(backend="fairscale", backend_options={"verbose": True, "bucket_cap_mb": 1})
    assert model._runtime.handles[0].holder.wrapper.bucket_cap_mb == 1
    train_both(model, plain)
