"""The part of the compatibility page that shows the records of `make gpu-check`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from compat.markdown import table
from compat.records import Record

_MOST_FAILURES = 20


def render(checks: Sequence[Record]) -> str:
    warning = "" if any(not check["simulated"] for check in checks) else "**No run on a real GPU is recorded.**"
    return f"{warning}\n\n{describe(checks) if checks else ''}".strip()


def describe(checks: Sequence[Record]) -> str:
    header = ("Device", "torch", "Python", "Result", "Core suite", "Benchmark's losses", "Commit")
    parts = [table(header, map(_row, checks))]
    parts += [note for check in checks for note in _notes(check)]
    if rows := [_timings(check, case) for check in checks if not check["simulated"] for case in check["benchmark"]]:
        parts.append("One rank's step, as medians and quartiles of ratios that are taken within each round:")
        parts.append(table(("Device", "torch", "Model", "ms", "Time / plain model", "Time / FSDP2"), rows))
    return "\n\n".join(parts)


def _device(check: Record) -> str:
    return f"{check['gpus']} simulated GPU" if check["simulated"] else f"{check['gpus']} real GPU: {check['gpu']}"


def _row(check: Record) -> Sequence[str]:
    counts = ", ".join(f"{count} {kind}" for kind, count in check["tests"].items() if count) or "not reached"
    agreements = [case["agrees"] for case in check["benchmark"]]
    losses = "none" if not agreements else "same" if all(agreements) else "**differ**"
    commit = check["commit"][:8] if check["commit"] else "not committed"
    return (_device(check), check["torch"], check["python"], check["status"], counts, losses, commit)


def _notes(check: Record) -> Iterator[str]:
    for verb, names in (("failed", check["failures"]), ("did not finish", check["unfinished"])):
        if names:
            lines = [f"- `{name}`" for name in names[:_MOST_FAILURES]]
            lines += [f"- {len(names) - _MOST_FAILURES} more"] * (len(names) > _MOST_FAILURES)
            yield f"With torch {check['torch']} on {_device(check)}, these {verb}:\n\n" + "\n".join(lines)


def _timings(check: Record, case: Record) -> Sequence[str]:
    timings = case["timings"]
    ratios = ("{1:.2f} ({0:.2f}-{2:.2f})".format(*timings[key]) for key in ("to_plain", "to_fsdp2"))
    return (check["gpu"], check["torch"], case["case"], f"{timings['milliseconds']:.1f}", *ratios)
