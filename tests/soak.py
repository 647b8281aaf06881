"""Trains through random faults, and restarts from the last save on another backend each time.

python -m tests.soak --steps 5000 --seed 1
"""

import argparse
import collections
import gc
import pathlib
import random
import resource
import sys
import tempfile
import time

import torch

sys.path.insert(0, str(pathlib.Path(__file__).parent))
sys.path.insert(0, str(pathlib.Path(__file__).parent / "helpers"))

from anyshard import ShardingError
from anyshard.ranks.trail import Event
from faults import KINDS, PLACES, Fault, Layer, Trapped, take_plain_step, take_step
from parity import SHARDING_BACKENDS, pair, seeded, sgd
from ranks import device, die, rank, run_on_ranks

SAVE_EVERY = 10


def make():
    return Trapped().double()


def flat(model):
    return torch.cat([value.flatten() for value in model.state_dict().values()]).cpu()


def plain_weights(steps):
    """After 0, 1, 2 and so on steps."""
    plain = seeded(make).to(device())
    optimizer, weights = sgd(plain), [flat(plain)]
    for step in range(steps):
        take_plain_step(plain, optimizer, step)
        weights.append(flat(plain))
    return weights


def life(path, expected, end, fault, blocking, **options):
    """One job. Returns where it started, and its error and the seconds since the faulty step began, if it had one."""
    model, _ = pair(make, units=[Layer], **options)
    optimizer = sgd(model)
    start = model.load(path, optimizer) if path.exists() else 0
    torch.testing.assert_close(flat(model), expected[start])
    since, saving = time.monotonic(), None
    try:
        for step in range(start, end):
            if fault and step <= fault.step:
                since = time.monotonic()
            take_step(model, optimizer, step, fault)
            if (step + 1) % SAVE_EVERY == 0 or step + 1 == end:
                saving = model.save(path, optimizer, extra=step + 1, blocking=blocking)
                if fault and fault.kind == "death after a save" and step >= fault.step and rank() in fault.ranks:
                    die()
        if saving is not None:
            saving.result()
        torch.testing.assert_close(flat(model), expected[end])
    except ShardingError as error:
        return start, str(error), time.monotonic() - since
    return start, None, 0


def soak(folder, steps, seed, steps_per_life=50):
    """Counts how each kind of fault ended. Anything but the plain weights, or an error on every rank, is a failure."""
    chance, counts, slowest = random.Random(seed), collections.Counter(), 0
    (expected,) = run_on_ranks(1, plain_weights, steps)
    path, backend = folder / "last", None
    for end in [*range(steps_per_life, steps, steps_per_life), steps, None]:
        count, kind = chance.choice([2, 3]), chance.choice([*KINDS, "death after a save"])
        backend = chance.choice([each for each in SHARDING_BACKENDS if each != backend])
        victims = tuple(range(count)) if kind == "out of memory" and chance.random() < 0.25 else None
        victims = victims or (chance.randrange(count),)
        fault = end and Fault(kind, end - 1 - chance.randrange(steps_per_life), victims, chance.choice(PLACES))
        options = {
            "backend": backend,
            "parameters": chance.choice(["local", "global"]),
            "find_unused_parameters": chance.random() < 0.3,
            "blocking": chance.random() < 0.5,
        }
        print(f"{count} ranks, {options}, {fault}", flush=True)
        may_die = victims if kind.startswith("death") else ()
        results = run_on_ranks(count, life, path, expected, end or steps, fault, may_die=may_die, **options)
        _, errors, seconds = zip(*filter(None, results))
        assert all(errors) or not any(errors), errors
        assert not any(errors) or (fault and kind != "delay"), errors
        counts[kind if fault else "none", "an error" if any(errors) else "the plain weights"] += 1
        slowest = max(slowest, *seconds)
    return counts, slowest


def wait_for_the_watchdog(seconds=20):
    """It drops the trail's events some ticks after both ranks have made them. Those that it keeps count as growth."""
    deadline = time.monotonic() + seconds
    while any(type(each) is Event for each in gc.get_objects()) and time.monotonic() < deadline:
        time.sleep(0.25)


def growth(folder, steps, **options):
    """The Python objects and peak KiB that the later steps add, with a save every now and then."""
    model, _ = pair(make, units=[Layer], **options)
    optimizer, sizes = sgd(model), []
    for part in range(steps // 5), range(steps // 5, steps):
        for step in part:
            take_step(model, optimizer, step)
            if step % max(steps // 10, 1) == 0:
                model.save(folder / "growth", optimizer)
        wait_for_the_watchdog()
        gc.collect()
        sizes.append((len(gc.get_objects()), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
    return tuple(after - before for before, after in zip(*sizes))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--seed", type=int, default=1)
    arguments = parser.parse_args()
    torch.optim.SGD([torch.zeros(1)], lr=1)  # imports what each forked rank would
    with tempfile.TemporaryDirectory() as name:
        counts, slowest = soak(folder := pathlib.Path(name), arguments.steps, arguments.seed)
        for (kind, ending), count in sorted(counts.items()):
            print(f"{count:4} x {kind}: {ending}")
        print(f"The slowest error took {slowest:.1f} s.")
        for backend, parameters in zip(SHARDING_BACKENDS, ["local", "global", "global"]):
            options = {"backend": backend, "parameters": parameters}
            objects, memory = map(max, zip(*run_on_ranks(2, growth, folder, arguments.steps, timeout=3600, **options)))
            print(f"{backend}, {parameters}: {objects} more objects and {memory} KiB more over the last four fifths.")


if __name__ == "__main__":
    main()
