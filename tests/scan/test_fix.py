import os
import subprocess
import textwrap

import pytest

from scan.scanning import FAIRSCALE, FSDP1, report_of, scan, write

#: Lines that start with - are in the old file only, and those with + in the new one.
REWRITES = {
    "whole import": """
        -from  fairscale.nn.wrap.auto_wrap  import (  # why
        +from  anyshard.dropin.fairscale  import (  # why
             enable_wrap ,  # enters
             wrap as shard)
         text = 'from fairscale.nn import wrap'  # fairscale.nn.wrap
    """,
    "part of an import": """
         try:
        -\tfrom fairscale.nn import Pipe, FullyShardedDataParallel as FSDP  # noqa: F401
        +\tfrom anyshard.dropin.fairscale import FullyShardedDataParallel as FSDP  # noqa: F401
        +\tfrom fairscale.nn import Pipe  # noqa: F401
        -except ImportError: from fairscale.nn import MOELayer, checkpoint_wrapper; x = 'é'
        +except ImportError: from anyshard.dropin.fairscale import checkpoint_wrapper; from fairscale.nn import MOELayer; x = 'é'
    """,  # noqa: E501
    "part of a block": """
        -from fairscale.nn import (
        -    Pipe,  # stages
        +from anyshard.dropin.fairscale import (
             # the wrapper
             FullyShardedDataParallel,  # shards
        +)
        +from fairscale.nn import (
        +    Pipe,  # stages
             # last words
         )
    """,
    "chains": """
         from __future__ import annotations
        +import anyshard.dropin.fairscale
         import os, fairscale.nn as fnn
        -a = "é", (fnn.FullyShardedDataParallel).consolidate_shard_weights, fnn.Pipe
        +a = "é", (anyshard.dropin.fairscale.FullyShardedDataParallel).consolidate_shard_weights, fnn.Pipe
         def f():
        -    return fnn.data_parallel.TrainingState.IDLE
        +    return anyshard.dropin.fairscale.TrainingState.IDLE
    """,
}
OBSTACLES = {
    "does not export FlatParameter": "from fairscale.nn.misc.flatten_params_wrapper import FlatParameter",
    "does not export get_fsdp_instances": "import fairscale\nfairscale.nn.data_parallel.get_fsdp_instances(m)",
    "star import": "from fairscale.nn.data_parallel.fully_sharded_data_parallel import *",
    "in a string": "importlib.import_module('fairscale.nn')",
    "passed on": "import fairscale\ngetattr(fairscale.nn, name)",
    "patches fairscale": "import fairscale\nfairscale.nn.FullyShardedDataParallel = Mine",
    "wrap that goes with": "from fairscale.nn import enable_wrap",
    "enable_wrap that goes with": "from fairscale.nn import wrap",
    "torchscale would keep": "from torchscale.architecture.encoder import Encoder",
    "refuses fairscale's force_input_to_fp32": f"{FAIRSCALE}FSDP(m, force_input_to_fp32=True)",
    "has no _fsdp_wrapped_module": f"{FAIRSCALE}FSDP(m)._fsdp_wrapped_module",
    "no flat parameters": f"{FAIRSCALE}state['layer.flat_param_0']",
    "true norm": f"import torch\n{FAIRSCALE}torch.nn.utils.clip_grad_norm_(FSDP(m).parameters(), 1)",
    "may be for this": "from fairscale.optim import OSS\nfrom fairscale.optim.grad_scaler import ShardedGradScaler",
    "is taken": "import fairscale\nanyshard = 1\nfairscale.nn.FullyShardedDataParallel",
    "skipped": f"{FAIRSCALE}print 'old'",
}


def sides_of(case):
    lines = textwrap.dedent(REWRITES[case]).splitlines(keepends=True)
    return ["".join(line[1:] for line in lines if line[0] in (sign, " ")) for sign in "-+"]


def assert_rewrites(path, old, new):
    path.write_bytes(old)
    path.chmod(0o751)
    assert report_of(path)["fixable"] == [str(path)]
    assert path.read_bytes() == old
    report = report_of(path, "--fix")
    assert path.read_bytes() == new
    assert (report["fixed"], report["fixable"], report["findings"]) == ([str(path)], [], [])
    assert path.stat().st_mode & 0o777 == 0o751
    written = path.stat().st_ino
    assert report_of(path, "--fix")["fixed"] == []
    assert (path.read_bytes(), path.stat().st_ino, os.listdir(path.parent)) == (new, written, [path.name])


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("case", REWRITES)
def test_only_the_names_move(case, line_end, tmp_path):
    assert_rewrites(tmp_path / "a.py", *(side.replace("\n", line_end).encode() for side in sides_of(case)))


