"""What one rank does alone, while the others are in the next forward, in a barrier, or finished."""

import copy
import gc
import os
import subprocess
import sys
import time

import pytest
import safetensors.torch
import torch
import torch.distributed as dist

import anyshard
from anyshard import ShardingError
from anyshard.ranks import rendezvous
from parity import Net, seeded, tokens
from ranks import device, on_gpu, on_ranks, rank
from under_ddp import Job, assert_as_under_ddp, plain, sharding


@pytest.fixture(autouse=True)
def _little_patience(monkeypatch):
    """Going on alone is right at any time, so this changes only how long the tests take."""
    monkeypatch.setattr(rendezvous, "PATIENCE", 0.1)


def read(job):
    weight = job.module.blocks[1].up.weight
    return float(weight.detach().cpu().numpy().std()), weight.abs().mean(), weight.grad.norm(), (weight * 2 + 1)[1]


def save(job):
    torch.save({"model": job.module.state_dict(), "optimizer": job.optimizer.state_dict()}, job.folder / "all.pt")
    safetensors.torch.save_file(job.module.blocks.state_dict(), job.folder / "blocks.safetensors")
    saved = torch.load(job.folder / "all.pt", map_location="cpu")
    return (
        saved["model"],
        saved["optimizer"]["state"],
        dict(sorted(safetensors.torch.load_file(job.folder / "blocks.safetensors").items())),
    )


def evaluate(job):
    with torch.no_grad():
        results = [job.module.eval()(tokens(step, 9)) for step in range(2)]
    return results, job.module.train()(tokens(3, 9)).detach()


def keep_copies(job):
    if not hasattr(job, "first"):
        job.first, job.average = copy.deepcopy(job.module), [p.detach().clone() for p in job.model.parameters()]
    for average, p in zip(job.average, job.model.parameters()):
        average.lerp_(p.detach(), 0.5)
    return job.first(tokens(0, 9)).detach(), job.average


def evaluate_other_weights(job):
    backups = [p.detach().clone() if index % 2 else plain(p) for index, p in enumerate(job.model.parameters())]
    with torch.no_grad():
        for p in job.model.parameters():
            p.mul_(0.5)
        result = job.module(tokens(0, 9))
        for p, backup in zip(job.model.parameters(), backups):
            p.copy_(backup)
    return result


def saliency(job):
    x = torch.ones(2, 7, device=device(), requires_grad=True)
    return torch.autograd.grad(job.module.blocks[0](x).square().sum(), x)


ALONE = [read, save, evaluate, keep_copies, evaluate_other_weights, saliency]


@pytest.mark.parametrize("others", ["go on", "wait in a barrier"])
@pytest.mark.parametrize("work", [pytest.param(w, marks=[pytest.mark.core] * (w in (save, evaluate))) for w in ALONE])
@on_ranks(3)
def test_after_each_step(work, others, tmp_path):
    def script(job):
        job.folder, lone = tmp_path, 0 if others == "go on" else 2

        def after_step():
            result = plain(work(job)) if rank() == lone else None
            if others != "go on":
                dist.barrier()
            return result

        return job.train(3, after_step=after_step)

    assert_as_under_ddp(script, "fsdp1" if others == "go on" else "fairscale")


@on_ranks(3)
def test_evaluating_alone_on_each_backend(backend):
    def script(job):
        return job.train(3, after_step=lambda: evaluate(job) if rank() == 1 else None)

    assert_as_under_ddp(script, backend)


@on_ranks(3)
def test_a_slow_reader_never_gets_newer_values():
    """The others clip, and would step, while it reads."""

    def script(job):
        def before_step():
            time.sleep(0.3 * (rank() == 0))
            seen = plain([p.grad for p in job.model.parameters()]) if rank() == 0 else None
            return seen, torch.nn.utils.clip_grad_norm_(job.model.parameters(), 0.05)

        return job.train(before_step=before_step)

    assert_as_under_ddp(script, "fsdp1")


@on_ranks(3)
def test_evaluation_with_uneven_batches(sharding_backend):
    def script(job):
        def after_step():
            with torch.no_grad():
                return [job.module(tokens(step, rank())) for step in range(2 * rank())]

        return job.train(after_step=after_step)

    assert_as_under_ddp(script, sharding_backend)


@on_ranks(2)
def test_an_edit_on_one_rank_is_an_error_on_all_until_it_is_broadcast():
    job = Job(sharding("fsdp1"))
    bias = job.module.head.bias
    if rank() == 0:
        bias.data.add_(1)
    with pytest.raises(ShardingError, match=r"different values of .*'head.bias'.*dist.broadcast"):
        job.train(1)
    dist.broadcast(bias.data, 0)
    assert torch.equal(bias.detach(), seeded(Net).head.bias.to(device()) + 1)
    job.train(1)


