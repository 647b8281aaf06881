"""Makes a record of a result file, however far the check got."""

from __future__ import annotations

import collections
from pathlib import Path

from compat.gpu import journal, origin
from compat.records import CUT_OFF, FAILED, PASSED, Record


class ResultError(Exception):
    pass


def summarise(path: Path) -> Record:
    try:
        events = collections.defaultdict(list)
        for event in journal.read(path):
            events[event.pop("event")].append(event)
        (start,) = events["start"]
        if not events["machine"]:
            raise ResultError(f"{path} has no result: the check ended before it found a GPU.")
        return _record(start, events)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ResultError(f"{path} is not the result file of one `make gpu-check`: {error}") from error


def _record(start: journal.Event, events: dict[str, list[journal.Event]]) -> Record:
    (machine,) = events["machine"]
    outcomes = {name: "unfinished" for event in events["collected"] for name in event["tests"]}
    outcomes.update((event["name"], event["outcome"]) for event in events["test"])
    counts = collections.Counter(outcomes.values())
    statuses = {event["name"]: event["status"] for event in events["step"]}
    failures = [name for name, outcome in outcomes.items() if outcome == "failed"]
    # A crash fails a step and none of its tests.
    failures += [step for step, status in statuses.items() if status and not any(step in name for name in failures)]
    failures += [f"benchmark: the losses differ ({each['case']})" for each in events["benchmark"] if not each["agrees"]]
    unfinished = [step for step in start["steps"] if statuses.get(step) is None]
    return {
        "commit": start["commit"] or (origin.clean_commit() if start["digest"] == origin.digest() else None),
        "status": FAILED if failures else CUT_OFF if unfinished else PASSED,
        **{key: machine[key] for key in ("torch", "python", "simulated", "gpu", "gpus")},
        "tests": {kind: counts[kind] for kind in ("passed", "failed", "skipped", "unfinished")},
        "failures": failures,
        "unfinished": unfinished,
        "benchmark": [{**each, "timings": None} if machine["simulated"] else each for each in events["benchmark"]],
    }
