"""Lets the contenders take turns on one case, and checks that they train alike."""

from __future__ import annotations

import contextlib
import dataclasses
import random
import statistics
from collections.abc import Sequence

from benchmarks.speed.cases import CASES, Encoder
from benchmarks.speed.contenders import BASELINE, CONTENDERS
from benchmarks.speed.crew import Crew

_WARM_UP_STEPS = 2
LOSS_TOLERANCE = 1e-3

#: The lower quartile, the median and the upper quartile.
Quartiles = Sequence[float]
#: Figures in the order of their taking, by contender.
Series = dict[str, list[float]]


@dataclasses.dataclass(frozen=True)
class Settings:
    device: str
    ranks: int
    rounds: int
    steps: int


@dataclasses.dataclass(frozen=True)
class Timing:
    seconds: Quartiles
    #: Ratios are taken within each round, so that a slow spell of the machine cancels out.
    to_baseline: Quartiles
    to_rival: Quartiles | None
    loss_error: float | None

    @property
    def agrees(self) -> bool:
        return self.loss_error is None or self.loss_error < LOSS_TOLERANCE


def time_case(case: str, names: Sequence[str], settings: Settings) -> dict[str, Timing]:
    """A large model runs one family at a time, each beside the baseline."""
    heats: dict[str, list[str]] = {}
    for name in names:
        heats.setdefault("all" if CASES[case].is_small else CONTENDERS[name].family, []).append(name)
    timings: dict[str, Timing] = {}
    for heat in heats.values():
        timings = {**_run_heat(case, list(dict.fromkeys([BASELINE, *heat])), settings), **timings}
    return {name: timings[name] for name in names}


def take_turns(case: str | Encoder, names: Sequence[str], settings: Settings) -> tuple[Series, Series]:
    """The seconds of a step in each round, and all losses."""
    seconds: Series = {name: [] for name in names}
    losses: Series = {name: [] for name in names}
    order = random.Random(0)
    with contextlib.ExitStack() as stack:
        crews = {}
        for name in names:
            crews[name] = stack.enter_context(contextlib.closing(Crew(name, settings.device, settings.ranks)))
            crews[name].ask("set_up", case)
            crews[name].ask("steps", _WARM_UP_STEPS)
        for _ in range(settings.rounds):
            for name in order.sample(names, len(names)):
                by_rank = crews[name].ask("steps", settings.steps)
                seconds[name].append(max(sum(took for took, _ in steps) for steps in by_rank) / settings.steps)
                losses[name] += [loss for steps in by_rank for _, loss in steps]
    return seconds, losses


def ratios(series: Series, name: str, other: str) -> Quartiles:
    return _quartiles([mine / theirs for mine, theirs in zip(series[name], series[other])])


def loss_error(losses: Series, name: str, other: str) -> float:
    errors = [abs(mine / theirs - 1) for mine, theirs in zip(losses[name], losses[other])]
    return max(error if error >= 0 else float("inf") for error in errors)


def _run_heat(case: str, names: list[str], settings: Settings) -> dict[str, Timing]:
    seconds, losses = take_turns(case, names, settings)

    def timing(name: str) -> Timing:
        contender = CONTENDERS[name]
        yardstick = BASELINE if contender.follows_baseline else contender.rival
        return Timing(
            _quartiles(seconds[name]),
            ratios(seconds, name, BASELINE),
            ratios(seconds, name, contender.rival) if contender.rival in names else None,
            loss_error(losses, name, yardstick) if yardstick in names else None,
        )

    return {name: timing(name) for name in names}


def _quartiles(values: Sequence[float]) -> Quartiles:
    return statistics.quantiles(values, n=4, method="inclusive")


def peak_memory(case: str, name: str, device: str, ranks: int) -> int:
    with contextlib.closing(Crew(name, device, ranks)) as crew:
        return max(crew.ask("peak_memory", case))


def own_share(case: str, name: str, settings: Settings) -> float:
    with contextlib.closing(Crew(name, settings.device, settings.ranks)) as crew:
        crew.ask("set_up", case)
        crew.ask("steps", _WARM_UP_STEPS)
        return max(crew.ask("own_share", settings.rounds))