@on_ranks(3)
def test_a_rank_that_skips_a_backward_is_named_on_every_rank():
    job = Job(sharding("fsdp1"))
    job.train(1)
    loss = job.loss()
    with pytest.raises(ShardingError, match=r"(?=.*rank 1 at optimizer.step\(\))(?=.*ranks 0, 2 at backward\(\))"):
        job.optimizer.step() if rank() == 1 else loss.backward()


ENDING = """
import atexit, os, sys, time, torch, torch.distributed as dist, anyshard
device = anyshard.init("cpu", timeout=60)
torch.manual_seed(0)
model = anyshard.shard(torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Linear(5, 5)), backend="fsdp1")
optimizer = torch.optim.Adam(model.parameters())
model(torch.ones(5)).sum().backward()
optimizer.step()
expected, is_first = model(torch.ones(5)).detach(), dist.get_rank() == 0
if sys.argv[1] == "finish":
    dist.destroy_process_group()
    if is_first:
        atexit.register(lambda: print("at exit", len(model.state_dict()["0.bias"].tolist()), file=sys.stderr))
        time.sleep(1)
        torch.save(model.state_dict(), "last.pt")
        plain = torch.nn.Sequential(torch.nn.Linear(5, 5), torch.nn.Linear(5, 5))
        plain.load_state_dict(torch.load("last.pt"))
        assert torch.allclose(plain(torch.ones(5)), expected) and torch.allclose(model(torch.ones(5)), expected)
elif is_first:
    time.sleep(1)
    dist.barrier() if sys.argv[1] == "exit" else torch.save(model.state_dict(), "last.pt")
else:
    {"die": lambda: os._exit(3), "fail": lambda: sys.exit(1), "exit": sys.exit}[sys.argv[1]]()
"""


@pytest.mark.skipif(on_gpu(), reason="its ranks are on the CPU")
@pytest.mark.parametrize(
    ("ending", "statuses", "message"),
    [
        pytest.param("finish", [0, 0], "at exit 5", marks=pytest.mark.core),
        ("die", [1, 3], "Rank 1 has died"),
        ("fail", [1, 1], "Rank 1 has died"),
        ("exit", [1, 0], "RuntimeError"),
    ],
)
def test_at_the_end_of_a_script(ending, statuses, message, tmp_path):
    store = dist.TCPStore("127.0.0.1", 0, 2, True, wait_for_workers=False)
    port = store.port
    del store
    place = {**os.environ, "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", ENDING, ending],
            cwd=tmp_path,
            env={**place, "RANK": str(index)},
            stderr=subprocess.PIPE,
            text=True,
        )
        for index in range(2)
    ]
    try:
        errors = [each.communicate(timeout=55)[1] for each in ranks]
    finally:
        for each in ranks:
            each.kill()
    assert [each.returncode for each in ranks] == statuses, errors
    assert message in errors[0]


@on_ranks(2)
def test_the_forms_for_rank_0_and_our_own_checkpoints(sharding_backend, tmp_path):
    job, other = Job(sharding(sharding_backend)), anyshard.shard(seeded(Net, 5))
    job.train()
    other.load_state_dict(job.model.state_dict(rank0_only=True))
    torch.testing.assert_close(plain(other.state_dict()), plain(job.model.state_dict()))
    job.model.save(tmp_path, job.optimizer)
    resumed, local = (
        Job(sharding("fsdp1"), units=[]),
        Job(lambda module: anyshard.ShardedModel(module, parameters="local")),
    )
    for each in (resumed, local):
        each.model.load(tmp_path, each.optimizer)
        each.steps = job.steps
    for each in (job, resumed, local):
        each.train()
        torch.testing.assert_close(plain(each.model.state_dict()), plain(job.model.state_dict()))


@on_ranks(2)
def test_a_model_that_only_one_rank_still_has_disturbs_no_other():
    old = anyshard.ShardedModel(torch.nn.Linear(4, 4), timeout=10)
    if rank() == 0:
        old.weight.data.fill_(1)
    else:
        del old
        gc.collect()
    model = anyshard.ShardedModel(torch.nn.Linear(4, 4), timeout=10)
    model(torch.ones(4, device=device())).sum().backward()
    assert model.bias.grad.tolist() == [1] * 4
    assert rank() == 1 or old.weight.tolist() == [[1] * 4] * 4
