"""How much of the communication a step hides: `python -m benchmarks.network`. It needs root and iproute2.

Two network namespaces stand for two hosts, with 100 Mbit/s each way between them. Sleeps stand for a device's work.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard

import anyshard

_UNITS, _WIDTH, _FORWARD_SECONDS, _MICRO_BATCHES = 8, 512, 0.05, 4
_WIRE, _DDP = "wire", "DDP, 1 MiB buckets"
Step = Callable[[], None]


class _Work(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        time.sleep(_FORWARD_SECONDS)
        return x.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        time.sleep(2 * _FORWARD_SECONDS)
        return gradient


class _Layer(nn.Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return _Work.apply(super().forward(x))


def _build() -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(*(_Layer(_WIDTH, _WIDTH) for _ in range(_UNITS)))


def _by_hand() -> nn.Module:
    module = _build()
    for each in (*module, module):
        fully_shard(each)
    return module


def _step_of(model: Any, micro_batches: int = 1, block: Any = contextlib.nullcontext) -> Step:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def step() -> None:
        for left in reversed(range(micro_batches)):
            with block() if left else contextlib.nullcontext():
                model(torch.randn(4, _WIDTH)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def _ddp() -> nn.Module:
    return nn.parallel.DistributedDataParallel(_build(), bucket_cap_mb=1)


def _two_ranks() -> dict[str, Step]:
    ours = {
        f"anyshard on {name}": anyshard.ShardedModel(_build(), backend=name) for name in ("fsdp2", "fsdp1", "fairscale")
    }
    models = {_DDP: _ddp(), "No communication": _build(), "FSDP2 by hand": _by_hand(), **ours}
    return {name: _step_of(model) for name, model in models.items()}


def _hybrid() -> dict[str, Step]:
    ddp, each, whole, sharded = _ddp(), *(anyshard.ShardedModel(_build(), strategy="hybrid") for _ in range(3))
    return {
        _DDP: _step_of(ddp, _MICRO_BATCHES, ddp.no_sync),
        "Hybrid": _step_of(each, _MICRO_BATCHES),
        "Hybrid, no_sync()": _step_of(whole, _MICRO_BATCHES, whole.no_sync),
        "Hybrid, no_sync(sharded=True)": _step_of(sharded, _MICRO_BATCHES, lambda: sharded.no_sync(sharded=True)),
    }


def _bytes_sent() -> int:
    return int(Path(f"/sys/class/net/{_WIRE}/statistics/tx_bytes").read_text())


def _rank(steps: int) -> None:
    anyshard.init("cpu", timeout=200)
    contenders = _two_ranks() if dist.get_world_size() == 2 else _hybrid()
    seconds, sent = collections.defaultdict(list), {}
    for index in range(-2, steps):
        for name in random.Random(index).sample(list(contenders), len(contenders)):
            dist.barrier()
            start, before = time.perf_counter(), _bytes_sent()
            contenders[name]()
            dist.barrier()
            seconds[name] += [time.perf_counter() - start] * (index >= 0)
            sent[name] = _bytes_sent() - before
    for name in contenders if dist.get_rank() == 0 else ():
        ratio = statistics.median(ours / ddp for ours, ddp in zip(seconds[name], seconds[_DDP]))
        print(f"{name}: {statistics.median(seconds[name]):.2f} s, {ratio:.2f} of DDP's, {sent[name] / 1e6:.1f} MB")
    dist.barrier()
    dist.destroy_process_group()


@contextlib.contextmanager
def _two_hosts() -> Iterator[list[str]]:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    hosts = [f"anyshard-{os.getpid()}-{index}" for index in range(2)]
    with contextlib.ExitStack() as undo:
        for host in hosts:
            run(f"ip netns add {host}")
            undo.callback(run, f"ip netns delete {host}")
        run(f"ip link add {_WIRE} netns {hosts[0]} type veth peer name {_WIRE} netns {hosts[1]}")
        for index, host in enumerate(hosts):
            run(f"ip -n {host} address add 10.77.0.{index + 1}/24 dev {_WIRE}")
            run(f"ip -n {host} link set {_WIRE} up")
            run(f"ip -n {host} link set lo up")
            run(f"tc -n {host} qdisc add dev {_WIRE} root tbf rate 100mbit burst 32kb latency 400ms")
        yield hosts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--hybrid", action="store_true", help="two ranks on each host, and four batches to a step")
    arguments = parser.parse_args()
    if "RANK" in os.environ:
        _rank(arguments.steps)
        return
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": _WIRE, "OMP_NUM_THREADS": "1"}
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master_addr=10.77.0.1"]
    program = [f"--nproc_per_node={1 + arguments.hybrid}", "-m", "benchmarks.network", *sys.argv[1:]]
    with _two_hosts() as hosts:
        commands = [
            ["ip", "netns", "exec", host, "timeout", "500", *launch, f"--node_rank={index}", *program]
            for index, host in enumerate(hosts)
        ]
        statuses = [each.wait() for each in [subprocess.Popen(command, env=environment) for command in commands]]
    sys.exit(any(statuses))


if __name__ == "__main__":
    main()
