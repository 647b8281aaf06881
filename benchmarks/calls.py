"""The Python and C calls that each wrapper adds to a step of an unedited loop: `python -m benchmarks.calls`.

They are counted in all threads of a rank. On a fast GPU that work sets the pace, and unlike a time it does not depend
on the machine.
"""

from __future__ import annotations

import argparse
import collections
import sys
import threading
from types import FrameType
from typing import Any, Callable

import torch
import torch.distributed as dist

from benchmarks.speed.cases import CASES
from benchmarks.speed.contenders import CONTENDERS, MAX_NORM

PLAIN, STOCK = "no-communication", "fsdp2-fused"
OURS = ("anyshard-unedited", "anyshard-drop-in", "anyshard-fsdp2")
_WARM_UP, _STEPS = 3, 2


class Counter:
    """Make it before the threads that it is to count in."""

    def __init__(self) -> None:
        self._calls: collections.Counter[str] | None = None
        threading.setprofile(self._note)

    def _note(self, frame: FrameType, event: str, function: Any) -> None:
        if self._calls is not None and event in ("call", "c_call"):
            place = f"{frame.f_code.co_filename.rpartition('site-packages/')[2]}:{frame.f_code.co_name}"
            self._calls[place if event == "call" else f"{place} -> {function.__name__}"] += 1

    def count(self, work: Callable[[], object]) -> collections.Counter[str]:
        calls = self._calls = collections.Counter[str]()
        sys.setprofile(self._note)
        try:
            work()
        finally:
            sys.setprofile(None)
            self._calls = None
        return calls


def calls_in_a_step(counter: Counter, name: str, device: torch.device) -> collections.Counter[str]:
    case = CASES["narrow"]
    module, block = case.build()
    model, optimizer, clip = CONTENDERS[name].set_up(module.to(device), block, device)
    batch = case.batch(torch.Generator().manual_seed(dist.get_rank())).to(device)

    def step() -> None:
        case.loss(model, batch).backward()
        clip(MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(_WARM_UP):
        step()
    return min((counter.count(step) for _ in range(_STEPS)), key=lambda calls: sum(calls.values()))


def _rank(names: list[str], most: int, rank: int, ranks: int, folder: str, results: Any) -> None:
    from benchmarks.scale import join

    counter = Counter()
    join(rank, ranks, folder)
    calls = {name: calls_in_a_step(counter, name, torch.device("cpu")) for name in (PLAIN, *names)}
    plain = calls.pop(PLAIN)
    added = {name: sum(each.values()) - sum(plain.values()) for name, each in calls.items()}
    for name, count in added.items() if rank == 0 else ():
        print(f"{name}: {count:,}" + (f", {count / added[STOCK]:.2f} of FSDP2's" if STOCK in added else ""), flush=True)
        for place, times in (calls[name] - plain).most_common(most):
            print(f"  {times:>6,} {place}", flush=True)
    dist.barrier()
    results.put(added)


def main() -> None:
    from benchmarks.scale import run

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=["ddp-fused", STOCK, *OURS], help="the contenders")
    parser.add_argument("--most", type=int, default=0, help="also list this many of the commonest calls")
    arguments = parser.parse_args()
    run(_rank, [(arguments.names, arguments.most, rank, 2) for rank in range(2)])


if __name__ == "__main__":
    main()
