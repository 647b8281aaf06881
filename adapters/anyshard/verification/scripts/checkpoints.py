"""Compares the checkpoints of a run with those of the reference."""

from __future__ import annotations

import collections
from collections.abc import Iterator, Sequence

import torch

from anyshard.errors import some_of
from anyshard.verification.measures import Tolerance
from anyshard.verification.scripts.differences import NOISE_FACTOR, Divergence, is_ignored, off_by
from anyshard.verification.scripts.running import ScriptRun
from anyshard.verification.scripts.saved import MODEL, OPTIMIZER, UNNAMED, Checkpoint, Entry
from anyshard.verification.scripts.summaries import Summary

#: A parameter's name, and after how many steps.
Moment = tuple[str, int]


class _History:
    """Each value that a run's weights have had. A saved tensor is known by its value, whatever the script calls it."""

    def __init__(self, run: ScriptRun) -> None:
        self.values: dict[Moment, Summary] = {}
        for count, step in enumerate(run.record.steps):
            self.values.update({(name, count): each for name, each in step.starts.items()})
            self.values.update({(name, count + 1): each for name, each in step.weights.items()})
        self._by_squares: dict[str, list[Moment]] = collections.defaultdict(list)
        for moment, value in self.values.items():
            self._by_squares[f"{value.squares:.8e}"].append(moment)

    def moments_of(self, saved: Summary) -> list[Moment]:
        alike = self._by_squares.get(f"{saved.squares:.8e}", ()) if saved.squares else ()
        return [moment for moment in alike if saved.is_same(self.values[moment])]


def _when(count: int) -> str:
    return f"after step {count}" if count else "before the first step"


def _paired(ours: dict[str, Checkpoint], theirs: dict[str, Checkpoint]) -> dict[str, Checkpoint]:
    """Ours, under their names. Those that have the time or a loss in their names are paired in order."""
    odd = zip((name for name in theirs if name not in ours), (ours[name] for name in ours if name not in theirs))
    return {**{name: ours[name] for name in theirs if name in ours}, **dict(odd)}


def _sections(checkpoint: Checkpoint) -> set[str]:
    return {section for section, _ in checkpoint.tensors}


def _unnamed_shapes(checkpoint: Checkpoint) -> dict[str, tuple[int, ...]]:
    return {name: each.shape for (section, name), each in checkpoint.tensors.items() if section == UNNAMED}


