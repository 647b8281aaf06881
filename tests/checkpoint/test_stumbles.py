"""Background saves that fail, and ranks that see different saves."""

import multiprocessing
import os
import shutil
import socket
import subprocess
import sys
import threading

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import anyshard
from anyshard import ShardedModel, ShardingError
from anyshard.checkpoint import loading, sameness
from anyshard.formats.detect import Hints, open_checkpoint
from formats.samples import assert_same_tensors, cli
from parity import seeded
from ranks import TIMEOUT, from_all, on_ranks, rank

KINDS = pytest.mark.parametrize("parameters", ["local", "global"])
JOB = """
import atexit, os, resource, sys, torch, anyshard
log = open(f"{sys.argv[1]}/log{os.environ['RANK']}", "w")
atexit.register(log.write, "cleaned up")
anyshard.init("cpu", timeout=60)
model = anyshard.ShardedModel(torch.nn.Linear(300, 300))
resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
model.save(sys.argv[1] + "/last", blocking=False)
"""


def layers():
    return nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))


def environments():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
    return [{**shared, "RANK": index, "LOCAL_RANK": index} for index in "01"]


def test_a_script_whose_last_save_fails_says_so_and_fails_after_its_clean_up(tmp_path):
    command = [sys.executable, "-c", JOB, str(tmp_path)]
    jobs = [
        subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE, text=True) for env in environments()
    ]
    try:
        for index, job in enumerate(jobs):
            said = job.communicate(timeout=TIMEOUT)[1]
            assert job.returncode == 1 and "background save" in said and "File too large" in said
            assert (tmp_path / f"log{index}").read_text() == "cleaned up"
    finally:
        for job in jobs:
            job.kill()


def end_with_a_save(env, folder, parameters, ending):
    os.environ.update(env)
    anyshard.init("cpu", timeout=60)
    # Large enough for the writer to need its thread pool.
    model = ShardedModel(seeded(lambda: nn.Linear(2048, 2048)), parameters=parameters)
    future = model.save(folder, blocking=False)
    if ending == "handled":
        future.exception()
    elif ending == "destroyed":
        torch.distributed.destroy_process_group()


@KINDS
@pytest.mark.parametrize(("ending", "status"), [("saved", 0), ("destroyed", 0), ("handled", 0), ("failed", 1)])
def test_a_forked_job_ends_with_its_save(tmp_path, parameters, ending, status):
    folder, fork = tmp_path / "last", multiprocessing.get_context("fork")
    if ending in ("handled", "failed"):
        folder.touch()
    jobs = [fork.Process(target=end_with_a_save, args=(env, folder, parameters, ending)) for env in environments()]
    for job in jobs:
        job.start()
    for job in jobs:
        job.join(TIMEOUT)
        job.kill()
    assert [job.exitcode for job in jobs] == [status] * 2
    if not folder.is_file():
        saved = {name: tensor.whole() for name, tensor in open_checkpoint(folder, Hints()).tensors.items()}
        assert_same_tensors(saved, seeded(lambda: nn.Linear(2048, 2048)).state_dict())


def catch(future):
    with pytest.raises(ShardingError, match="is a file"):
        future.result()


@KINDS
@on_ranks(2)
def test_after_a_handled_failure_the_next_call_goes_ahead(tmp_path, parameters):
    model = ShardedModel(layers(), parameters=parameters)
    (tmp_path / "bad").touch()
    heard = threading.Event()
    ways = {
        "result": catch,
        "one rank": lambda future: rank() == 0 or future.exception(),
        "callback": lambda future: future.add_done_callback(lambda done: done.exception() and heard.set()),
    }
    for name, handle in ways.items():
        handle(model.save(tmp_path / "bad", blocking=False))
        model.save(tmp_path / name, extra=name)
        handle(model.save(tmp_path / "bad", blocking=False))
        assert model.load(tmp_path / name) == name
    assert heard.is_set() and not model.save(tmp_path / "bad", blocking=False).cancel()
    with pytest.raises(ShardingError, match=r"background save .* is a file.* load\(\) has done nothing"):
        model.load(tmp_path / "result")
    for odd in ({"blocking": bool(rank())}, {"trained_only": bool(rank())}):
        with pytest.raises(ShardingError, match="Pass the same on all"):
            model.save(tmp_path / "odd", **odd)


def write_on_each_host(folder, state):
    """One save in each format, under the same relative paths."""
    folder.mkdir()
    os.chdir(folder)
    save_file(state, "weights.safetensors")
    torch.save(state, "new.pt")
    torch.save(state, "old.pt", _use_new_zipfile_serialization=False)
    cli("convert", "new.pt", "ours")
    cli("convert", "new.pt", "theirs", "--to", "dcp")
    return "weights.safetensors", "new.pt", "old.pt", "ours", "theirs"


@KINDS
@on_ranks(3)
def test_ranks_that_see_different_saves_load_neither(tmp_path, parameters):
    model, before = ShardedModel(seeded(layers), parameters=parameters), seeded(layers).state_dict()
    state, stale = seeded(layers, 1).state_dict(), seeded(layers, 1).state_dict()
    stale["0.weight"][0, 0] += rank() == 2  # in a range that this rank does not read
    for name in write_on_each_host(tmp_path / f"stale{rank()}", stale):
        with pytest.raises(ShardingError, match="one save on rank 0 and another on rank 2"):
            model.load(name)
    with pytest.raises(ShardingError, match="another on rank 2"):
        ShardedModel(layers(), parameters=parameters, init="weights.safetensors")
    with pytest.raises(ShardingError, match="others on rank 2"):
        model.load_state_dict(stale)
    torch.save({"model": state, "step": rank()}, "steps.pt")
    with pytest.raises(ShardingError, match="another on ranks 1, 2"):
        model.load("steps.pt")
    torch.testing.assert_close(dict(model.state_dict()), before, check_device=False)
    names = write_on_each_host(tmp_path / f"copy{rank()}", state)
    from_all(None)
    os.chdir(tmp_path / f"copy{rank() // 2}")  # two ranks share a host
    for name in names:
        model.load_state_dict(before)
        model.load(name)
        torch.testing.assert_close(dict(model.state_dict()), state, check_device=False)


@on_ranks(2)
def test_a_shared_file_is_not_read_twice_nor_replaced_unnoticed(tmp_path):
    model, path = ShardedModel(seeded(layers)), tmp_path / "model.safetensors"
    if rank() == 0:
        save_file(seeded(layers, 1).state_dict(), path)
        save_file(seeded(layers, 2).state_dict(), tmp_path / "newer")
    sameness._checksum = None
    model.load(path)
    check = loading.check_fit
    if rank() == 1:  # another job saves just now
        loading.check_fit = lambda *arguments: (check(*arguments), shutil.move(tmp_path / "newer", path))
    with pytest.raises(ShardingError, match="written to while it was read"):
        model.load(path)
    torch.testing.assert_close(dict(model.state_dict()), seeded(layers, 1).state_dict(), check_device=False)
