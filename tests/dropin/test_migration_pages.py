"""Runs both sides of the diff on each migration page, which must train alike."""

import argparse
import contextlib
import functools
import re
from pathlib import Path

import pytest
import torch
from torch.distributed.fsdp.wrap import transformer_auto_wrap_policy

from anyshard import ShardedModel
from anyshard.state import sharded_states_in
from anyshard.versions import cpu
from dropin.student_teacher import precision
from dropin.support import real_fairscale, text_loss, tiny
from parity import TORCH, Block, Net, assert_close, seeded, token_loss
from ranks import device, on_ranks, rank

DOCS = Path(__file__).parents[2] / "docs"


def losses_of(page, side, name):
    (diff,) = re.findall(r"```diff\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL)
    model = seeded(Net).to(device())
    model.get_fsdp_wrap_policy = lambda: functools.partial(transformer_auto_wrap_policy, transformer_layer_cls={Block})
    names = {"torch": torch, "functools": functools, "argparse": argparse, "Block": Block, "model": model, "name": name}
    names.update(device=device(), device_id=device() if TORCH >= (2, 1) else None, model_cfg=precision())
    exec("\n".join(line[1:] for line in diff.splitlines() if line[:1] in (side, " ")), names)
    model, optimizer, losses = names["model"], names["optimizer"], []
    assert bool(sharded_states_in(model)) == (side == "+")
    for step in range(2):
        # The plain transformers model averages nothing, so there all ranks get one batch.
        losses.append(text_loss(model, step, 0) if page == "transformers" else token_loss(model, step, rank()))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.parametrize("page", ["fairscale", "dinov2", "corenet", "transformers", *["pytorch"] * (TORCH >= (2, 8))])
@on_ranks(2)
def test_before_and_after_give_the_same_losses(page, tmp_path):
    if page == "transformers":
        ShardedModel(tiny("gpt2")).save_pretrained(tmp_path)
    with real_fairscale(), cpu.for_fsdp1(False) if device().type == "cpu" else contextlib.nullcontext():
        before = losses_of(page, "-", tmp_path)
    assert_close(losses_of(page, "+", tmp_path), before)
