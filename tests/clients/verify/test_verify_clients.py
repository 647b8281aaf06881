"""`anyshard verify --script` on scripts for transformers, Lightning, mmengine and mmcv."""

import os
from pathlib import Path

import pytest

from cli.commands import anyshard_command

TRAINER = "--output_dir out --save_steps 2 --use_cpu --ddp_backend gloo"


@pytest.mark.parametrize(
    ("script", "flags", "reference"),
    [
        ("with_trainer.py", f"-- {TRAINER}", "stock"),
        ("with_lightning.py", "", "stock"),
        ("with_lightning.py", "--spawns", "stock"),
        # Without a GPU, these two run only under anyshard.
        ("with_mmengine.py", "", "fsdp1"),
        ("with_mmcv.py", "", "fsdp1"),
    ],
)
def test_it_gives_the_same_numbers_and_checkpoints(script, flags, reference, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    path = Path(__file__).with_name(script)
    done = anyshard_command("verify", "--backends", "fsdp1", "--steps", 4, "--json", "--script", path, *flags.split())
    report = done.report
    assert (done.status, report["reference"], report["runs"][-1]["status"]) == (0, reference, "same"), done.out
    assert (report["steps"], report["world_size"]) == (4, 2) and report["checkpoints"] and not os.listdir(tmp_path)