class CheckpointComparer:
    def __init__(
        self, run: ScriptRun, reference: ScriptRun, repeat: ScriptRun, tolerance: float, ignored: Sequence[str]
    ) -> None:
        self._run, self._reference, self._repeat = run, reference, repeat
        self._tolerance, self._ignored = tolerance, ignored
        self._ours, self._theirs = _History(run), _History(reference)
        self.compared: list[str] = []
        self.notes: list[str] = []

    def first_finding(self) -> Divergence | None:
        expected = self._reference.checkpoints
        ours, again = (_paired(each.checkpoints, expected) for each in (self._run, self._repeat))
        for name, theirs in expected.items():
            if is_ignored(name, self._ignored):
                continue
            if name not in again:
                self.notes.append(f"Only one of the two {self._reference.title} runs wrote {name!r}.")
            elif name not in ours:
                return Divergence("checkpoint", f"in its files: it has not written {name!r}.", file=name)
            else:
                for text, parameter in self._differences(ours[name], theirs, again[name]):
                    file = ours[name].name
                    return Divergence("checkpoint", f"in the file {file!r}: {text}", parameter=parameter, file=file)
                self.compared += [name] * bool(theirs.tensors and MODEL not in theirs.problems)
        if more := self._run.checkpoints.keys() - {each.name for each in ours.values()}:
            self.notes.append(f"Only the runs under anyshard wrote {some_of(sorted(more), 3)}.")
        return None

    def _differences(self, ours: Checkpoint, theirs: Checkpoint, again: Checkpoint) -> Iterator[tuple[str, str | None]]:
        shared = _sections(ours) & _sections(theirs)
        if _unnamed_shapes(ours) != _unnamed_shapes(theirs):
            shared.discard(UNNAMED)
        if MODEL in _sections(theirs) - shared or (not ours.tensors and theirs.tensors):
            yield f"its weights cannot be read. {ours.problems.get(MODEL, 'It has none.')}", None
        has_state = [OPTIMIZER in _sections(each) or OPTIMIZER in each.problems for each in (ours, theirs)]
        if has_state == [False, True] and UNNAMED not in _sections(ours):
            yield "it has no optimizer state.", None
        if MODEL in theirs.problems:
            self.notes.append(f"The weights in {theirs.name!r} are not compared. {theirs.problems[MODEL]}")
        elif (has_state[1] or UNNAMED in _sections(theirs)) and not shared & {OPTIMIZER, UNNAMED}:
            self.notes.append(
                "Some saved state is not compared: it has no names, and each wrapper splits it otherwise."
            )
        for key, expected in (ours.tensors | theirs.tensors).items():
            section, name = key
            if section not in shared or is_ignored(name, self._ignored):
                continue
            label = f"the optimizer's {name!r}" if section == OPTIMIZER else repr(name)
            if key in ours.tensors and key in theirs.tensors:
                noise = again.tensors.get(key, expected).summary.distance(expected.summary)
                if text := self._between(ours.tensors[key], expected, noise, section):
                    yield f"{label} {text}.", name
            elif expected.summary.squares or section == MODEL:  # state of zeros is as good as none
                yield f"only {'it' if key in ours.tensors else f'the {self._reference.title} run'} has {label}.", name
        for name, count in theirs.counters.items():
            if ours.counters.get(name, count) != count == again.counters.get(name):
                yield f"{name!r} is {ours.counters[name]}, and not {count}.", name

    def _between(self, ours: Entry, theirs: Entry, noise: float, section: str) -> str | None:
        if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
            return f"is {ours.dtype} of shape {ours.shape}, and not {theirs.dtype} of shape {theirs.shape}"
        saved, expected = ours.summary, theirs.summary
        # Where the reference has saved a weight as it was at some step, this run must have saved its own of that step.
        due = [moment for moment in self._theirs.moments_of(expected) if moment in self._ours.values]
        if due and section != OPTIMIZER:
            if any(saved.is_same(self._ours.values[moment]) for moment in due):
                return None
            held = self._ours.moments_of(saved)
            rounding = torch.finfo(theirs.dtype).eps * expected.size if theirs.dtype.is_floating_point else 0
            if not held and saved.distance(expected) <= rounding:  # an average that has hardly moved
                return None
            found = f"is stale or early: it is the weight {_when(held[0][1])}" if held else "is no weight of this run"
            return f"{found}, and should be that {_when(due[0][1])}"
        allowed = NOISE_FACTOR * noise
        if theirs.dtype.is_floating_point or theirs.dtype.is_complex:
            rounding = max(Tolerance.of([theirs.dtype]).relative, torch.finfo(theirs.dtype).eps)
            allowed += max(self._tolerance, rounding) * expected.size
        error = saved.distance(expected)
        return off_by(error, allowed, expected.size) if error and not error <= allowed else None


def untrained_save(run: ScriptRun) -> Divergence | None:
    """For when no stock run tells what a file should hold: all backends might save the wrong weights alike."""
    history, stale = _History(run), None
    later = [each for each in run.checkpoints.values() if each.written_at > run.record.first_step_at]
    for checkpoint in later:
        for (section, name), entry in checkpoint.tensors.items():
            counts = {count for _, count in history.moments_of(entry.summary)}
            if counts and 0 not in counts:
                return None
            if section == MODEL and counts and max(counts) < len(run.record.steps):
                stale = stale or (checkpoint.name, name)
    if stale is None:
        return None
    text = f"in the file {stale[0]!r}: {stale[1]!r} is the weight {_when(0)}, and no file has trained weights."
    return Divergence("checkpoint", text, parameter=stale[1], file=stale[0])
