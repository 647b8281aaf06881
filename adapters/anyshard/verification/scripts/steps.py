"""Compares the steps of a run with those of the reference, within what the dtype and the reference's repeat explain."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from anyshard.errors import some_of
from anyshard.verification.measures import Tolerance, noise_floors
from anyshard.verification.scripts.differences import NOISE_FACTOR, Divergence, is_ignored, off_by, relative
from anyshard.verification.scripts.record import StepRecord
from anyshard.verification.scripts.summaries import Summary

#: Once two runs' weights differ in their last bits, a ReLU or a maximum may fall the other way in one of them. That is
#: too rare for one repeat to show. From then on gradients, and updates, may be off by at least this much.
_ADRIFT, _ADRIFT_IN_UPDATE = 5e-3, 5e-2
#: With more noise than this in all gradients together, a wrong scale could pass.
_MOST_NOISE = 0.1


class Gap(NamedTuple):
    what: str
    name: str
    error: float
    size: float
    allowed: float
    #: What the numbers say of the cause.
    cause: str = ""


@dataclasses.dataclass
class StepErrors:
    finding: Divergence | None = None
    #: For each step, the relative errors of all gradients together, and of all weights.
    errors: list[dict[str, float]] = dataclasses.field(default_factory=list)
    #: The relative error that a gradient might have at the last step, noise aside.
    tolerance: float = 0.0


def overall_error(ours: dict[str, Summary], theirs: dict[str, Summary]) -> float:
    pairs = [(ours[name], each) for name, each in theirs.items() if name in ours]
    error = math.sqrt(
        sum(ours.distance(theirs) ** 2 * theirs.numel for ours, theirs in pairs if not ours.is_same(theirs))
    )
    return relative(error, math.sqrt(sum(each.squares for _, each in pairs if math.isfinite(each.squares))))


def comparable_steps(reference: Sequence[StepRecord], repeat: Sequence[StepRecord]) -> int:
    """How many steps the two have made before they were too far apart to measure another run by."""
    for count, (first, second) in enumerate(zip(reference, repeat)):
        if first.weights.keys() != second.weights.keys():
            return count
        if overall_error(second.gradients, first.gradients) > _MOST_NOISE:
            return count
    return min(len(reference), len(repeat))


def _updates(steps: Sequence[StepRecord]) -> Iterator[dict[str, Summary]]:
    latest: dict[str, Summary] = {}
    for step in steps:
        latest = step.starts | latest
        yield {name: weight.minus(latest[name]) for name, weight in step.weights.items()}
        latest |= step.weights


class StepComparer:
    def __init__(self, tolerance: Tolerance, ignored: Sequence[str]) -> None:
        self._tolerance, self._ignored = tolerance, ignored
        #: The most that the repeat has been off so far: relatively in each gradient, and in each update.
        self._noise: dict[tuple[str, str], float] = collections.defaultdict(float)
        self._is_adrift = False

    def compare(
        self, run: Sequence[StepRecord], reference: Sequence[StepRecord], repeat: Sequence[StepRecord]
    ) -> StepErrors:
        result = StepErrors()
        steps = zip(run, reference, repeat, *map(_updates, (run, reference, repeat)))
        for number, (ours, theirs, again, *updates) in enumerate(steps, 1):
            errors = overall_error(ours.gradients, theirs.gradients), overall_error(ours.weights, theirs.weights)
            result.errors.append(dict(zip(("gradient", "weight"), errors)))
            result.finding = result.finding or self._first_finding(number, ours, theirs, again, updates)
        result.tolerance = self._relative()
        return result

    def _relative(self) -> float:
        return max(self._tolerance.relative, _ADRIFT * self._is_adrift)

    def _first_finding(
        self, number: int, ours: StepRecord, theirs: StepRecord, again: StepRecord, updates: list[dict[str, Summary]]
    ) -> Divergence | None:
        if odd := sorted(name for name in ours.weights.keys() ^ theirs.weights.keys() if self._counts(name)):
            return Divergence("weight", f"at step {number}: only one run trains {some_of(odd, 3)}.", number, odd[0])
        names = [name for name in theirs.weights if self._counts(name)]
        for gaps in (
            self._starts(names, ours, theirs, again),
            self._gradients(names, ours, theirs, again),
            self._weights(names, theirs, *updates),
        ):
            if wrong := [gap for gap in gaps if not gap.error <= gap.allowed]:
                return _finding(number, wrong, len(names))
        self._is_adrift |= not all(ours.weights[name].is_same(theirs.weights[name]) for name in names)
        return None

    def _counts(self, name: str) -> bool:
        return not is_ignored(name, self._ignored)

    def _most_noise(self, kind: str, name: str, latest: float) -> float:
        self._noise[kind, name] = max(self._noise[kind, name], latest)
        return NOISE_FACTOR * self._noise[kind, name]

    def _starts(self, names: list[str], ours: StepRecord, theirs: StepRecord, again: StepRecord) -> Iterator[Gap]:
        for name in filter((ours.starts.keys() & theirs.starts.keys()).__contains__, names):
            start, expected = ours.starts[name], theirs.starts[name]
            self._is_adrift |= not start.is_same(expected)
            noise = NOISE_FACTOR * again.starts.get(name, expected).distance(expected)
            allowed = Tolerance.of([theirs.dtypes[name]]).allowed(expected.size) + noise
            yield Gap("start", name, start.distance(expected), expected.size, allowed)

    def _gradients(self, names: list[str], ours: StepRecord, theirs: StepRecord, again: StepRecord) -> Iterator[Gap]:
        sizes = {name: each.size if math.isfinite(each.size) else 0.0 for name, each in theirs.gradients.items()}
        floors = noise_floors(sizes)
        for name in names:
            gradient, expected, size = ours.gradients[name], theirs.gradients[name], floors[name]
            noise = self._most_noise("gradient", name, min(relative(again.gradients[name].distance(expected), size), 1))
            allowed = self._tolerance._replace(relative=self._relative() + noise).allowed(size)
            error, cause = gradient.distance(expected), ""
            if error > allowed and 0 < expected.size < math.inf:
                factor = gradient.size / expected.size
                is_scaled = gradient.distance(expected.times(factor)) <= allowed * max(factor, 1)
                cause = f"It is {factor:.4g} times as large." * is_scaled
            yield Gap("gradient", name, error, size, allowed, cause)

    def _weights(
        self,
        names: list[str],
        step: StepRecord,
        ours: dict[str, Summary],
        theirs: dict[str, Summary],
        again: dict[str, Summary],
    ) -> Iterator[Gap]:
        """By their updates: beside the weight itself, a wrong or missing step would look like nothing."""
        is_skipped, should_be = (
            all(updates[name].size <= 1e-12 * step.weights[name].size for name in names) for updates in (ours, theirs)
        )
        for name in names:
            update, expected, tolerance = ours[name], theirs[name], Tolerance.of([step.dtypes[name]])
            of_update = max(tolerance.of_update, self._tolerance.of_update, _ADRIFT_IN_UPDATE * self._is_adrift)
            size, noise = step.weights[name].size, again[name].distance(expected)
            allowed = tolerance._replace(of_update=of_update).allowed_in_weight(size, expected.size)
            allowed, cause = allowed + self._most_noise("weight", name, noise), ""
            if is_skipped and not should_be:  # which no rounding explains, however coarse the dtype
                allowed, cause = noise, "No weight has moved: the step was skipped."
            if math.isfinite(size) or math.isfinite(update.size):
                yield Gap("weight", name, update.distance(expected), expected.size, allowed, cause)


def _finding(number: int, wrong: list[Gap], count: int) -> Divergence:
    first = wrong[0]
    subject = {
        "start": f"before step {number}: the weight",
        "gradient": f"at step {number}: the gradient of",
        "weight": f"at step {number}: the update of",
    }[first.what]
    sentences = [f"{subject} {first.name!r} {off_by(first.error, first.allowed, first.size)}.", first.cause]
    sentences.append(f"{len(wrong)} of {count} parameters differ so." * (len(wrong) > 1))
    return Divergence(first.what, " ".join(filter(None, sentences)), number, first.name)
