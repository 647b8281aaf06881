"""`anyshard run` on whole processes."""

import os
import re
import subprocess
import sys

import pytest

from cli.commands import anyshard_command
from ranks import on_gpu
from test_docs import PROJECT, blocks_of, first_command_of

SPAWNING = """
import sys
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

def work(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    idle = DistributedDataParallel(nn.Linear(4, 4))
    model = DistributedDataParallel(nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 16)))
    for _ in range(2):
        model(torch.ones(16)).sum().backward()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


def run(tmp_path, source, *options):
    (tmp_path / "script.py").write_text(source)
    command = [sys.executable, "-m", "anyshard", "run", *options, tmp_path / "script.py", tmp_path]
    done = subprocess.run(command, env=os.environ, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return re.findall("^anyshard: (.*)", done.stderr, re.MULTILINE)


def test_each_model_gets_one_line(tmp_path):
    assert run(tmp_path, SPAWNING, "--backend", "fsdp1") == [
        "Sequential on fsdp1: 2 rank(s), 2 unit(s), 1.06 KiB of 2.12 KiB of weights per rank",
        "Linear on fsdp1: 2 rank(s), 1 unit(s), 40 B of 80 B of weights per rank",
    ]


def test_a_script_that_shards_nothing_gets_a_warning(tmp_path):
    (line,) = run(tmp_path, "raise SystemExit(0)")
    assert line.startswith("warning: nothing was sharded")


WASTEFUL = """
import copy, os, sys
import torch
import torch.distributed as dist
from torch import nn

class Teacher(nn.Linear):
    pass

def work(rank):
    dist.init_process_group("gloo", f"file://{sys.argv[1]}/store", rank=rank, world_size=2)
    is_wasteful = not os.environ["FRUGAL"]
    net = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4)), *[nn.Linear(32, 256)] * is_wasteful)
    if is_wasteful:
        average, teacher = copy.deepcopy(net), Teacher(64, 64)
        shadow = [each.detach().clone() for each in net.parameters()]
    model = nn.parallel.DistributedDataParallel(net)
    scripted = torch.jit.script(nn.Linear(1, 1))
    sharded_average = copy.deepcopy(model.module)
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        if is_wasteful:
            with model.no_sync():
                model(torch.ones(32)).sum().backward()
        model(torch.ones(32)).sum().backward()
        optimizer.step()

if __name__ == "__main__":
    torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""


@pytest.mark.parametrize("is_frugal", [False, True])
def test_the_first_step_is_followed_by_the_peak_and_by_what_is_whole(is_frugal, tmp_path, monkeypatch):
    monkeypatch.setenv("FRUGAL", "1" * is_frugal)
    _, peak, *whole = run(tmp_path, WASTEFUL, "--backend", "fsdp1")
    assert re.fullmatch(r"up to its first step, rank 0 has peaked at [\d.]+ [MG]iB of host memory.*", peak)
    expected = [
        "49.50 KiB of tensors with the shapes of Sequential's weights",
        "49.50 KiB of a second Sequential, such as an average",
        "49.50 KiB of Sequential's gradients, which add up under no_sync",
        "33.00 KiB of weights while the unit '4' runs, which has 67% of Sequential",
        "16.25 KiB of Teacher, which was never wrapped",
    ] * (not is_frugal)
    assert len(whole) == len(expected), whole
    for line, start in zip(whole, expected):
        assert line.startswith(f"whole on each rank: {start}")


def test_a_module_runs_as_python_would_run_it(tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools/__init__.py").write_text("NAME = 'relative'")
    (tmp_path / "tools/__main__.py").write_text("import sys; from . import NAME; print(NAME, __name__, *sys.argv)")
    command = [sys.executable, "-m", "anyshard", "run", "--backend", "ddp", "-m", "tools", "-m", "--backend", "x"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == f"relative __main__ {tmp_path}/tools/__main__.py -m --backend x\n", done.stderr


def test_a_script_knows_its_whole_path_as_under_python(tmp_path):
    (tmp_path / "train.py").write_text("print(__file__)")
    command = [sys.executable, "-m", "anyshard", "run", "train.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert done.stdout == f"{tmp_path}/train.py\n", done.stderr


@pytest.mark.parametrize("program", [["-m", "no.such_module"], ["-m", "."], ["absent.py"]])
def test_a_program_that_is_not_there_is_bad_input(program):
    done = anyshard_command("run", *program)
    assert done.status == 2 and repr(program[-1]) in done.err


@pytest.mark.skipif('config.getoption("--quick")', reason="it starts four ranks, and each imports torch anew")
@pytest.mark.skipif(on_gpu(), reason="the script chooses its own device")
def test_the_command_of_the_page_runs(tmp_path):
    _, *arguments = first_command_of("which-way-in")
    command = [sys.executable, "-m", "torch.distributed.run", *arguments, "--steps", "1", "--output-dir", tmp_path]
    done = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True, timeout=300)
    shown = blocks_of("which-way-in", "console")[0].splitlines()[1]
    assert done.returncode == 0 and shown.replace("fsdp2", "fsdp1") in done.stderr, done.stderr


@pytest.mark.parametrize("name", ["__main__", "__mp_main__", "__main__.train"])
def test_the_running_program_is_refused_as_a_module(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "__main__.py").touch()  # which `python -m __main__` does not run either
    monkeypatch.setitem(sys.modules, "__mp_main__", sys.modules["__main__"])
    done = anyshard_command("run", "-m", name)
    assert done.status == 2 and "names the running program" in done.err
