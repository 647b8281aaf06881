"""What users can see of the inner workings."""

import dataclasses
import inspect
import logging
import pydoc
import re
from pathlib import Path

import pytest
import torch

import anyshard
from anyshard import ShardConfig, ShardedModel
from parity import Net, pair, token_loss, tokens, train_both
from ranks import on_ranks, rank


def test_help_and_the_signature_have_every_option():
    page, keywords = pydoc.plain(pydoc.render_doc(ShardedModel)), inspect.signature(ShardedModel).parameters
    for field in dataclasses.fields(ShardConfig):
        assert re.search(
            rf" {field.name}: \S+ \S+ \S+", page.partition("Method resolution order")[0].partition("Args:")[2]
        )
        assert keywords[field.name].kind is inspect.Parameter.KEYWORD_ONLY


@on_ranks(2)
def test_the_profiler_shows_each_units_gather_free_and_reduce(sharding_backend):
    model, _ = pair(backend=sharding_backend)
    with torch.autograd.profiler.profile() as profile:
        token_loss(model, 0, rank()).backward()
    labels = {event.name for event in profile.function_events}
    units = [f"unit 'blocks.{index}'" for index in range(3)]
    assert {f"anyshard::{action} {unit}" for action in ("gather", "free", "reduce") for unit in units} <= labels


@on_ranks(2)
def test_the_logger_says_what_is_sharded_and_each_collective(caplog):
    with caplog.at_level(logging.INFO, "anyshard"):
        model, _ = pair(backend="fsdp1", broadcast_buffers=False)
        token_loss(model, 0, rank()).backward()
    (message,) = caplog.messages
    assert re.search(r"Sharded Net on .*fsdp1, strategy full: 2 rank.*blocks.2 .* sharded", message, re.DOTALL)
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "anyshard"):
        token_loss(model, 0, rank()).backward()
        model.clip_grad_norm_(1)
    assert [message.split()[0] for message in caplog.messages] == [
        "meeting",
        *["gather"] * 4,
        "meeting",
        "gather",
        *["gather", "reduce"] * 2,
        *["reduce"] * 2,
        "meeting",
        "meeting",
        "all-reduce",
    ]


class Misleading(Net):
    def hadamard(self, batch):
        return self(batch).mean() + sum((weight * weight).mean() for weight in self.parameters())

    def load_balancing_loss(self, batch):
        return self.head(self.embed(batch)).softmax(-1).square().mean() + self.head.bias.norm()

    reset_gate = load_balancing_loss


@pytest.mark.parametrize("method", ["hadamard", "load_balancing_loss", "reset_gate"])
@on_ranks(2)
def test_a_method_trains_whatever_its_name_resembles(sharding_backend, method):
    def loss(each, step, index):
        return token_loss(each, step, index) + getattr(each, method)(tokens(step, index))

    train_both(*pair(Misleading, backend=sharding_backend), loss)


@on_ranks(2)
def test_an_optimizer_is_not_refused_for_letters_in_its_name():
    class RegularSGD(torch.optim.SGD):
        pass

    model, plain = pair()
    train_both(model, plain, optimizers=(model.optimizer(RegularSGD, lr=0.1), RegularSGD(plain.parameters(), lr=0.1)))


def test_only_messages_look_at_stack_frames():
    source, looks = Path(anyshard.__file__).parent, r"_getframe|currentframe|inspect\.stack|walk_tb|\.co_\w|\.f_\w"
    assert [path.name for path in source.rglob("*.py") if re.search(looks, path.read_text("utf-8"))] == ["errors.py"]


def test_no_two_classes_share_a_name():
    texts = (path.read_text("utf-8") for path in Path(anyshard.__file__).parent.rglob("*.py"))
    names = [name for text in texts for name in re.findall(r"^class _?(\w+)", text, re.MULTILINE)]
    # Each of the two OpenMMLab drop-ins has released a class under one name, and fairscale and torch share the other.
    assert {name for name in names if names.count(name) > 1} == {"MMShardedModel", "FullyShardedDataParallel"}
