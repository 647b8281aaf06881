"""Draws training programs, and runs each on anyshard and under real DDP."""

import argparse
import collections
import importlib
import itertools
import os
import sys
from pathlib import Path


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.programs", description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("count", type=int, help="how many programs to run")
    parser.add_argument("--shrink", type=Path, metavar="FOLDER", help="write a small script there for each failure")
    arguments = parser.parse_args()
    sys.path[:0] = [str(Path(__file__).parents[1]), str(Path(__file__).parents[1] / "helpers")]
    os.environ["ANYSHARD_TEST_DEVICE"] = "cuda" if importlib.import_module("simulator").is_active() else "cpu"
    importlib.import_module("conftest")  # which imports, once, what each rank would
    from programs import drawing, search

    counts, seeds = collections.Counter(), range(arguments.first, arguments.first + arguments.count)
    for _, run in itertools.groupby(seeds, lambda seed: seed // drawing.RUN):
        programs = {seed: drawing.draw(seed) for seed in run}
        for (seed, program), (kind, reason) in zip(programs.items(), search.outcomes_of(list(programs.values()))):
            counts[kind] += 1
            if kind != search.SAME:
                print(f"Seed {seed} {kind}: {program}\n{reason}", flush=True)
            if kind == search.FAILED and arguments.shrink:
                arguments.shrink.mkdir(parents=True, exist_ok=True)
                (arguments.shrink / f"seed_{seed}.py").write_text(search.script_for(search.shrink(program)))
        print(f"Up to seed {seed}: {dict(counts)}", flush=True)
    return bool(counts[search.FAILED])


if __name__ == "__main__":
    sys.exit(main())
