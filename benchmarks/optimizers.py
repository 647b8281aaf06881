"""A step with another library's optimizer, beside DDP: `python -m benchmarks.optimizers`.

Both run in the same 2 CPU ranks, and take turns step by step. The loop is the same, with no option of ours.
"""

from __future__ import annotations

import argparse
import collections
import dataclasses
import pkgutil
import random
import statistics
import time
import warnings
from typing import Any

import timm
import torch
import torch.distributed as dist
from torch import nn

import anyshard
from benchmarks.scale import join, run
from benchmarks.speed.cases import CASES

_RANKS = 2


@dataclasses.dataclass(frozen=True)
class _ResNet:
    name: str

    def build(self) -> tuple[nn.Module, None]:
        torch.manual_seed(0)
        return timm.create_model(self.name, num_classes=10), None

    def batch(self, generator: torch.Generator) -> torch.Tensor:
        return torch.randn(8, 3, 32, 32, generator=generator)

    def loss(self, model: nn.Module, batch: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(model(batch), torch.arange(len(batch)))


MODELS: dict[str, Any] = {"narrow": CASES["narrow"], "wide": CASES["wide"], "resnet": _ResNet("resnet18")}


def time_rank(case: tuple[str, str, int], rank: int, ranks: int, folder: str, results: Any) -> None:
    task, cls, steps = MODELS[case[0]], pkgutil.resolve_name(case[1]), case[2]
    join(rank, ranks, folder)
    contenders = {}
    for name, wrap in ("DDP", nn.parallel.DistributedDataParallel), ("ours", anyshard.ShardedModel):
        model = wrap(task.build()[0])
        contenders[name] = model, cls(model.parameters(), lr=1e-3, weight_decay=0.01)
    batch = task.batch(torch.Generator().manual_seed(rank))
    seconds, losses = collections.defaultdict(list), {}
    with warnings.catch_warnings(record=True) as caught:
        for step in range(-2, steps):
            for name in random.Random(step).sample(list(contenders), len(contenders)):
                model, optimizer = contenders[name]
                dist.barrier()
                start, loss = time.perf_counter(), task.loss(model, batch)
                loss.backward()
                middle = time.perf_counter()
                optimizer.step()
                stepped = time.perf_counter()
                optimizer.zero_grad()
                dist.barrier()
                seconds[name, "step"] += [time.perf_counter() - start] * (step >= 0)
                seconds[name, "optimizer"] += [stepped - middle] * (step >= 0)
                losses[name] = loss.item()
    assert abs(losses["ours"] - losses["DDP"]) < 0.02 * max(losses["DDP"], 1), losses
    results.put({**seconds, "warnings": sum("anyshard" in str(each.message) for each in caught)})
    time.sleep(600)  # the other may still need its connections


def _ratio(ranks: list[Any], what: str) -> str:
    """A step takes as long as its slowest rank."""
    ours, ddp = ([max(each) for each in zip(*(rank[name, what] for rank in ranks))] for name in ("ours", "DDP"))
    low, median, high = statistics.quantiles([one / other for one, other in zip(ours, ddp)], method="inclusive")
    return f"{what} {median:.2f} ({low:.2f}-{high:.2f}) of DDP's {1000 * statistics.median(ddp):.0f} ms"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--optimizers", nargs="+", default=[f"timm.optim.{name}" for name in ("Lamb", "Lars", "Muon")])
    parser.add_argument("--steps", type=int, default=9)
    args = parser.parse_args()
    for model in args.models:
        for optimizer in args.optimizers:
            ranks = run(time_rank, [((model, optimizer, args.steps), rank, _RANKS) for rank in range(_RANKS)])
            warned = sum(rank["warnings"] for rank in ranks)
            print(
                f"{model}, {optimizer}: {_ratio(ranks, 'step')}; {_ratio(ranks, 'optimizer')}; {warned} warnings",
                flush=True,
            )


if __name__ == "__main__":
    main()
