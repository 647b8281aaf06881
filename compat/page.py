"""Makes docs/compatibility.md from the records, which hold each backend's declarations beside the results."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from string import Template

from compat import records
from compat.gpu import section
from compat.markdown import table
from compat.matrix import RELEASES, RESUME
from compat.records import NOT_INSTALLED, ROOT, Record

PATH = ROOT / "docs" / "compatibility.md"
_TEMPLATE = ROOT / "compat" / "page.md.in"
_UNTESTED = "untested"


def outcome(record: Record) -> str:
    counts = ", ".join(f"{count} {kind}" for kind, count in record.get("tests", {}).items() if count)
    explains_itself = record["status"] == records.PASSED or record.get("tests", {}).get("failed")
    return counts if counts and explains_itself else str(record["status"])


def _releases(results: Mapping[str, Record]) -> str:
    def row(name: str) -> list[str]:
        record = results.get(name, {"status": _UNTESTED})
        facts = [record.get(key, "") for key in ("python", "device", "suite")]
        return [record.get("torch", name), *facts, outcome(record), record.get("commit", "")[:8]]

    text = table(("torch", "Python", "Device", "Suite", "Result", "Commit"), map(row, RELEASES))
    missing = [name for name in RELEASES if results.get(name, {}).get("status") == NOT_INSTALLED]
    failures = [f"- torch {name}: `{test}`" for name in RELEASES for test in results.get(name, {}).get("failures", [])]
    if missing:
        text += f"\n\nThese could not be installed: {', '.join(missing)}."
    return text + ("\n\nThese tests failed:\n\n" + "\n".join(failures) if failures else "")


def _crossings(record: Record | None) -> str:
    if record is None or "crossings" not in record:
        return f"Result: {record['status'] if record else _UNTESTED}."

    def side(run: Record) -> str:
        return f"torch {run['release']}, {run['backend']}, {run['ranks']} ranks"

    rows = (
        (
            *(side(each["saved"]), side(each["resumed"]), record["device"]),
            *(f"{each['resumed'][key]:.1e}" for key in ("difference", "difference_without_optimizer")),
            record["commit"][:8],
        )
        for each in record["crossings"]
    )
    return table(("Saved on", "Resumed on", "Device", "Difference", "With a fresh optimizer", "Commit"), rows)


def _cell(record: Record, backend: str, feature: str, reasons: list[str]) -> str:
    observed = record.get("observed", {}).get(backend, {}).get(feature)
    if observed is None:
        return _UNTESTED
    declared = record["declared"][backend][feature]
    if not records.agree(declared, observed):
        return "**fails**"
    level, _, reason = declared.partition(": ")
    if reason and reason not in reasons:
        reasons.append(reason)
    mark = "\\*" if observed == "trained" and level != "ignored" else ""
    return level + mark + (f" ({reasons.index(reason) + 1})" if reason else "")


def _backend(results: Mapping[str, Record], backend: str, features: Sequence[str], reasons: list[str]) -> str:
    """Neighbouring releases with equal results share a column, and features with equal results a row."""

    def column(name: str) -> list[str]:
        record = results.get(name, {})
        return [record.get("device", ""), *(_cell(record, backend, feature, reasons) for feature in features)]

    runs = [(cells, list(names)) for cells, names in itertools.groupby(RELEASES, key=column)]
    header = [names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}" for _, names in runs]
    devices, *outcomes = zip(*(cells for cells, _ in runs))
    alike: dict[tuple[str, ...], list[str]] = {}
    for feature, cells in zip(features, outcomes):
        alike.setdefault(cells, []).append(f"`{feature}`")
    rows = [("Ran on", *devices), *((", ".join(names), *cells) for cells, names in alike.items())]
    return f"### {backend}\n\n{table(['torch', *header], rows)}"


def render(results: Mapping[str, Record], checks: Sequence[Record] = ()) -> str:
    declared = [record.get("declared", {}) for record in results.values()]
    backends = dict.fromkeys(backend for each in declared for backend in each)
    features = list(dict.fromkeys(feature for each in declared for cells in each.values() for feature in cells))
    reasons: list[str] = []
    tables = [_backend(results, backend, features, reasons) for backend in backends]
    notes = "\n".join(f"{number}. {reason}." for number, reason in enumerate(reasons, 1))
    return Template(_TEMPLATE.read_text(encoding="utf-8")).substitute(
        releases=_releases(results),
        checks=section.render(checks),
        crossings=_crossings(results.get(RESUME)),
        features="\n\n".join([*tables, notes]),
    )


def write() -> None:
    records.replace_text(PATH, render(records.read_all(), records.read_checks()))
