"""What the ranks do: the baseline, then each backend with a save and a resume on the next."""

from __future__ import annotations

import copy
import dataclasses
import gc
import math
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from anyshard.verification.baseline import Baseline, train_baseline
from anyshard.verification.pair import Comparison, Pair
from anyshard.verification.setup import Setup
from anyshard.verification.twin import Twin


@dataclasses.dataclass
class Run:
    """Some steps on one backend. The ranks send it again whenever they move on, so it tells where they failed."""

    backend: str
    resumed_from: str | None = None
    status: str = "running"
    doing: str = "wrapping"
    first_step: int = 0
    step: int | None = None
    losses: list[float | None] = dataclasses.field(default_factory=list)
    #: The largest relative error of each kind.
    errors: dict[str, float | None] = dataclasses.field(default_factory=dict)
    what: str | None = None
    parameter: str | None = None
    message: str | None = None

    @property
    def title(self) -> str:
        return self.backend + (f" (resumed from {self.resumed_from})" if self.resumed_from else "")

    def now(self, doing: str) -> Run:
        self.doing = doing
        return copy.deepcopy(self)

    def judge(self, comparisons: Sequence[Comparison], when: str) -> bool:
        """Whether they are all within their tolerance."""
        for each in comparisons:
            worst = self.errors.get(each.what, 0.0)
            self.errors[each.what] = None if worst is None else _finite(max(worst, each.relative_error))
        differing = [each for each in comparisons if each.differs]
        if differing:
            first = differing[0]
            self.status, self.what, self.parameter = "differs", first.what, first.name
            more = sum(each.what == first.what for each in differing) - 1
            self.message = (
                f"{self.title} differs {when}: the {first.what}{f' of {first.name!r}' if first.name else ''} is off by "
                f"{first.error:.2g}, where its size is {first.size:.2g} and {first.allowed:.2g} is allowed."
                f"{f' {more} more differ.' if more else ''} {first.advice}"
            ).rstrip()
        return not differing

    def to_dict(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "doing"}
        return fields | ({"step": None} if self.status == "same" else {})


def train_all(
    setup: Setup, legs: Sequence[tuple[str, str]], with_baseline: bool, folder: Path, device: torch.device
) -> Iterator[str | Baseline | Run]:
    """Each leg is a backend, and the one on which its save is resumed."""
    for message in _stages(setup, legs, with_baseline, folder, device):
        yield message
        dist.barrier()  # so that no rank fails in a stage that rank 0 has yet to announce


def _stages(
    setup: Setup, legs: Sequence[tuple[str, str]], with_baseline: bool, folder: Path, device: torch.device
) -> Iterator[str | Baseline | Run]:
    yield "importing"
    setup.run_imports()
    for message in train_baseline(setup, device) if with_baseline else ():
        if isinstance(message, Baseline):
            setup = dataclasses.replace(setup, in_eval_mode=message.needs_eval_mode)
        yield message
    for backend, successor in legs:
        gc.collect()  # the last leg's models hold cycles
        yield from _train_leg(setup, backend, successor, folder / backend, device)


def _train_leg(setup: Setup, backend: str, successor: str, path: Path, device: torch.device) -> Iterator[Run]:
    run = Run(backend)
    yield run.now("wrapping")
    twin = Twin(setup, device)
    pair = Pair(twin, backend)
    if run.judge(pair.compare_weights(), "before step 0"):
        yield from _train(pair, run, range(setup.steps))
    if run.status == "running":
        run.step = None
        yield run.now("saving")
        pair.model.save(path, optimizer=pair.optimizer)
        run.status = "same"
    yield run
    if run.status != "same":
        return
    run = Run(successor, resumed_from=backend, first_step=setup.steps)
    yield run.now("loading")
    del pair
    gc.collect()
    twin = twin.resumed()
    gc.collect()
    pair = Pair(twin, successor)
    pair.model.load(path, optimizer=pair.optimizer)
    if run.judge(pair.compare_weights(), f"after loading, before step {setup.steps}"):
        yield from _train(pair, run, [setup.steps])
    if run.status == "running":
        run.status = "same"
    if twin.team.rank == 0:
        shutil.rmtree(path)
    yield run


def _train(pair: Pair, run: Run, steps: Iterable[int]) -> Iterator[Run]:
    for step in steps:
        run.step = step
        yield run.now(f"step {step}")
        loss, comparisons = pair.train(step)
        run.losses.append(_finite(loss))
        if not run.judge(comparisons, f"at step {step}"):
            return


def _finite(number: float) -> float | None:
    """JSON has no other numbers."""
    return number if math.isfinite(number) else None
