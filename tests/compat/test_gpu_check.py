"""How `make gpu-check` keeps its deadline, and what `python -m compat take` makes of its result file."""

import os
import subprocess
import sys
import threading
import time

import pytest

from compat import __main__ as command_line
from compat import page, records, runner
from compat.gpu import check, journal, kit
from compat.gpu.session import Session
from compat.gpu.summary import summarise

SUITE = """
import os, pathlib, time

def test_passes():
    pass

def test_fails():
    raise RuntimeError("out of luck")

def test_hangs_with_a_rank():
    if os.fork() == 0:
        with pathlib.Path(__file__).with_name("pipe").open("w"):
            time.sleep(60)
    time.sleep(60)

def test_is_never_reached():
    pass
"""
TIMINGS = {"milliseconds": 12.3, "to_plain": [1.11, 1.23, 1.35], "to_fsdp2": [0.71, 0.82, 0.93]}


def begin(path, steps, simulated=True):
    journal.append(path, "start", steps=steps, commit="abcdef12" * 5, digest="")
    journal.append(path, "machine", torch="2.11.0", python="3.12.3", simulated=simulated, gpu="Some Card", gpus=1)


def session_in(folder, seconds):
    variables = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return Session(folder / "result.jsonl", folder / "log.txt", time.monotonic() + seconds, variables)


@pytest.fixture
def take(tmp_path, monkeypatch):
    """Runs the command on records and a page of the test's own, and returns that page."""
    monkeypatch.setattr(records, "FOLDER", tmp_path)
    monkeypatch.setattr(page, "PATH", tmp_path / "page.md")

    def run(path):
        monkeypatch.setattr(sys, "argv", ["compat", "take", str(path)])
        assert command_line.main() == 0
        return page.PATH.read_text(encoding="utf-8")

    return run


def test_each_core_file_runs_once_or_is_left_out_and_the_longest_start_first():
    files = check.files_in_order()
    assert sorted([*files, *check.LEFT_OUT]) == sorted(runner.core_files(records.ROOT))
    assert "tests/gpu/test_races.py" in files[:3] and "tests/gpu/test_offload.py" in files


def test_the_deadline_ends_a_step_and_starts_no_other(tmp_path):
    session, started = session_in(tmp_path, 0.5), time.monotonic()
    begin(session.result, ["hangs", "late"])
    for step in ("hangs", "late"):
        session.run(step, "-c", "import time; time.sleep(60)")
    assert time.monotonic() - started < 10
    assert [event["name"] for event in journal.read(session.result) if event["event"] == "step"] == ["hangs"]
    record = summarise(session.result)
    assert (record["status"], record["unfinished"]) == (records.CUT_OFF, ["hangs", "late"])


def test_a_run_that_is_cut_off_keeps_its_results_and_leaves_no_rank(tmp_path, take):
    (file := tmp_path / "test_suite.py").write_text(SUITE)
    os.mkfifo(tmp_path / "pipe")
    session = session_in(tmp_path, 50)
    begin(session.result, [str(file)])
    tests = threading.Thread(target=session.run_tests, args=(str(file), "-c", os.devnull, f"--rootdir={tmp_path}"))
    tests.start()
    # It reads until the forked rank is dead, and says when that rank has started.
    watch = "import sys; pipe = open(sys.argv[1]); print(flush=True); pipe.read()"
    command = ["timeout", "50", sys.executable, "-c", watch, tmp_path / "pipe"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watcher:
        watcher.stdout.readline()
        assert summarise(session.result)["tests"] == {"passed": 1, "failed": 1, "skipped": 0, "unfinished": 2}
        session.interrupted.set()
        tests.join()
        assert watcher.wait(10) == 0
    assert "out of luck" in session.result.read_text()
    with session.result.open("a") as result:
        result.write('{"event": "test", "na')
    text = take(session.result)
    assert "| 1 simulated GPU | 2.11.0 | 3.12.3 | failed | 1 passed, 1 failed, 2 unfinished | none | abcdef12 |" in text
    assert "- `test_suite.py::test_fails`" in text and "these did not finish" in text


def test_a_crash_outside_any_test_fails_the_check(tmp_path):
    session = session_in(tmp_path, 50)
    begin(session.result, ["benchmark"])
    session.run("benchmark", "-c", "raise SystemExit(9)")
    record = summarise(session.result)
    assert (record["status"], record["failures"]) == (records.FAILED, ["benchmark"])


@pytest.mark.parametrize("simulated", [True, False])
def test_only_a_real_gpu_has_timings_on_the_page(simulated, tmp_path, take):
    begin(path := tmp_path / "result.jsonl", ["benchmark"], simulated)
    journal.append(path, "benchmark", case="a model", agrees=True, timings=TIMINGS)
    journal.append(path, "step", name="benchmark", status=0)
    text = take(path)
    assert ("| Some Card | 2.11.0 | a model | 12.3 | 1.23 (1.11-1.35) | 0.82 (0.71-0.93) |" in text) != simulated
    assert ("No run on a real GPU is recorded" in text) == ("Some Card" not in text) == simulated
    (record,) = records.read_checks()
    assert record["status"] == records.PASSED and (record["benchmark"][0]["timings"] is None) == simulated


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is not the result file"),
        ("[1]\n", "is not the result file"),
        ("{\n}\n", "is not the result file"),
        ('{"event": "start"}\n', "before it found a GPU"),
    ],
)
def test_another_file_is_refused(text, message, tmp_path, take, capsys):
    (path := tmp_path / "other").write_text(text)
    with pytest.raises(SystemExit, match="2"):
        take(path)
    assert message in capsys.readouterr().err and records.read_checks() == []


def test_the_kit_supplies_only_what_is_missing(tmp_path, monkeypatch):
    assert kit.supplements(tmp_path) == []
    monkeypatch.setitem(sys.modules, "fairscale", None)
    with pytest.raises(ModuleNotFoundError, match=r"no fairscale\. Run `make gpu-kit`"):
        kit.supplements(tmp_path)
    (tmp_path / "fairscale").mkdir()
    assert kit.supplements(tmp_path) == [tmp_path / "fairscale"]
