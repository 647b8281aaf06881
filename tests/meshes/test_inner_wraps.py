"""An inner wrap on another process group. The yardstick is the same script on the real library."""

import contextlib

import pytest
import torch
from fairscale.nn import FullyShardedDataParallel
from torch.distributed import fsdp

from anyshard.dropin import fairscale, fsdp1
from anyshard.versions import cpu
from dropin.support import real_fairscale
from meshes.mixtures import Mixture, assert_part_of, groups_of, own_group, sgd, train
from parity import TORCH, vector_loss
from ranks import device, on_gpu, on_ranks, rank, world
from under_ddp import assert_same, plain

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
sizes = pytest.mark.parametrize("size", [1, 2])


def wrapped(wrap, wrap_expert, size, seed=0):
    module = Mixture([0], seed)
    module.experts["0"] = wrap_expert(Mixture([], 1 + seed + rank() % (world() // size)).first)
    module.first = wrap(module.first)
    return wrap(module)


def step_twice(model, optimizer, no_sync, clip=lambda: None):
    norms = []
    for step in range(2):
        with no_sync():
            vector_loss(model, 10 + step, rank()).backward()
        vector_loss(model, step, rank()).backward()
        norms.append(clip())
        optimizer.step()
        optimizer.zero_grad()
    return norms


def assert_resumes(build, folder):
    model, other = build(), build(seed=5)
    optimizer, others = sgd(model), sgd(other)
    train(model, optimizer, [0])
    model.save(folder, optimizer)
    other.load(folder, others)
    train(model, optimizer, [1])
    train(other, others, [1])
    assert_part_of(other, model, 0)


@sizes
@on_ranks(4)
def test_fairscale(sharding_backend, size, tmp_path):
    group = own_group(groups_of(size))

    def script(cls):
        model, other = (wrapped(cls, lambda each: cls(each, group), size, seed) for seed in (0, 5))
        optimizer, others = sgd(model), sgd(other)
        step_twice(model, optimizer, model.no_sync)
        whole = model.gather_full_optim_state_dict(optimizer)
        other.state_dict()  # fairscale cannot load before its first call
        other.load_local_state_dict(model.local_state_dict())
        with model.summon_full_params():
            summoned = model.experts["0"].up.weight.detach().clone()
        seen = plain([model.state_dict(), other.state_dict(), summoned])
        if whole is not None:
            seen += [
                whole["uncollected_local_ids"],
                [each["momentum_buffer"] for _, each in sorted(whole["state"].items())],
            ]
        shared = [whole]
        torch.distributed.broadcast_object_list(shared)
        if size == 1:  # fairscale cuts the state of a larger group for the outer wrap's ranks
            others.load_state_dict(other.get_shard_from_optim_state_dict(shared[0]))
        train(other, others, [3])
        return plain([*seen, other.state_dict()])

    def ours(*args):
        return fairscale.FullyShardedDataParallel(*args, backend=sharding_backend)

    with real_fairscale():
        expected = script(lambda *args: FullyShardedDataParallel(*args, compute_device=device()))
    assert_same(script(ours), expected, 1e-5, "results")
    assert_resumes(lambda seed=0: wrapped(ours, lambda each: ours(each, group), size, seed), tmp_path)


@sizes
@on_ranks(4)
def test_fsdp1(sharding_backend, size):
    group, cls = own_group(groups_of(size)), fsdp.FullyShardedDataParallel
    most = 0.05 if size > 1 else 1e3  # each rank then has another norm, so torch's result depends on its layout

    def script():
        model, other = (
            wrapped(lambda m: cls(m, device_id=device()), lambda m: cls(m, group, device_id=device()), size, seed)
            for seed in (0, 5)
        )
        optimizer, others = sgd(model), sgd(other)
        seen = step_twice(model, optimizer, model.no_sync, lambda: TORCH >= (2, 0) and model.clip_grad_norm_(most))
        with cls.summon_full_params(model):
            seen.append(plain(dict(model.named_parameters())))
        other.load_state_dict(model.state_dict())
        train(other, others, [3])
        return plain([*seen, model.state_dict(), other.state_dict()])

    with contextlib.nullcontext() if on_gpu() else cpu.for_fsdp1(offload=False):
        expected = script()
    fsdp1.install(sharding_backend)
    assert_same(script(), expected, 1e-5, "results")
    model, other = (wrapped(cls, lambda each: cls(each, group), size, seed) for seed in (0, 5))
    optimizer, others = sgd(model), sgd(other)
    train(model, optimizer, [0])
    other.load_state_dict(model.state_dict())
    whole = cls.full_optim_state_dict(model, optimizer, rank0_only=False)
    others.load_state_dict(cls.shard_full_optim_state_dict(whole, other))
    train(model, optimizer, [1])
    train(other, others, [1])
    assert_part_of(other, model, 0)


@pytest.mark.skipif(TORCH < (2, 10), reason="gloo cannot run the stock script with a divide factor")
@on_ranks(4)
def test_fully_shard(sharding_backend):
    from torch.distributed.device_mesh import init_device_mesh

    from anyshard.dropin import fsdp2

    whole = init_device_mesh(device().type, (4,))
    copies = init_device_mesh(device().type, (2, 2), mesh_dim_names=("copies", "experts"))["copies"]

    def script():
        model = wrapped(lambda m: fsdp.fully_shard(m, mesh=whole), lambda m: fsdp.fully_shard(m, mesh=copies), 2)
        model.experts["0"].set_gradient_divide_factor(4)
        model.experts["0"].set_force_sum_reduction_for_comms(True)

        @contextlib.contextmanager
        def no_sync():
            model.set_requires_gradient_sync(False)
            yield
            model.set_requires_gradient_sync(True)

        step_twice(model, sgd(model), no_sync)
        return {name: each.full_tensor() for name, each in model.state_dict().items()}

    expected = plain(script())
    fsdp2.install(sharding_backend)
    assert_same(plain(script()), expected, 1e-5, "weights")
