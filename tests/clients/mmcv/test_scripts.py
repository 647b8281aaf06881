"""Whole processes: `anyshard run`, installing before any import, and the example."""

import json
import subprocess
import sys

import pytest
from click.testing import CliRunner
from mmcv_jobs import read, saved_in, without_pauses

from anyshard.cli import main
from examples import mmcv_digits
from ranks import on_ranks, rank

SCRIPT = """
import json, multiprocessing, sys

def report():
    loaded = sorted({"mmcv", "mmengine", "fairscale", "transformers"} & sys.modules.keys())
    from fairscale.nn import FullyShardedDataParallel
    print(json.dumps([loaded, FullyShardedDataParallel.__module__.split(".")[0]]), flush=True)

if __name__ == "__main__":
    import sibling
    report()
    child = multiprocessing.get_context("spawn").Process(target=report)
    child.start()
    child.join()
    import torch
    from mmengine.model import MMDistributedDataParallel
    model = MMDistributedDataParallel(torch.nn.Linear(2, 2))
    print(json.dumps([sys.argv[1:], model.backend, model.plan.strategy]))
    sys.exit(7)
"""


def test_run_installs_each_drop_in_and_imports_none_of_their_packages(tmp_path):
    folder = tmp_path / "my café"
    folder.mkdir()
    (folder / "script.py").write_text(SCRIPT)
    (folder / "sibling.py").touch()
    (folder / "options.YAML").write_text("backend: FSDP1\r\nstrategy: grad_op\r\n", encoding="utf-8-sig")
    command = [sys.executable, "-m", "anyshard", "run", "--config", folder / "options.YAML", folder / "script.py"]
    done = subprocess.run([*command, "--config", "x", "--help"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 7, done.stderr
    reports = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("[[")]
    assert reports == [[[], "anyshard"], [[], "anyshard"], [["--config", "x", "--help"], "fsdp1", "grad_op"]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("options.json", '{"stratgy": "full"}', "Did you mean 'strategy'"),
        ("options.json", '{"backend": "fsdp3"}', "Unknown backend"),
        ("options.json", "[1]", "must map option names"),
        ("options.json", "[" * 100_000, "cannot be read"),
        ("options.json", " " * (2 << 20), "over 1,048,576 bytes"),
        ("options.yml", "units: !!python/name:os.system", "cannot be read"),
        ("config.py", "model = dict()", "goes after the script"),
    ],
    ids=lambda value: value[:20],
)
def test_run_refuses_a_bad_file_of_options(name, text, message, tmp_path):
    (tmp_path / name).write_text(text)
    result = CliRunner().invoke(main, ["run", "--config", str(tmp_path / name), __file__])
    assert result.exit_code == 2 and message in result.output


@on_ranks(2)
def test_the_example_learns(tmp_path):
    without_pauses()
    sys.argv = ["digits", "--iterations", "75", "--work-dir", str(tmp_path)]
    writes = rank() == 0
    mmcv_digits.main()
    if not writes:  # as under DDP, it does not wait for the save
        return
    assert saved_in(tmp_path) == ["best_accuracy_iter_75.pth", "iter_75.pth", "latest.pth"]
    assert read(tmp_path / "best_accuracy_iter_75.pth")["meta"]["hook_msgs"]["best_score"] > 0.93


def test_a_script_under_run_can_import_our_wrapper_first(tmp_path):
    (tmp_path / "train.py").write_text("from anyshard.dropin.mmcv import FSDP2Wrapper\nprint(FSDP2Wrapper.__name__)")
    command = [sys.executable, "-m", "anyshard", "run", tmp_path / "train.py"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=120).stdout == "FSDP2Wrapper\n"
