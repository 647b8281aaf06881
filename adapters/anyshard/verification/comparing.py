"""Checks the request, starts the ranks, and makes one report of what they send."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Callable

import torch

from anyshard.backends import features, registry
from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.verification.baseline import Baseline
from anyshard.verification.ranks import RankError, choose_device, placement_notes, run_on_ranks
from anyshard.verification.runs import Run, train_all
from anyshard.verification.setup import Setup

WORLD_SIZE, STEPS, TIMEOUT = 2, 3, 120.0


def make_config(options: Mapping[str, Any]) -> ShardConfig:
    # The unsharded model is no DDP, so on both sides each rank keeps its own buffers.
    config = ShardConfig(**{"timeout": TIMEOUT, **options, "broadcast_buffers": False})
    for name in ("init", "process_group", "mesh"):
        if getattr(config, name) is not None:
            raise ShardingError(f"verify starts its own ranks, on a model with real weights. Drop the {name} option.")
    return config


def check_counts(world_size: int, steps: int, config: ShardConfig) -> None:
    for name, count in (("world_size", world_size), ("steps", steps)):
        if type(count) is not int or count < 1:
            raise ShardingError(f"{name}={count!r} is not valid: it must be a whole number from 1 up.")
    if world_size % (config.shard_size or 1):
        raise ShardingError(f"shard_size={config.shard_size} does not divide {world_size} ranks. Use a multiple of it.")


def compare_backends(
    setup: Setup, backends: Sequence[str] | None, world_size: int, progress: Callable[[str], None]
) -> dict[str, Any]:
    """Raises for bad input, which includes whatever stops the unsharded model. All else is in the report."""
    config = setup.config
    check_counts(world_size, setup.steps, config)
    device = choose_device(config.device.type if config.device else None, world_size)
    names, skipped = choose_backends(backends, config)
    # An optimizer imports the compiler. Done here, forked ranks need not each spend seconds on that.
    torch.optim.SGD([torch.zeros(1)], lr=1)
    # Longer than our own, which can say where each rank is stuck.
    setup = dataclasses.replace(setup, config=ShardConfig(**vars(config) | {"timeout": 2 * config.timeout + 10}))
    log, legs = _Log(progress), list(zip(names, [*names[1:], names[0]]))
    with tempfile.TemporaryDirectory(prefix="anyshard-") as folder:
        # One set of ranks serves all backends, since it imports the user's code. After a failure a new one goes on.
        while left := [leg for leg in legs if (leg[0], None) not in log.runs]:
            setup = dataclasses.replace(setup, in_eval_mode=bool(log.baseline and log.baseline.needs_eval_mode))
            job, known = functools.partial(train_all, setup, left, log.baseline is None, Path(folder)), len(log.runs)
            try:
                run_on_ranks(job, log.listen, world_size, device, config.timeout)
            except RankError as error:
                if len(log.runs) == known:
                    raise ShardingError(f"The unsharded run stopped at '{log.doing}': {error}") from None
                log.fail(error)
    return log.report(device, world_size, skipped)


def choose_backends(wanted: Sequence[str] | None, config: ShardConfig) -> tuple[list[str], dict[str, str]]:
    """A backend that was asked for must run. The others are left out, with the reason."""
    if wanted is None and config.backend != "auto":
        wanted = [config.backend]
    chosen: dict[str, None] = {}
    skipped = {}
    for name in registry.BUILT_IN if wanted is None else wanted:
        try:
            backend = registry.find(str(name).strip().lower())
            features.check(backend, config)
            backend().check_options(config.backend_options)
        except ShardingError as error:
            if wanted is not None:
                raise
            skipped[name] = str(error)
        else:
            chosen[backend.name if name == "auto" else str(name).strip().lower()] = None
    if not chosen:
        raise ShardingError(" ".join(["There is no backend to verify.", *skipped.values()]))
    return list(chosen), skipped


class _Log:
    def __init__(self, progress: Callable[[str], None]) -> None:
        self._progress = progress
        self.doing = "starting the ranks"
        self.baseline: Baseline | None = None
        self.runs: dict[tuple[str, str | None], Run] = {}

    def listen(self, message: str | Baseline | Run) -> None:
        if isinstance(message, str):
            self.doing = message
            self._progress(f"unsharded: {message}")
        elif isinstance(message, Baseline):
            self.baseline = message
        else:
            self.runs[message.backend, message.resumed_from] = message
            self._progress(f"{message.title}: {message.doing if message.status == 'running' else message.status}")

    def fail(self, error: RankError) -> None:
        run = list(self.runs.values())[-1]
        when = f"while {run.doing}" if run.step is None else f"at step {run.step}"
        run.status, run.message = "fails", f"{run.title} fails {when}: {error}"
        self._progress(f"{run.title}: fails")

    def report(self, device: str, world_size: int, skipped: dict[str, str]) -> dict[str, Any]:
        assert self.baseline is not None
        own = {run.backend: run for run in self.runs.values() if run.resumed_from is None}
        # On a backend that is wrong by itself, a resume says nothing about the save.
        resumes = [run for run in self.runs.values() if run.resumed_from and own[run.backend].status == "same"]
        runs = [*own.values(), *resumes]
        return {
            "same": all(run.status == "same" for run in runs),
            "device": device,
            "world_size": world_size,
            "dtype": self.baseline.dtype,
            "tolerance": self.baseline.tolerance,
            "unsharded_losses": self.baseline.losses,
            "runs": [run.to_dict() for run in runs],
            "skipped": skipped,
            "notes": [*placement_notes(device, world_size), *self.baseline.notes],
        }
