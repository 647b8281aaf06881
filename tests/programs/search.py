"""Runs programs on real ranks beside DDP, and shrinks those that fail."""

import collections
import ctypes
import gc
import json
import re
import tempfile
import traceback
import warnings
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import anyshard
import simulator
from anyshard.dropin import ddp
from anyshard.ranks import rendezvous
from programs.drawing import simpler
from programs.habits import PATIENCE, Run
from ranks import on_gpu, rank, run_on_ranks
from under_ddp import assert_same

SAME, REFUSED, FAILED = "same", "refused", "failed"
#: The errors that the docs list under "Limits".
DOCUMENTED = re.compile(
    "would change the shape, dtype or device|cannot keep the old values|cannot be used after no_sync"
)
SECONDS = 15
_M_PERTURB = -6
SCRIPT = '''"""{reason}"""

from programs.drawing import Program
from programs.search import check

check({program!r})
'''


def poison_memory():
    """From now on glibc fills fresh memory with 3e38, and freed memory with -1e-38."""
    assert ctypes.CDLL(None).mallopt(_M_PERTURB, 0x80)


def wrapper_for(program):
    def wrap(module, find_unused_parameters, process_group, backend=program.backend):
        options = {"backend": backend, "timeout": SECONDS, **program.options}
        if options.get("strategy") == "hybrid":
            options["shard_size"] = process_group.size() // 2
        options["find_unused_parameters"] = find_unused_parameters or "find_unused_parameters" in options
        if on_gpu():  # it would move the parameters to the CPU, where the habits do not expect them
            options.pop("offload", None)
        if program.way_in == "the DDP drop-in":
            ddp.install(**options)
            try:
                return DistributedDataParallel(module)
            finally:
                ddp.uninstall()
        model = anyshard.shard(module, process_group=process_group, **options)
        return (
            model if program.way_in == "ShardedModel" else DistributedDataParallel(model, process_group=process_group)
        )

    return wrap


def outcome_here(program):
    # Or `flatten_parameters()` would part the weights from their aliases, such as ZeRO's buckets. Ours does nothing.
    with torch.backends.cudnn.flags(enabled=False):
        expected = Run(program, DistributedDataParallel, is_oracle=True).train()
    dist.barrier()
    try:
        actual = Run(program, wrapper_for(program), is_oracle=False).train()
    except anyshard.ShardingError as error:
        if DOCUMENTED.search(str(error)):
            return REFUSED, str(error)
        raise
    dist.barrier()
    assert_same(actual, expected, 2e-4, "")
    assert not simulator.faults(), simulator.faults()[:3]
    return SAME, ""


def run_here(programs, folder):
    """It stops at the first that is not the same, since an error may spoil the process group."""
    warnings.simplefilter("ignore")
    rendezvous.PATIENCE = PATIENCE
    poison_memory()
    with (folder / str(rank())).open("a", buffering=1) as log:
        for program in programs:
            try:
                outcome = outcome_here(program)
            except Exception:
                log.write(json.dumps([FAILED, traceback.format_exc()]) + "\n")
                raise
            log.write(json.dumps(outcome) + "\n")
            if outcome[0] != SAME:
                return
            gc.collect()
            dist.barrier()


def outcomes_of(programs):
    """They must have as many ranks. Each is `SAME`, `REFUSED` on every rank, or `FAILED`, with a reason."""
    found = []
    while left := programs[len(found) :]:
        with tempfile.TemporaryDirectory() as folder:
            crash = None
            try:
                run_on_ranks(left[0].ranks, run_here, left, Path(folder), timeout=2 * SECONDS + 4 * len(left))
            except pytest.fail.Exception as error:
                crash = error.msg
            logs = [list(map(json.loads, path.read_text().splitlines())) for path in Path(folder).iterdir()]
        done = min(sum(kind == SAME for kind, _ in log) for log in logs)
        found += [(SAME, "")] * done
        if done < len(left):
            last = [log[done] for log in logs if len(log) > done]
            is_refused = collections.Counter(kind for kind, _ in last) == {REFUSED: left[0].ranks}
            reason = crash or next(reason for kind, reason in last if kind != SAME)  # the first failure is the cause
            found.append((REFUSED if is_refused else FAILED, reason))
    return found


def shrink(program):
    """A program that still fails, and none of whose simpler relatives do."""
    for candidate in simpler(program):
        if outcomes_of([candidate])[0][0] == FAILED:
            return shrink(candidate)
    return program


def script_for(program):
    reason = outcomes_of([program])[0][1].strip().splitlines() or ["It fails only sometimes."]
    return SCRIPT.format(reason=reason[-1].replace('"', "'").replace("\\", "/")[:110], program=program)


def check(program):
    kind, reason = outcomes_of([program])[0]
    assert kind != FAILED, reason
