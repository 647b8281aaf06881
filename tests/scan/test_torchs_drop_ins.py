"""Code for torch's own wrappers, and for DINOv2's and CoreNet's."""

import pytest

from scan.scanning import FAIRSCALE, FSDP1, report_of, write

REWRITES = {
    FSDP1: "from anyshard.dropin.fsdp1 import FullyShardedDataParallel as FSDP\n",
    "from torch.distributed._composable.fsdp import MixedPrecisionPolicy, fully_shard  # noqa\r\n": (
        "from anyshard.dropin.fsdp2 import fully_shard  # noqa\r\n"
        "from torch.distributed._composable.fsdp import MixedPrecisionPolicy  # noqa\r\n"
    ),
    "from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard, register_fsdp_forward_method\n": (
        "from anyshard.dropin.fsdp1 import FullyShardedDataParallel\n"
        "from anyshard.dropin.fsdp2 import fully_shard, register_fsdp_forward_method\n"
    ),
    "import torch\ntorch.distributed.fsdp.fully_shard(model)\n": (
        "import anyshard.dropin.fsdp2\nimport torch\nanyshard.dropin.fsdp2.fully_shard(model)\n"
    ),
}


@pytest.mark.parametrize("text", REWRITES)
def test_fix_points_the_wrappers_at_their_drop_ins_and_leaves_nothing_to_report(text, tmp_path):
    write(tmp_path, {"train.py": text.encode()})
    assert not report_of(tmp_path, "--fix")["findings"]
    assert (tmp_path / "train.py").read_bytes().decode() == REWRITES[text]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("model = FSDP(module)\ntorch.nn.utils.clip_grad_norm_(model.parameters(), 1)", "true norm"),
        ("torch.distributed.fsdp.MixedPrecision(keep_low_precision_grads=True)", "keep_low_precision_grads"),
        ("kind = torch.distributed.fsdp.StateDictType.LOCAL_STATE_DICT", "cannot read the files"),
        ("from torch.distributed.fsdp._runtime_utils import _lazy_init", "private _lazy_init"),
        ("from torch.distributed.fsdp import *", "star import"),
    ],
)
def test_an_obstacle_holds_back_its_own_backend_alone(line, reason, tmp_path):
    write(tmp_path, {"new.py": f"import torch\n{FSDP1}{line}\n", "old.py": FAIRSCALE})
    report = report_of(tmp_path)
    assert [reason in each["reason"] for each in report["obstacles"]] == [True]
    assert report["fixable"] == [str(tmp_path / "old.py")]


def test_ddp_and_the_clients_wrappers_are_shown_their_drop_ins(tmp_path):
    files = {
        "dinov2/__init__.py": "",
        "dinov2/fsdp/__init__.py": "def get_fsdp_wrapper(): pass",
        "train.py": """
            from dinov2.fsdp import get_fsdp_wrapper
            from corenet.modeling.models.fsdp_wrapper import FullyShardedDataParallelWrapper
            from torch.nn.parallel import DistributedDataParallel
        """,
    }
    write(tmp_path, files)
    report = report_of(tmp_path)
    assert [each["equivalent"].split(".")[2] for each in report["findings"]] == ["dinov2", "corenet", "ddp"]
    assert not report["fixable"]
