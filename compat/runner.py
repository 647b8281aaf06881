"""Runs the matrix's steps on the current commit, and records each as soon as it ends."""

from __future__ import annotations

import collections
import dataclasses
import itertools
import json
import subprocess
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from xml.etree import ElementTree

from compat import page, records
from compat.environments import InstallError, Workspace, environment, workspace
from compat.matrix import CROSSINGS, RELEASES, RESUME, Release
from compat.records import FAILED, NOT_INSTALLED, PASSED, ROOT, Record

WORK = ROOT / "build" / "compat"
# A change to anything else cannot change a result.
_TESTED = ("adapters", "tests", "examples", "pyproject.toml", "compat/matrix.py", "compat/crossing.py")
# These compare the records with the code and the page, which holds again only once the run is over.
_ABOUT_THE_RECORDS = "tests/compat/test_records.py"
_WITH_CLIENTS = ("tests/clients/", "tests/downstream/")
# It forks its ranks with the tests' own code, in the setting that their conftest makes.
_CROSSING_VARIABLES = {
    "PYTHONPATH": "tests:tests/helpers",
    "OMP_NUM_THREADS": "1",
    "PYTORCH_NVML_BASED_CUDA_CHECK": "1",
}


@dataclasses.dataclass(frozen=True)
class Options:
    ready: Mapping[str, Path]
    device: str = "cpu"
    core_only: bool = False
    again: bool = False
    #: Results from this commit or a later one count as current.
    keep_since: str | None = None

    def suite_of(self, release: Release) -> str:
        return "core" if self.core_only else release.suite


def git(*arguments: str) -> str | None:
    """Its output, or None if it says no."""
    done = subprocess.run(["git", *arguments], cwd=ROOT, capture_output=True, text=True, check=False)
    return done.stdout.strip() if done.returncode == 0 else None


def is_done(step: str, record: Record | None, commit: str, options: Options) -> bool:
    if options.again or record is None or record["status"] != PASSED:
        return False
    if (record["device"] == "CPU") != (options.device == "cpu"):
        return False
    if step != RESUME and record["suite"] not in ("whole", options.suite_of(RELEASES[step])):
        return False
    if options.keep_since and git("merge-base", "--is-ancestor", options.keep_since, record["commit"]) is not None:
        return True
    return git("diff", "--quiet", record["commit"], commit, "--", *_TESTED) is not None


def run(steps: Sequence[str], commit: str, options: Options) -> bool:
    if git("status", "--porcelain", "--", *_TESTED):
        print(f"Testing commit {commit}. Changes that are not committed are left out.")
    passed = True
    for step in steps:
        print(f"{step:7}", end="", flush=True)
        if is_done(step, records.read_all().get(step), commit, options):
            print("passed already")
            continue
        started, log = time.monotonic(), WORK / f"{step}.log"
        with workspace(WORK / step, commit, log) as space:
            try:
                result = _cross(space, options) if step == RESUME else _test(space, RELEASES[step], options)
            except InstallError:
                result = {"status": NOT_INSTALLED}
        records.write(step, {"commit": commit, **result})
        page.write()
        print(f"{page.outcome(result)} in {time.monotonic() - started:.0f} s, see {log.relative_to(ROOT)}")
        for name in result.get("failures", [])[:20]:
            print(f"         {name}")
        passed &= result["status"] == PASSED
    return passed


def core_files(source: Path) -> list[str]:
    """Collecting the other files would import packages that take longer than the tests."""
    files = (path for path in sorted(source.glob("tests/**/test_*.py")) if "mark.core" in path.read_text("utf-8"))
    names = (path.relative_to(source).as_posix() for path in files)
    return [name for name in names if name != _ABOUT_THE_RECORDS and not name.startswith(_WITH_CLIENTS)]


def _test(space: Workspace, release: Release, options: Options) -> Record:
    suite, report = options.suite_of(release), space.folder / "report.xml"
    chosen = ["-m", "core", *core_files(space.source)] if suite == "core" else [f"--ignore={_ABOUT_THE_RECORDS}"]
    with environment(space, release, options.ready) as python:
        passed = space.run(
            *(python, "-m", "pytest", "-q", "--durations=15", f"--device={options.device}", *chosen),
            *(f"--junitxml={report}", "-o", "junit_family=xunit1", f"--basetemp={space.folder / 'temporary'}"),
        )
        found = read_report(report) if report.exists() else {}
        is_wheel = Path(found.pop("package", "")).is_relative_to(python.parent.parent)
    is_release = found.get("torch", "").startswith(f"{release.name}.")
    return {"status": PASSED if passed and is_wheel and is_release else FAILED, "suite": suite, **found}


def read_report(path: Path) -> Record:
    """Counts, failures and the properties that the tests recorded, from pytest's JUnit file."""
    found: Record = {}
    cells: Record = {"declared": collections.defaultdict(dict), "observed": collections.defaultdict(dict)}
    counts, failures = dict.fromkeys(("passed", "failed", "skipped"), 0), []
    for case in ElementTree.parse(path).iter("testcase"):
        tags = {child.tag for child in case}
        outcome = "failed" if tags & {"failure", "error"} else "skipped" if "skipped" in tags else "passed"
        counts[outcome] += 1
        if outcome == "failed":
            failures.append(f"{case.get('file')}::{case.get('name')}")
        for item in case.iter("property"):
            kind, *cell = item.attrib["name"].split()
            if kind in cells:
                backend, feature = cell
                cells[kind][backend][feature] = item.attrib["value"]
                if outcome == "failed":
                    cells["observed"][backend].setdefault(feature, FAILED)
            elif kind in ("torch", "python", "device", "package"):
                found[kind] = item.attrib["value"]
    return {**found, "tests": counts, "failures": failures, **cells}


def _cross(space: Workspace, options: Options) -> Record:
    jobs = [
        (run, action, space.folder / f"crossing-{index}")
        for index, crossing in enumerate(CROSSINGS)
        for run, action in zip(crossing, ("save", "resume"))
    ]
    reports = []
    for release, group in itertools.groupby(jobs, key=lambda job: job[0].release):
        with environment(space, RELEASES[release], options.ready) as python:
            for run, action, folder in group:
                arguments = (action, run.backend, str(run.ranks), options.device, folder)
                if not space.run(python, "-m", "compat.crossing", *arguments, variables=_CROSSING_VARIABLES):
                    return {"status": FAILED, "failures": [f"{action} on torch {release} with {run.backend}"]}
                reports.append({**json.loads((folder / f"{action}.json").read_text()), **dataclasses.asdict(run)})
    crossings = [{"saved": saved, "resumed": resumed} for saved, resumed in zip(reports[::2], reports[1::2])]
    return {"status": PASSED, "device": reports[0]["device"], "crossings": crossings}
