"""The scan's answer to whether `anyshard run` would work."""

import importlib

import pytest
import torch
from torch import nn

from anyshard import ShardingError
from anyshard.dropin import fairscale, fsdp1
from anyshard.scan.private import ARE_NONE, MISSING_MEMBERS
from parity import TORCH
from ranks import on_ranks
from scan.scanning import FAIRSCALE, FSDP1, FSDP2, report_of, scan, write

DDP = "from torch.nn.parallel import DistributedDataParallel as DDP\n"
RUNTIME = "from torch.distributed.fsdp._runtime_utils import _unshard, _reshard\n"


@pytest.mark.parametrize(
    ("code", "answer", "lines"),
    [
        (f"{DDP}DDP(net)", "works", []),
        (f"{DDP}DDP(net, mixed_precision=policy)", "blocked", [2]),
        (
            f"{FSDP1}model = FSDP(net)\nmodel._is_root, model._flat_param\nmodel._handle.flat_param._local_shard",
            "blocked",
            [4],
        ),
        (f"{FSDP1}model = FSDP(net)\nmodel.register_comm_hook(None, hook)", "blocked", [3]),
        (f"{FSDP1}{RUNTIME}_reshard(FSDP(net))\n_unshard(model)", "blocked", [4]),
        (f"{FSDP1}class Mine(FSDP):\n    def flat(self): return self._flat_param.grad", "blocked", [3]),
        (f"{FSDP1}FSDP(net)\nclass Other:\n    def flat(self): return self._flat_param.grad", "works", []),
        (f"{FSDP2}FSDP(net)\nnet._get_fsdp_state()._fsdp_param_group.is_sharded", "works", []),
        (f"{FSDP2}FSDP(net)\nnet._get_fsdp_state()._fsdp_param_group.fsdp_params", "blocked", [3]),
        (f"{FAIRSCALE}FSDP(net)._require_backward_grad_sync = False", "blocked", [2]),
        ("from transformers import Trainer\nTrainer(net).train()", "works", []),
        ("import lightning as L\nL.Trainer().fit(net)", "works", []),
        ("from lightning.pytorch.cli import LightningCLI\nLightningCLI(Net)", "works", []),
        ("from lightning import (\n    Callback,\n    Trainer,\n)\ntrainer: Trainer = build(config)", "works", []),
        ("from transformers import *\nTrainer(net).train()", "works", []),
        ("from transformers import AutoModel", "no wrapper", []),
        ("from transformers import AutoModel\nclass MyTrainer: pass\nMyTrainer(), own.Trainer()", "no wrapper", []),
        ("import anyshard\nanyshard.ShardedModel(net)", "not needed", []),
    ],
)
def test_the_answer_and_what_blocks(code, answer, lines, tmp_path):
    write(tmp_path, {"train.py": code})
    report = report_of(tmp_path)
    assert (report["verdict"], [each["line"] for each in report["blockers"]]) == (answer, lines)


def test_a_private_member_in_a_helper_blocks_too(tmp_path):
    files = {
        "train.py": f"{FSDP1}from sizes import count\ncount(FSDP(net))",
        "sizes.py": "def count(m): m._flat_param.grad",
    }
    write(tmp_path, files)
    assert [each["file"] for each in report_of(tmp_path)["blockers"]] == [str(tmp_path / "sizes.py")]


def test_a_large_code_base_gets_a_short_answer(tmp_path):
    write(tmp_path, {"train.py": FSDP1 + "FSDP(net)._flat_param.grad\n" * 100})
    lines = scan(tmp_path).output.splitlines()
    assert len(lines) == 15 and lines[0].startswith("No: ") and lines[12] == "  and 90 more" and "blocked" in lines[-1]
    assert scan(tmp_path, "--verbose").output.count("fsdp1: FullyShardedDataParallel") == 101


@on_ranks(1)
def test_the_drop_ins_lack_each_member_that_is_said_to_block():
    models = {"fairscale": fairscale.FullyShardedDataParallel, "fsdp1": fsdp1.FullyShardedDataParallel}
    if TORCH >= (2, 4):
        models["fsdp2"] = importlib.import_module("anyshard.dropin.fsdp2").fully_shard
    for backend, wrap in models.items():
        model = wrap(nn.Linear(2, 2))
        model(torch.ones(2, device=next(model.parameters()).device))
        owners = [model, next(model.parameters())]
        if backend == "fsdp2":
            owners += [state := model._get_fsdp_state(), state._fsdp_param_group]
        for name in MISSING_MEMBERS[backend]:
            for owner in owners:
                with pytest.raises((AttributeError, ShardingError)):
                    member = getattr(owner, name)
                    member.numel() if name in ARE_NONE else member(None, None)
