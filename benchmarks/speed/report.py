"""The results as a table and as a plot."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.speed.contenders import BASELINE, CONTENDERS
from benchmarks.speed.race import Quartiles, Timing

_MIB = 2**20


@dataclasses.dataclass(frozen=True)
class Result:
    title: str
    timings: Mapping[str, Timing]
    peaks: Mapping[str, int]


def _ratio(quartiles: Quartiles | None) -> str:
    return "" if quartiles is None else "{1:.2f} ({0:.2f}-{2:.2f})".format(*quartiles)


def table(result: Result) -> str:
    rows = [("contender", "ms", f"time / {BASELINE}", "time / rival", "peak MiB", "peak / rival", "loss error")]
    for name, timing in result.timings.items():
        peak, rival_peak = result.peaks.get(name), result.peaks.get(CONTENDERS[name].rival)
        rows.append(
            (
                name,
                "{1:.0f} ({0:.0f}-{2:.0f})".format(*(1000 * each for each in timing.seconds)),
                _ratio(timing.to_baseline),
                _ratio(timing.to_rival),
                f"{peak / _MIB:,.1f}" if peak else "",
                f"{peak / rival_peak:.2f}" if peak and rival_peak else "",
                "" if timing.loss_error is None else f"{timing.loss_error:.0e}{'' if timing.agrees else ' DIFFERS'}",
            )
        )
    widths = [max(map(len, column)) for column in zip(*rows)]
    rows.insert(1, tuple("-" * width for width in widths))
    lines = ["| " + " | ".join(cell.ljust(width) for cell, width in zip(row, widths)) + " |" for row in rows]
    return "\n".join([f"{result.title} per rank", "", *lines, ""])


def plot(results: Sequence[Result], setting: str, path: Path) -> None:
    from matplotlib.figure import Figure

    names = [name for name in results[0].timings if all(name in result.timings for result in results)]
    colours = ["tab:blue" if CONTENDERS[name].rival else "silver" for name in names]
    rows = 2 if results[0].peaks else 1
    figure = Figure(figsize=(2.5 + 2.8 * len(results), rows * (1 + 0.22 * len(names))), layout="constrained")
    figure.suptitle(f"{setting}. Lower is better.")
    grid = figure.subplots(rows, len(results), sharey=True, squeeze=False)
    grid[0][0].invert_yaxis()
    for result, (time, *memory) in zip(results, grid.T):
        low, median, high = zip(*(result.timings[name].to_baseline for name in names))
        spread = [[b - a for a, b in zip(low, median)], [b - a for a, b in zip(median, high)]]
        time.barh(names, median, xerr=spread, color=colours)
        time.set_title(result.title, fontsize="medium")
        time.set_xlabel(f"step time / {BASELINE}")
        for axes in memory:
            axes.barh(names, [result.peaks[name] / _MIB for name in names], color=colours)
            axes.set_xlabel("peak MiB per rank")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=80)
