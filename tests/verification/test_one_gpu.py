"""`verify` and `doctor` with all their ranks on one simulated GPU, whose NCCL refuses that as the real one does."""

import json
import os
import subprocess
import sys

import pytest

from compat.records import ROOT
from parity import BACKENDS
from simulator.activation import environment

pytestmark = pytest.mark.simulated


def report_of(*arguments):
    command = [sys.executable, "-m", "anyshard", *arguments, "--device", "cuda", "--json"]
    variables = {**os.environ, **environment(gpus=1)}
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True, timeout=300)
    assert done.stdout, done.stderr
    return json.loads(done.stdout)


def assert_says_where(notes, ranks):
    assert "simulated GPU" in notes[0] and f"The {ranks} ranks shared 1 GPU" in notes[1]


def test_verify_shares_the_gpu_and_says_so():
    model = ("examples/verify_me.py:build", "--loss", "examples/verify_me.py:loss")
    report = report_of("verify", *model, "--world-size", "3", "--steps", "1")
    assert report["same"] and report["device"] == "cuda"
    assert {run["backend"] for run in report["runs"]} == set(BACKENDS)
    assert_says_where(report["notes"], 3)


def test_doctor_shares_the_gpu_and_says_so():
    report = report_of("doctor")
    assert {name for name, result in report["backends"].items() if result["status"] == "works"} == set(BACKENDS)
    assert_says_where(report["devices"]["notes"], 2)
