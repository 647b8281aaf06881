"""Compares a whole training step of anyshard with each backend written by hand, and with DDP, Fabric and DeepSpeed.

It prints medians with their quartiles, and exits with 1 if the losses differ. On the CPU, memory needs Linux.
"""

from __future__ import annotations

import argparse
import os
from pathlib import Path

import torch

from benchmarks.speed import race, report
from benchmarks.speed.cases import CASES, Encoder
from benchmarks.speed.contenders import CONTENDERS


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=9, help="turns of each contender, at least 2")
    parser.add_argument("--steps", type=int, default=2, help="steps in a turn")
    parser.add_argument("--no-memory", action="store_true", help="measure time only")
    parser.add_argument("--scaling", action="store_true", help="measure only memory, on 1, 2 and 4 ranks")
    parser.add_argument("--own-share", action="store_true", help="measure only the time in anyshard's own code")
    parser.add_argument("--plot", type=Path, default=Path("build/speed.png"))
    args = parser.parse_args()
    if args.rounds < 2:
        parser.error("a spread needs at least 2 rounds")
    if args.device == "cuda" and torch.cuda.device_count() < args.ranks and not args.scaling:
        parser.error(f"timing {args.ranks} ranks needs as many GPUs, and torch sees {torch.cuda.device_count()}")
    return args


def main() -> int:
    args = parse_arguments()
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    if args.scaling:
        for case in args.cases:
            for name in (name for name in args.contenders if name != "bare"):
                peaks = (f"{race.peak_memory(case, name, args.device, ranks) / 2**20:,.0f}" for ranks in (1, 2, 4))
                print(f"{CASES[case]}: {name} peaks at {', '.join(peaks)} MiB on 1, 2, 4 ranks", flush=True)
        return 0
    settings = race.Settings(args.device, args.ranks, args.rounds, args.steps)
    if args.own_share:
        for case in args.cases:
            for name in (name for name in args.contenders if CONTENDERS[name].rival):
                print(f"{CASES[case]}: {name} {race.own_share(case, name, settings):.1%}", flush=True)
        return 0
    hardware = torch.cuda.get_device_name() if args.device == "cuda" else f"{os.cpu_count()} CPU cores"
    setting = f"torch {torch.__version__}, {args.ranks} ranks on {hardware}"
    print(setting, end="\n\n", flush=True)
    results = []
    for case in args.cases:
        # Muon multiplies in bf16, which takes most CPUs minutes on the larger models.
        takes_muon = args.device == "cuda" or CASES[case].is_small
        names = [name for name in args.contenders if takes_muon or CONTENDERS[name].family != "muon"]
        if args.device != "cpu" or not isinstance(CASES[case], Encoder):
            names = [name for name in names if name != "bare"]
        timings = race.time_case(case, names, settings)
        weighed = () if args.no_memory else names
        peaks = {name: race.peak_memory(case, name, args.device, args.ranks) for name in weighed}
        results.append(report.Result(str(CASES[case]), timings, peaks))
        print(report.table(results[-1]), flush=True)
    report.plot(results, setting, args.plot)
    print(f"Plot: {args.plot}")
    return 0 if all(timing.agrees for result in results for timing in result.timings.values()) else 1


if __name__ == "__main__":
    raise SystemExit(main())
