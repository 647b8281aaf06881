"""Joining a launcher's job, and the devices and groups that a model is refused on. tests/gpu has the choice of GPU."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from anyshard import ShardedModel, ShardingError
from anyshard.versions import groups
from parity import TORCH, pair, train_both
from ranks import device, on_ranks, rank, run_as_launched, world


def srun(index, tasks=2):
    return {"SLURM_STEP_NUM_TASKS": tasks, "SLURM_PROCID": index, "SLURM_LOCALID": index}


def place_in_job():
    anyshard.init("cpu", timeout=60)
    dist.all_reduce(count := torch.ones(1))
    assert count.item() == world()
    return rank(), world()


LAUNCHES = {
    "srun": srun,
    "srun torchrun": lambda index: {**srun(0, tasks=3), "RANK": index, "WORLD_SIZE": 2},
    "mpirun in Slurm": lambda index: {**srun(0, tasks=3), "OMPI_COMM_WORLD_RANK": index, "OMPI_COMM_WORLD_SIZE": 2},
}


@pytest.mark.parametrize("launch", LAUNCHES)
def test_init_joins_the_launchers_job(launch):
    assert run_as_launched([LAUNCHES[launch](index) for index in (1, 0)], place_in_job) == [(1, 2), (0, 2)]


def test_a_batch_script_or_a_single_task_is_a_job_of_one():
    batch_script = {"SLURM_NTASKS": 8, "SLURM_PROCID": 0, "SLURM_LOCALID": 0}
    assert run_as_launched([batch_script, srun(0, tasks=1)], place_in_job) == [(0, 1), (0, 1)]


def test_tasks_with_no_address_are_refused():
    def job():
        with pytest.raises(ShardingError, match=r"one of 2 tasks.*MASTER_ADDR"):
            ShardedModel(nn.Linear(1, 1))

    run_as_launched([{**srun(0), "MASTER_ADDR": None}, {**srun(1), "MASTER_PORT": None}], job)


class Elsewhere(torch.Tensor):
    """It has no memory, so its device need not exist."""

    @staticmethod
    def __new__(cls):
        return torch.Tensor._make_wrapper_subclass(cls, (2,), device="ve:0")

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError(f"{function} has touched a tensor on a device that we do not support")


@on_ranks(2)
def test_a_model_on_another_kind_of_device_is_refused_on_every_rank():
    for table in ("_parameters", "_buffers"):
        for options in ({}, {"device": device()}):
            module = nn.Linear(2, 2)
            getattr(module, table)["extra"] = Elsewhere() if rank() == 1 else torch.ones(2)
            with pytest.raises(ShardingError, match="'extra' is on ve:0, and anyshard runs only on CUDA"):
                ShardedModel(module, **options)


@pytest.mark.core
@on_ranks(2)
def test_a_group_may_be_in_torchs_debugging_wrapper():
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    group = dist.new_group(timeout=groups.timeout_of(dist.group.WORLD) / 4)
    dist.set_debug_level(dist.DebugLevel.OFF)  # the wrapper stays
    assert groups.timeout_of(group) == groups.timeout_of(dist.group.WORLD) / 4
    train_both(*pair(process_group=group), steps=[0])


@pytest.mark.gpu
@pytest.mark.core
@pytest.mark.skipif(TORCH < (2, 1), reason="torch 2.0 has no such name")
@on_ranks(2)
def test_a_group_may_have_a_backend_for_each_device():
    train_both(*pair(process_group=dist.new_group(backend="cpu:gloo,cuda:nccl")), steps=[0])
