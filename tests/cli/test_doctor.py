"""`anyshard doctor`, as a user runs it."""

import json
import os
import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner

from anyshard.backends.features import FEATURES
from anyshard.cli import main
from anyshard.versions.traps import find_traps
from parity import BACKENDS, TORCH


def doctor(*arguments, first_on_path=None):
    path = os.pathsep.join(filter(None, [first_on_path and str(first_on_path), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "anyshard", "doctor", *arguments]
    return subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, capture_output=True, text=True, timeout=300)


def record_as_installed(folder, name, version, *lines):
    """Traps are found from packages' metadata alone."""
    info = folder / f"{name.replace('-', '_')}-{version}.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("\n".join(["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}", *lines]))


def test_every_backend_of_this_release_works():
    done = doctor("--json")
    report = json.loads(done.stdout)
    assert {name for name, result in report["backends"].items() if result["status"] == "works"} == set(BACKENDS)
    assert list(report["features"]) == list(FEATURES)
    assert report["features"]["hybrid"]["ddp"] == {"level": "refused", "reason": "ddp shards nothing", "repair": None}
    if "fsdp2" not in BACKENDS:
        assert report["backends"]["fsdp2"]["repair"] == 'pip install "torch>=2.4"'
    assert done.returncode == any(trap["is_finding"] for trap in report["traps"])


def test_an_install_that_crashes_is_reported_and_the_rest_is_tried(tmp_path):
    (tmp_path / "fairscale.py").write_text("import os\nos._exit(9)\n")
    record_as_installed(tmp_path, "fairscale", "0.4.0")
    done = doctor(first_on_path=tmp_path)
    assert done.returncode == 1
    assert "fairscale: fails: a rank died with status 9" in done.stdout
    assert "fsdp1: works" in done.stdout and "ddp: works" in done.stdout
    assert 'To mend it: pip install "fairscale>=0.4.13"' in done.stdout


@pytest.mark.parametrize(
    ("package", "words", "applies"),
    [
        (("mmcv-full", "1.7.2"), "cannot scatter", TORCH >= (2, 1)),
        (("mmcv", "1.7.2"), "cannot open a checkpoint", TORCH >= (2, 6)),
        (("mmcv", "2.1.0"), "mmcv", False),
        (("numpy", "2.0.0rc1"), "NumPy 1", TORCH < (2, 3)),
        (("transformers", "9.0", 'Requires-Dist: torch<99,>=98.1; extra == "torch"'), "needs torch 98.1", True),
        (("transformers", "4.0", "Requires-Dist: torchx>=98", "Requires-Dist: torch (>=1.9)"), "transformers", False),
    ],
)
def test_traps_follow_what_is_installed(tmp_path, monkeypatch, package, words, applies):
    record_as_installed(tmp_path, *package)
    monkeypatch.syspath_prepend(tmp_path)
    assert any(words in trap.problem for trap in find_traps()) == applies


def test_a_device_that_is_not_there_is_bad_input(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    result = CliRunner().invoke(main, ["doctor", "--device", "CUDA"])
    assert result.exit_code == 2
    assert "Use --device cpu" in result.output
