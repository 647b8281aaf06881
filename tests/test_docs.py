"""The examples in the docs run, and the names that they show exist. That is what a release promises to keep."""

import importlib
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import anyshard
from parity import TORCH, Net, seeded, sgd, token_loss
from ranks import on_ranks, rank

PROJECT = Path(__file__).parents[1]
PAGES = {path.stem: path for path in (PROJECT / "README.md", *sorted((PROJECT / "docs").glob("*.md")))}
#: Their blocks run in order, as one script on two ranks.
RUN_HERE = (
    "README",
    "training",
    "local-parameters",
    "reference",
    "checkpoints",
    "faults",
    "cluster",
    "fairscale",
    "pytorch",
    "architecture",
)
#: These need another environment, or are no programs.
RUN_ELSEWHERE = {
    "backends": "tests/backends/test_plug_in.py",
    "frozen": "tests/clients/quantised/test_qlora.py",
    "meshes": "tests/meshes/test_checkpoints.py",
    "mmcv": "tests/clients/mmengine/test_mmengine.py",
    "scan": "tests/scan/test_command.py",
    "simulator": "tests/gpu/test_simulator.py",
    "trainers": "tests/clients/trainers/test_hugging_face_trainers.py",
    "verify": "tests/verification/test_verify.py",
}
#: A block that has the text needs that release of torch.
NEEDS = {"Adafactor": (2, 5), "async_save": (2, 3), 'backend="fsdp2"': (2, 4)}


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", PAGES[page].read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


def names_in_a_training_loop():
    """What a fragment takes for granted."""
    model = anyshard.ShardedModel(seeded(Net))
    loss, optimizer = token_loss(model, 0, rank()), sgd(model)
    loss.backward()
    optimizer.step()
    names = {"anyshard": anyshard, "torch": torch, "dist": dist, "logging": importlib.import_module("logging")}
    if TORCH >= (2, 3):
        names["dcp"] = importlib.import_module("torch.distributed.checkpoint")
        names["get_state_dict"] = importlib.import_module("torch.distributed.checkpoint.state_dict").get_state_dict
    return {**names, "model": model, "optimizer": optimizer, "loss": loss, "step": 1, "rank": rank(), "module": Net()}


@pytest.mark.core
@pytest.mark.filterwarnings("ignore:anyshard. this step has gathered")  # which one example shows
@pytest.mark.parametrize("page", RUN_HERE)
@on_ranks(2)
def test_the_examples_of_a_page_run(page, tmp_path):
    os.chdir(tmp_path)
    names = names_in_a_training_loop()
    blocks = [block for block in blocks_of(page) if "s3://" not in block]  # tests/clients/storage has a server
    assert blocks
    for block in blocks:
        if all(release <= TORCH for text, release in NEEDS.items() if text in block):
            if re.search(r"^ +continue$", block, re.MULTILINE):
                block = "for _ in range(1):\n" + re.sub("^", "    ", block, flags=re.MULTILINE)
            exec(compile(block, str(PAGES[page]), "exec"), names)
    dist.barrier()


def test_no_page_has_examples_that_no_test_knows():
    assert {page for page in PAGES if blocks_of(page)} == {*RUN_HERE, *RUN_ELSEWHERE}
    assert all((PROJECT / test).is_file() for test in RUN_ELSEWHERE.values())


def test_each_dotted_name_in_the_docs_exists():
    text = "\n".join(path.read_text(encoding="utf-8") for path in PAGES.values())
    found = set(re.findall(r"(?<![\w/.-])anyshard((?:\.\w+)+)", text)) - {".json", ".backends"}
    # These import their libraries, and tests/clients runs them.
    needs_more = (".dropin.lightning", ".dropin.pytorch_lightning", ".dropin.mm", *[".dropin.fsdp2"] * (TORCH < (2, 4)))
    assert ".ShardedModel" in found
    for path in sorted(found):
        value = anyshard
        for name in () if path.startswith(needs_more) else path.split(".")[1:]:
            value = getattr(value, name, None) or importlib.import_module(f"{value.__name__}.{name}")


def test_the_reference_has_every_option_and_member_and_no_other():
    page = PAGES["reference"].read_text(encoding="utf-8")

    def first_column(start, end):
        cells = re.findall(r"^\| (`.+?) \|", page.split(start)[1].split(end)[0], re.MULTILINE)
        return {name for cell in cells for name in re.findall(r"`(\w+)[(`]", cell)}

    assert first_column("\n## Options\n", "\n### ") == set(vars(anyshard.ShardConfig()))
    members = first_column("\n## `anyshard.ShardedModel(", "\n## ") - {"model"}
    own = {name for name in vars(anyshard.ShardedModel) if not name.startswith("_")}
    assert members <= set(dir(anyshard.ShardedModel)) and own - members <= set(dir(torch.nn.Module))
