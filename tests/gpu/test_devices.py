"""Which GPU a rank takes. Each process starts as a launcher would start it, with no GPU chosen."""

import os

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
import simulator
from anyshard import ShardedModel, ShardingError
from anyshard.versions import nccl
from parity import TORCH, pair, token_loss
from ranks import device, on_ranks, rank, run_as_launched

pytestmark = [
    pytest.mark.simulated,
    pytest.mark.skipif(torch.cuda.device_count() < 4, reason="the choices differ only among four GPUs"),
]
needs_binding = pytest.mark.skipif(TORCH < (2, 3), reason="a group has no bound device before torch 2.3")


def spawned(index):
    return {"RANK": index, "WORLD_SIZE": 2}


def torchrun(index):
    """Local ranks differ from ranks, so that it shows which was used."""
    return {**spawned(index), "LOCAL_RANK": 2 + index, "TORCHELASTIC_RUN_ID": "job"}


def srun(index):
    return {"SLURM_STEP_NUM_TASKS": 2, "SLURM_PROCID": index, "SLURM_LOCALID": 2 + index}


ONE_TASK = {"SLURM_STEP_NUM_TASKS": 1, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
LAUNCHES = {
    "torchrun": (torchrun, [2, 3]),
    "srun": (srun, [2, 3]),
    "srun torchrun": (lambda index: {**ONE_TASK, **torchrun(index)}, [2, 3]),
    "srun of a script that spawns": (lambda index: {**ONE_TASK, **spawned(index)}, [0, 1]),
}


def own_rank():
    return int(os.environ.get("RANK", os.environ.get("SLURM_PROCID")))


def make_group(**options):
    dist.init_process_group("nccl", rank=own_rank(), world_size=2, **options)


def gpus_taken(launch, start, make=lambda: nn.Linear(2, 2)):
    def job():
        start()
        model = ShardedModel(make(), backend="ddp")
        model(torch.ones(2, device="cuda")).sum().backward()
        assert anyshard.init() == model.weight.device
        (used,) = simulator.contexts()
        assert used == model.weight.device.index
        return used

    return run_as_launched([launch(0), launch(1)], job)


@pytest.mark.parametrize("start", [anyshard.init, make_group], ids=["init", "own group"])
@pytest.mark.parametrize("name", LAUNCHES)
def test_a_rank_takes_the_gpu_of_its_local_rank(name, start):
    launch, expected = LAUNCHES[name]
    assert gpus_taken(launch, start) == expected


def see_one_gpu():
    simulator.context.COUNT = 1
    os.environ["NCCL_HOSTID"] = str(own_rank())  # they are different GPUs


@pytest.mark.parametrize("launch", [srun, lambda index: {**torchrun(index), "CUDA_VISIBLE_DEVICES": index}])
def test_a_rank_may_see_only_its_own_gpu(launch):
    assert gpus_taken(launch, see_one_gpu) == [0, 0]


def test_torchrun_with_too_few_gpus_is_refused():
    def job():
        see_one_gpu()
        with pytest.raises(ShardingError, match="needs GPU 2, but torch sees 1"):
            anyshard.init()

    run_as_launched([torchrun(0)], job)


def test_a_gpu_that_the_script_has_chosen_is_kept():
    assert gpus_taken(torchrun, lambda: torch.cuda.set_device(1 + own_rank())) == [1, 2]
    assert gpus_taken(torchrun, lambda: (torch.cuda.set_device(own_rank()), make_group())) == [0, 1]
    assert gpus_taken(torchrun, lambda: None, lambda: nn.Linear(2, 2).cuda(own_rank())) == [0, 1]


@needs_binding
def test_a_bound_group_decides():
    def start():
        make_group(device_id=torch.device("cuda", 1 - own_rank()))
        with pytest.raises(ShardingError, match="run on cuda:3, but its process group is bound to"):
            ShardedModel(nn.Linear(2, 2), device="cuda:3")

    assert gpus_taken(torchrun, start) == [1, 0]


@needs_binding
def test_init_binds_a_group_that_would_bind_itself(monkeypatch):
    def start():
        assert anyshard.init() == dist.group.WORLD.bound_device_id

    monkeypatch.setattr(nccl, "_BINDS_ITSELF", True)
    assert gpus_taken(srun, start) == [2, 3]


@needs_binding
@on_ranks(5)
def test_hybrid_within_a_bound_group_needs_no_rank_outside():
    dist.group.WORLD.bound_device_id = device()
    group = dist.new_group([0, 1, 2, 3])
    if rank() < 4:
        model, _ = pair(process_group=group, strategy="hybrid", shard_size=2)
        token_loss(model, 0, rank()).backward()


def test_the_cpu_is_refused_on_a_group_of_nccl():
    def job():
        anyshard.init()
        with pytest.raises(ShardingError, match="cannot use a process group of nccl"):
            ShardedModel(nn.Linear(2, 2), device="cpu")

    run_as_launched([{}], job)
