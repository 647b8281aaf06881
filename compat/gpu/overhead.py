"""Times a step on one rank beside the plain model and hand-written FSDP2, and adds the ratios to the result file.

One rank shards nothing, so every backend takes the same path: this is the cost of anyshard's own hooks.
"""

from __future__ import annotations

import statistics
import sys
from pathlib import Path

from anyshard.ranks import shared_gpu
from benchmarks.speed import race
from benchmarks.speed.cases import CASES, WARM_UP, Encoder
from compat.gpu import journal

_OURS, _RIVALS = "anyshard-unedited", {"plain": "no-communication", "fsdp2": "fsdp2-fused"}
#: In the first the GPU should wait for Python, and in the second Python for the GPU.
_CASES = (CASES["narrow"], Encoder(768, 6, 4096))


def main(path: Path) -> None:
    is_simulated = shared_gpu.is_simulated()
    settings = race.Settings("cuda", ranks=1, rounds=2 if is_simulated else 15, steps=3)
    for case in (WARM_UP,) if is_simulated else _CASES:
        seconds, losses = race.take_turns(case, [_OURS, *_RIVALS.values()], settings)
        figures = {
            "milliseconds": 1000 * statistics.median(seconds[_OURS]),
            **{f"to_{name}": race.ratios(seconds, _OURS, rival) for name, rival in _RIVALS.items()},
        }
        agrees = all(race.loss_error(losses, _OURS, rival) < race.LOSS_TOLERANCE for rival in _RIVALS.values())
        # A simulator's timings say nothing about a GPU.
        journal.append(path, "benchmark", case=str(case), agrees=agrees, timings=None if is_simulated else figures)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
