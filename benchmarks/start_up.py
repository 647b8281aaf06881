"""How long it takes to import anyshard, and how planning and construction grow with the number of tensors.

Run it with `torchrun --nproc-per-node 2 benchmarks/start_up.py`.
"""

from __future__ import annotations

import argparse
import functools
import gc
import itertools
import statistics
import subprocess
import sys
import time
from typing import Callable

import torch.distributed as dist
from torch import nn

import anyshard
from anyshard.plan.build import make_plan

COUNTS = (1_000, 10_000)
TENSORS_PER_BLOCK = 10
COMMANDS = {
    "python": ("-c", "pass"),
    "import anyshard": ("-c", "import anyshard"),
    "anyshard --help": ("-m", "anyshard", "--help"),
    "import torch": ("-c", "import torch"),
}


class Block(nn.Sequential):
    def __init__(self) -> None:
        super().__init__(*(nn.Linear(8, 8) for _ in range(TENSORS_PER_BLOCK // 2)))


def seconds(action: Callable[..., object], *arguments: object) -> float:
    started = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - started


def run_python(*arguments: str) -> None:
    subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def growth(action: Callable[[nn.Module], object], repeats: int) -> str:
    times: dict[int, list[float]] = {count: [] for count in COUNTS}
    for count in COUNTS * repeats:
        module = nn.Sequential(*(Block() for _ in range(count // TENSORS_PER_BLOCK)))
        gc.collect()
        dist.barrier()
        times[count].append(seconds(action, module))
    few, many = (statistics.median(each) for each in times.values())
    return f"{few:.2f} s for {COUNTS[0]:,} tensors, {many:.2f} s for {COUNTS[1]:,}: {many / few:.1f} times"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--backends", nargs="+", default=["fairscale", "fsdp1", "fsdp2"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    anyshard.init(args.device, timeout=600)
    ranks, say = dist.get_world_size(), print if dist.get_rank() == 0 else lambda text: None
    if dist.get_rank() == 0:
        for label, command in COMMANDS.items():
            say(f"{label}: {statistics.median(seconds(run_python, *command) for _ in range(args.repeats)):.2f} s")
    config = anyshard.ShardConfig()
    say("planning: " + growth(lambda module: make_plan(module, config, "fsdp2", ranks, ranks, ()), args.repeats))
    for backend, parameters in itertools.product(args.backends, ("global", "local")):
        wrap = functools.partial(anyshard.ShardedModel, backend=backend, parameters=parameters)
        say(f"{backend}, {parameters} parameters: {growth(wrap, args.repeats)}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
