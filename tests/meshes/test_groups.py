"""Jobs in which each group of ranks has a sharded model of its own: legacy model parallelism, and pipelines."""

import shutil

import pytest
import torch
import torch.distributed as dist
from fairscale.nn import model_parallel
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.checkpoint import last_save
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.groups import parts_in
from meshes.mixtures import assert_part_of, groups_of, own_group, sgd
from parity import TORCH, WIDTH, Block, assert_close, seeded, vector_loss, vectors
from ranks import device, on_ranks, rank, run_on_ranks


@pytest.mark.core
@on_ranks(4)
def test_fairscales_model_parallel_layers(backend, tmp_path):
    model_parallel.initialize_model_parallel(2, ddp_backend=dist.get_backend())
    place, batch = model_parallel.get_model_parallel_rank(), model_parallel.get_data_parallel_rank()

    def cut(seed):
        torch.manual_seed(seed)
        up = model_parallel.ColumnParallelLinear(WIDTH, 6, gather_output=False, keep_master_weight_for_test=True)
        down = model_parallel.RowParallelLinear(6, WIDTH, input_is_parallel=True, keep_master_weight_for_test=True)
        module = nn.Sequential(Block(), up, nn.Tanh(), down).to(device())
        return ShardedModel(module, backend=backend, process_group=model_parallel.get_data_parallel_group())

    model, plain = cut(0), nn.Sequential(Block(), nn.Linear(WIDTH, 6), nn.Tanh(), nn.Linear(6, WIDTH)).to(device())
    plain[0].load_state_dict(model.module[0].state_dict())
    for index in 1, 3:
        plain[index].load_state_dict({"weight": model.module[index].master_weight, "bias": 0 * plain[index].bias})
    optimizer, plains = sgd(model), sgd(plain)
    for step in range(3):
        vector_loss(model, step, batch).backward()
        (sum(vector_loss(plain, step, index) for index in range(2)) / 2).backward()
        for each in optimizer, plains:
            each.step()
            each.zero_grad()
        model.save(tmp_path, optimizer)
        model = cut(1 + step)
        model.load(tmp_path, optimizer := sgd(model))
    assert_close(model.module[1].weight.detach(), plain[1].weight.chunk(2)[place])
    assert_close(model(vectors()), plain(vectors()))


def of_own_group(seed=0, size=2, **options):
    group = own_group(groups_of(size))
    return ShardedModel(seeded(Block, seed + rank()).to(device()), process_group=group, **options)


def test_groups_that_save_to_one_folder_are_never_mixed(tmp_path):
    last, uneven, lone, signalled = (tmp_path / name for name in ("last", "uneven", "lone", "signalled"))

    def first_job():
        ShardedModel(seeded(Block)).save(last)
        model = of_own_group()
        model.save(last, blocking=False).result()
        model.save(uneven)
        last_save.save(model._sharded, "save()", signalled, None, None, False)
        if rank() % 2 == 0:
            model.save(uneven)
            model.save(lone)
        dist.barrier()
        assert_part_of(of_own_group(10, init=last), model, 0)

    def second_job():
        model, expected = of_own_group(10), seeded(Block, rank() % 2)
        model.load(last)
        assert_part_of(model, expected, 0)
        for folder, problem in (uneven, "from different saves"), (signalled, "may be of different steps"):
            with pytest.raises(ShardingError, match=problem):
                model.load(folder)
            model.load(parts_in(folder)[rank() % 2])
            assert_part_of(model, expected, 0)
        if rank() % 2:
            with pytest.raises(ShardingError, match="and none of ranks 1, 3"):
                model.load(lone)
        whole = ShardedModel(seeded(Block, 5))
        with pytest.raises(ShardingError, match="parts of 2 groups"):
            whole.load(last)
        whole.load(lone)
        assert_part_of(whole, seeded(Block), 0)
        of_own_group(size=1).save(last)
        dist.barrier()
        assert len(parts_in(last)) == 4
        whole.save(last)

    run_on_ranks(4, first_job)
    run_on_ranks(4, second_job)
    assert not parts_in(last)
    assert open_checkpoint(lone, Hints()).tensors.keys() == open_checkpoint(last, Hints()).tensors.keys()
    shutil.copytree(lone, last, dirs_exist_ok=True)  # as if a job had ended before it removed the older save
    with pytest.raises(ShardingError, match="holds two checkpoints"):
        open_checkpoint(last, Hints())


@pytest.mark.skipif(TORCH < (2, 6), reason="earlier pipelines need examples of each stage's inputs")
@pytest.mark.parametrize(
    ("schedule", "is_drop_in"), [("ScheduleGPipe", False), ("Schedule1F1B", False), ("Schedule1F1B", True)]
)
@on_ranks(4)
def test_each_stage_of_a_pipeline_may_be_a_sharded_model(backend, schedule, is_drop_in):
    from torch.distributed import fsdp, pipelining
    from torch.distributed.device_mesh import DeviceMesh

    from anyshard.dropin import fsdp2

    index, batch = divmod(rank(), 2)
    data, pipeline = own_group([[0, 1], [2, 3]]), own_group([[0, 2], [1, 3]])
    plain, stages = (
        seeded(lambda: nn.Sequential(*(nn.Sequential(Block(), Block()) for _ in range(2)))).to(device()) for _ in "ab"
    )
    if is_drop_in:
        fsdp2.install(backend)
        for module in *stages[index], stages[index]:
            model = fsdp.fully_shard(module, mesh=DeviceMesh.from_group(data, device().type))
    else:
        model = ShardedModel(stages[index], backend=backend, process_group=data)
    stage = pipelining.PipelineStage(model, index, 2, device(), group=pipeline)
    runner = getattr(pipelining, schedule)(stage, 4, loss_fn=nn.functional.mse_loss)
    optimizers = sgd(model), sgd(plain)
    for step in range(3):
        if index == 0:
            runner.step(vectors(step, batch))
        else:
            runner.step(target=vectors(step, 2 + batch))
        losses = [nn.functional.mse_loss(plain(vectors(step, at)), vectors(step, 2 + at)) for at in range(2)]
        (sum(losses) / 2 * (1 if TORCH >= (2, 7) else 4)).backward()  # earlier releases sum over microbatches
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_part_of(model, plain[index])
