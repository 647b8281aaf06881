"""What a step's meetings cost the busiest rank: `python -m benchmarks.coordination`. It needs Linux.

Real CPU ranks train a tiny model, and count the calls in all of their threads. The time at 4,096 ranks is projected
from that of one full level of the tree.
"""

from __future__ import annotations

import argparse
import collections
import statistics
import sys
import threading
import time
from typing import Any

import torch
from torch import nn

import anyshard
from anyshard.ranks import tree
from anyshard.state import sharded_state_of
from benchmarks.scale import join, run

_STEPS, _MEETINGS, _PROJECTED_RANKS = 10, 2000, 4096


def _join(rank: int, ranks: int, folder: str) -> anyshard.ShardedModel:
    join(rank, ranks, folder)
    return anyshard.ShardedModel(nn.Sequential(*(nn.Linear(64, 64) for _ in range(4))), backend="fsdp2")


def counting_rank(rank: int, ranks: int, folder: str, results: Any) -> None:
    events: collections.Counter[str] = collections.Counter()

    def count(frame: Any, event: str, argument: Any) -> None:
        events[event] += 1

    threading.setprofile(count)
    model = _join(rank, ranks, folder)
    optimizer, rendezvous = model.optimizer(torch.optim.AdamW), sharded_state_of(model).topology.roll_call.rendezvous
    assert rendezvous is not None
    for step in range(-2, _STEPS):
        if step == 0:
            sys.setprofile(count)
            events.clear()
            meetings = rendezvous.count
        model(torch.ones(64)).sum().backward()
        model.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()
    counts = {"Python calls": events["call"], "C calls": events["c_call"], "meetings": rendezvous.count - meetings}
    results.put({name: count / _STEPS for name, count in counts.items()})
    time.sleep(600)


def timing_rank(rank: int, ranks: int, folder: str, results: Any) -> None:
    roll_call, seconds = sharded_state_of(_join(rank, ranks, folder)).topology.roll_call, []
    for _ in range(_MEETINGS):
        start = time.perf_counter()
        roll_call.barrier("A meeting")
        seconds.append(time.perf_counter() - start)
    results.put({"seconds": statistics.median(seconds)})
    time.sleep(600)


def depth_of(ranks: int) -> int:
    node, depth = tree.node_of(0, ranks), 0
    while node.children:
        node, depth = tree.node_of(max(node.children, key=len).start, ranks), depth + 1
    return depth


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, nargs="+", default=[8, 48])
    args = parser.parse_args()
    torch.optim.AdamW([torch.zeros(1, requires_grad=True)]).step()  # for its imports, before any fork
    for ranks in args.ranks:
        counts = run(counting_rank, [(rank, ranks) for rank in range(ranks)])
        for name in "Python calls", "C calls":
            median, most = (pick([each[name] for each in counts]) for pick in (statistics.median, max))
            print(f"{ranks} ranks, {name} in a step: the median rank {median:.0f}, the busiest {most - median:+.0f}")
    level = tree.CHILDREN + 1
    seconds = max(each["seconds"] for each in run(timing_rank, [(rank, level) for rank in range(level)]))
    meetings, depth = counts[0]["meetings"], depth_of(_PROJECTED_RANKS)
    print(f"A meeting of {level} ranks takes {seconds * 1e3:.2f} ms, and a step has {meetings:.0f}.")
    print(f"{_PROJECTED_RANKS} ranks make {depth} such levels: {meetings * depth * seconds * 1e3:.0f} ms in each step.")


if __name__ == "__main__":
    main()
