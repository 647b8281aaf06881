"""`anyshard run` on whole processes."""

import os
import re
import subprocess
import sys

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
