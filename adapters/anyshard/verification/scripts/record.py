"""Reads what the probes of a run write down, and joins the ranks' pieces."""

from __future__ import annotations

import collections
import dataclasses
import json
from pathlib import Path
from typing import Any

import torch

from anyshard.formats.dtypes import dtype_named
from anyshard.verification.scripts.summaries import Summary


@dataclasses.dataclass
class StepRecord:
    #: The weights of an optimizer that steps for the first time, before it does.
    starts: dict[str, Summary]
    gradients: dict[str, Summary]
    weights: dict[str, Summary]
    #: Those that each weight is stored in.
    dtypes: dict[str, torch.dtype]
    #: Of the slowest rank, without the probe's own time.
    seconds: float


class RunRecord:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._positions: dict[Path, int] = collections.defaultdict(int)
        #: By rank, the steps that not all ranks have made yet.
        self._waiting: dict[int, list[dict[str, Any]]] = collections.defaultdict(list)
        self._processes: dict[int, str] = {}
        self.ranks = 0
        self.steps: list[StepRecord] = []
        #: All that were computed in.
        self.dtypes: set[torch.dtype] = set()
        #: The highest of any rank, and whether that is GPU or host memory.
        self.peak: tuple[int, str] = (0, "host")
        #: For each kind of event, the processes that have had one.
        self.events: dict[str, set[int]] = collections.defaultdict(set)
        #: When the first step was made.
        self.first_step_at = 0.0
        self.has_rank_twice = False

    @property
    def is_stopped(self) -> bool:
        """Whether all ranks have come to the step after the last."""
        return 0 < self.ranks <= len(self.events["stop"])

    def read_on(self) -> None:
        for path in self._folder.iterdir():
            with path.open("rb") as file:
                file.seek(self._positions[path])
                text = file.read()
            *lines, unfinished = text.split(b"\n")
            self._positions[path] += len(text) - len(unfinished)
            for line in map(json.loads, lines):
                self._take(line, path.name)
        while self.ranks and all(self._waiting[rank] for rank in range(self.ranks)):
            self.steps.append(_step_of([self._waiting[rank].pop(0) for rank in range(self.ranks)]))

    def _take(self, line: dict[str, Any], process: str) -> None:
        self.events[line["event"]].add(int(process))
        self.peak = max(self.peak, tuple(line.get("peak", self.peak)), key=lambda peak: (peak[1] == "GPU", peak[0]))
        if line["event"] == "step":
            self.has_rank_twice |= self._processes.setdefault(line["rank"], process) != process
            self.ranks, self.first_step_at = line["ranks"], self.first_step_at or line["at"]
            self.dtypes.update(map(dtype_named, line["dtypes"]))
            self._waiting[line["rank"]].append(line)


def _step_of(lines: list[dict[str, Any]]) -> StepRecord:
    starts, gradients, weights = (
        _joined([line.get(kind, {}) for line in lines]) for kind in ("starts", "gradients", "weights")
    )
    factor = 1 / lines[0]["scale"] if lines[0]["scale"] else 1
    # No gradient and one of zeros differ only in what they do to the weight, and that is compared too.
    gradients = {
        name: gradients.get(name, Summary.of_parts(each.numel, [])).times(factor) for name, each in weights.items()
    }
    dtypes = {name: dtype_named(row[1]) for line in lines for name, row in line["weights"].items()}
    return StepRecord(starts, gradients, weights, dtypes, max(line["seconds"] for line in lines))


def _joined(ranks: list[dict[str, Any]]) -> dict[str, Summary]:
    """Where several ranks hold the same elements, their mean counts, so that a fault on any of them shows."""
    sizes: dict[str, int] = {}
    copies: dict[str, dict[int, list[list[float]]]] = collections.defaultdict(dict)
    for rows in ranks:
        for name, (numel, _, start, numbers) in rows.items():
            sizes[name] = numel
            if numbers is not None:
                copies[name].setdefault(start, []).append(numbers)
    return {name: Summary.of_parts(numel, map(_mean, copies[name].values())) for name, numel in sizes.items()}


def _mean(copies: list[list[float]]) -> list[float]:
    return copies[0] if len(copies) == 1 else [sum(column) / len(copies) for column in zip(*copies)]