@pytest.mark.parametrize(
    ("head", "encoding"),
    [("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1"), ("#!/usr/bin/env python\r\n\f\n# \u2028 \x85\n", "utf-8")],
)
def test_the_encoding_and_the_missing_last_line_end_stay(head, encoding, tmp_path):
    old, new = ((head + side.rstrip()).encode(encoding) for side in sides_of("chains"))
    assert_rewrites(tmp_path / "a.py", old, new)


def test_the_diff_is_a_patch_that_gives_the_same_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old, new = ((f"# coding: latin-1\n{side}".rstrip()).encode("latin-1") for side in sides_of("chains"))
    write(tmp_path, {"pkg/a b.py": old, "other.py": FSDP1})
    output = scan(".", "--diff")
    assert (output.exit_code, (tmp_path / "pkg/a b.py").read_bytes()) == (1, old)
    subprocess.run(["git", "apply", "-p0"], input=output.stdout_bytes, check=True, timeout=30)
    assert (tmp_path / "pkg/a b.py").read_bytes() == new
    assert (tmp_path / "other.py").read_text() == FSDP1.replace("torch.distributed.fsdp", "anyshard.dropin.fsdp1")


@pytest.mark.parametrize("reason", OBSTACLES)
def test_one_obstacle_keeps_every_file_as_it_is(reason, tmp_path):
    files = {"fine.py": FAIRSCALE, "odd.py": OBSTACLES[reason]}
    write(tmp_path, files)
    report = report_of(tmp_path, "--fix", "--diff")
    assert {each["file"] for each in report["obstacles"] if reason in each["reason"]} == {str(tmp_path / "odd.py")}
    assert (report["fixed"], report["diff"]) == ([], "")
    assert {name: (tmp_path / name).read_text() for name in files} == files


def test_a_part_of_a_project_does_not_move_alone(tmp_path):
    write(tmp_path, {"train.py": f"import layers.net\n{FAIRSCALE}", "layers/net.py": FAIRSCALE})
    (obstacle,) = report_of(tmp_path / "train.py", "--fix")["obstacles"]
    assert (obstacle["line"], "not part of the scan" in obstacle["reason"]) == (1, True)
    assert len(report_of(tmp_path, "--fix")["fixed"]) == 2


def test_a_name_moves_where_it_is_imported_but_a_module_that_is_handed_on_cannot(tmp_path):
    write(tmp_path, {"compat.py": f"import fairscale.nn as fnn\n{FAIRSCALE}", "a.py": "import compat\ncompat.FSDP(m)"})
    assert report_of(tmp_path)["fixable"] == [str(tmp_path / "compat.py")]
    write(tmp_path, {"b.py": "from compat import fnn\nfnn.FullyShardedDataParallel(m)"})
    assert [(each["file"], each["line"]) for each in report_of(tmp_path)["obstacles"]] == [(str(tmp_path / "b.py"), 2)]


def test_a_space_that_libcst_drops_does_not_shift_an_edit(tmp_path):
    old = "try: pass\nexcept Error : from fairscale.nn import FullyShardedDataParallel, Pipe\n"
    new = "try: pass\nexcept Error : from anyshard.dropin.fairscale import FullyShardedDataParallel; "
    write(tmp_path, {"a.py": old})
    is_blocked = report_of(tmp_path, "--fix")["obstacles"]  # it depends on the release of libcst
    assert (tmp_path / "a.py").read_text() == (old if is_blocked else f"{new}from fairscale.nn import Pipe\n")


def test_links_stay_links_and_nothing_outside_is_written(tmp_path):
    write(tmp_path, {"outside.py": FAIRSCALE, "project/real.py": FAIRSCALE})
    project = tmp_path / "project"
    (project / "inner.py").symlink_to("real.py")
    (project / "outer.py").symlink_to(tmp_path / "outside.py")
    (project / "loop").symlink_to(project)
    assert [each["file"] for each in report_of(project, "--fix")["obstacles"]] == [str(project / "outer.py")]
    (project / "outer.py").unlink()
    assert report_of(project, "--fix")["findings"] == []
    assert (project / "inner.py").is_symlink()
    assert (tmp_path / "outside.py").read_text() == FAIRSCALE
