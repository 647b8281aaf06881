"""The examples in the docs run, and the names that they show exist. That is what a release promises to keep."""

import importlib
import os
import re
import shlex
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
    "mmcv": "tests/clients/mmcv/test_wrappers.py",
    "scan": "tests/scan/test_command.py",
    "trainers": "tests/clients/trainers/test_hugging_face_trainers.py",
    "verify": "tests/cli/test_plan_and_verify_pages.py",
}
#: A block that has the text needs that release of torch.
NEEDS = {"Adafactor": (2, 5), "async_save": (2, 3)}


def blocks_of(page, language="python"):
    text = PAGES[page].read_text(encoding="utf-8")
    if TORCH < (2, 4):  # the README's example tries each backend
        text = text.replace('"fsdp1", "fsdp2"]', '"fsdp1"]')
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def first_command_of(page):
    """As its words, with a backend that every release has."""
    line = (blocks_of(page, "console") or blocks_of(page, "sh"))[0].splitlines()[0]
    return shlex.split(line.removeprefix("$ ").replace("fsdp2", "fsdp1"), comments=True)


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
@pytest.mark.parametrize("page", RUN_HERE)
@on_ranks(2)
def test_the_examples_of_a_page_run(page, tmp_path):
    os.chdir(tmp_path)
    names = names_in_a_training_loop()
    blocks = blocks_of(page)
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


def test_each_link_leads_to_a_file_and_a_heading():
    for page in (*PAGES.values(), PROJECT / "CHANGELOG.md"):
        for name, anchor in re.findall(r"\]\((?!https:)([\w./-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
            text = (page.parent / name if name else page).read_text(encoding="utf-8")
            headings = re.findall(r"^#+ (.+)$", text.lower(), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings}
            assert not anchor or anchor in anchors, f"{page.name} links to {name}#{anchor}"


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
