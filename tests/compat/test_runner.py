"""How the matrix's runner reads results, shows them and decides what is left to do."""

import subprocess
import sys

import pytest

from compat import page, records, runner

REPORTED = """
import pytest

def test_passes(record_property):
    record_property("device", "CPU")
    record_property("declared fsdp1 full", "native")
    record_property("observed fsdp1 full", "effective")

def test_fails(record_property):
    record_property("declared fsdp1 mesh", "emulated")
    raise RuntimeError

def test_is_skipped(record_property):
    record_property("declared fsdp1 hybrid", "emulated")
    pytest.skip("too few GPUs")
"""


def test_a_report_becomes_cells_of_the_page(tmp_path):
    (tmp_path / "test_reported.py").write_text(REPORTED)
    command = [sys.executable, "-m", "pytest", "--junitxml=report.xml", "-o", "junit_family=xunit1", "--rootdir=."]
    subprocess.run([*command, "-c", "/dev/null", "test_reported.py"], cwd=tmp_path, capture_output=True, check=False)
    record = {"status": records.FAILED, **runner.read_report(tmp_path / "report.xml")}
    assert record["tests"] == {"passed": 1, "failed": 1, "skipped": 1}
    assert list(records.disagreements(record)) == [
        "mesh on fsdp1 is declared as 'emulated', but the result is 'failed'"
    ]
    lines = page.render({"2.1": record, "2.2": record, "2.3": {"status": records.NOT_INSTALLED}}).splitlines()
    assert {
        "| torch | 1.13 to 2.0 | 2.1 to 2.2 | 2.3 to 2.16 |",
        "| Ran on |  | CPU |  |",
        "| `full` | untested | native | untested |",
        "| `mesh` | untested | **fails** | untested |",
        "| `hybrid` | untested | untested | untested |",
        "- torch 2.1: `test_reported.py::test_fails`",
        "These could not be installed: 2.3.",
    } <= set(lines)


@pytest.mark.parametrize(
    ("declared", "observed"),
    [("native", "refused"), ("emulated", "ineffective"), ("ignored: why", "effective"), ("refused: why", "trained")],
)
def test_a_wrong_declaration_is_a_disagreement(declared, observed):
    assert not records.agree(declared, observed)


@pytest.fixture
def commit(tmp_path, monkeypatch):
    """Commits a change of one file to a new repository, which the runner takes for the project's."""
    monkeypatch.setattr(runner, "ROOT", tmp_path)
    runner.git("init")

    def change(name):
        with (tmp_path / name).open("a") as file:
            file.write("more")
        runner.git("add", name)
        runner.git("-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "--no-gpg-sign", "-m", name)
        return runner.git("rev-parse", "HEAD")

    return change


def test_only_a_pass_on_the_same_code_is_skipped(commit):
    first, documented, changed = commit("pyproject.toml"), commit("README.md"), commit("pyproject.toml")

    def is_done(head=first, options=(), **facts):
        record = {"commit": first, "status": records.PASSED, "suite": "whole", "device": "CPU", **facts}
        return runner.is_done("2.1", record, head, runner.Options({}, **dict(options)))

    assert is_done() and is_done(documented) and is_done(changed, {"keep_since": first})
    assert not is_done(changed) and not is_done(changed, {"keep_since": documented})
    assert not is_done(status=records.FAILED) and not is_done(status=records.NOT_INSTALLED)
    assert not is_done(options={"again": True}) and not is_done(options={"device": "cuda"})
    assert not is_done(suite="core") and is_done(suite="core", options={"core_only": True})
    assert not is_done(commit="0" * 40)
