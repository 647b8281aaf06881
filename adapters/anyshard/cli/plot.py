"""The reports of `anyshard verify`, as pictures."""

from __future__ import annotations

import importlib.util
import math
from pathlib import Path
from typing import Any

from anyshard.errors import ShardingError

_SUFFIXES = (".png", ".svg", ".pdf")
_MARKERS = "os^Dv"


def title_of(run: dict[str, Any]) -> str:
    return f"{run['resumed_from']} -> {run['backend']}" if run["resumed_from"] else str(run["backend"])


def check_plot(path: Path) -> None:
    """Before the training, which takes a while."""
    if path.suffix.lower() not in _SUFFIXES:
        raise ShardingError(f"--plot {str(path)!r} must end in one of {', '.join(_SUFFIXES)}.")
    if not path.parent.is_dir():
        raise ShardingError(f"--plot {str(path)!r} is in a folder that does not exist.")
    if importlib.util.find_spec("matplotlib") is None:
        raise ShardingError("--plot needs matplotlib: install anyshard's 'plot' extra.")


def draw_losses(report: dict[str, Any], path: Path) -> None:
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(9, 6), layout="constrained")
    curves, gaps = figure.subplots(2, sharex=True)
    expected = report["unsharded_losses"]
    curves.plot(expected, color="0.8", linewidth=6, label="unsharded")
    backends = [run["backend"] for run in report["runs"]]
    for run in report["runs"]:
        index, losses = backends.index(run["backend"]), [math.nan if x is None else x for x in run["losses"]]
        steps = range(run["first_step"], run["first_step"] + len(losses))
        # Open markers of different shapes, since curves that agree lie on top of each other.
        style = {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)], "markersize": 9, "fillstyle": "none"}
        label = title_of(run) + ("" if run["status"] == "same" else f" ({run['status']})")
        curves.plot(steps, losses, linestyle="none" if run["resumed_from"] else "-", label=label, **style)
        gaps.plot(steps, [loss - expected[step] for step, loss in zip(steps, losses)], **style)
    curves.set(ylabel="loss, mean of all ranks")
    gaps.set(xlabel="step (the last follows the resume)", ylabel="loss minus unsharded")
    gaps.xaxis.get_major_locator().set_params(integer=True)
    curves.legend(loc="upper left", bbox_to_anchor=(1, 1))
    _save(figure, path)


def draw_runs(report: dict[str, Any], path: Path) -> None:
    """Of a script: the errors at each step, and peak memory and step time side by side."""
    figure = importlib.import_module("matplotlib.figure").Figure(figsize=(10, 7), layout="constrained")
    curves, (memory, speed) = figure.subplots(2, 2)
    runs = [run for run in report["runs"] if run["steps"]]
    colours = [f"C{index}" if run["backend"] else "0.6" for index, run in enumerate(runs)]
    for axes, kind in zip(curves, ("gradient", "weight")):
        for index, run in enumerate(runs):
            if errors := [math.nan if each is None else each for each in run["errors"][kind]]:
                style = {"color": colours[index], "marker": _MARKERS[index % len(_MARKERS)], "fillstyle": "none"}
                axes.plot(range(1, len(errors) + 1), errors, label=f"{run['name']} ({run['status']})", **style)
        axes.set_yscale("symlog", linthresh=1e-9)  # runs that agree to the bit have no error
        axes.set(
            xlabel="step", ylabel=f"relative error of all {kind}s, from {report['reference']}", ylim=(-1e-10, None)
        )
        axes.xaxis.get_major_locator().set_params(integer=True)
    curves[0].legend()
    where = "GPU" if report["device"] == "cuda" else "host"
    for axes, key, unit, label in (
        (memory, "peak_bytes", 1 << 20, f"peak {where} memory of a rank, MiB"),
        (speed, "step_seconds", 1e-3, "median step time, ms"),
    ):
        shown = [(run["name"], run[key] / unit, colour) for run, colour in zip(runs, colours) if run[key]]
        bars = axes.barh([each[0] for each in shown], [each[1] for each in shown], color=[each[2] for each in shown])
        axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.margins(x=0.15)
        axes.invert_yaxis()
        axes.set(xlabel=label)
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    try:
        figure.savefig(path)
    except OSError as error:
        raise ShardingError(f"--plot {str(path)!r} cannot be written: {error.strerror}.") from error
