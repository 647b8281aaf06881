"""`anyshard verify` and `anyshard.verify`, on right and on really wrong models and backends."""

import functools
import gc
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from torch import nn

import anyshard
from anyshard import ShardingError
from cli.commands import anyshard_command
from parity import BACKENDS, TORCH, WIDTH, Net, generator_for
from ranks import on_ranks

EXAMPLE = Path(__file__).parents[2] / "examples" / "verify_me.py"
USER_FILE = """
import torch
print("[bold]chatter")
DATA = torch.randn(9, 4, 3)

def build():
    return torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.Dropout(), torch.nn.Linear(5, 1))

def loss(model, step, rank):
    return model(DATA[2 * step + rank].to(next(model.parameters()).device)).square().mean()

def crash(model, step, rank):
    return loss(model, step, rank) if (step, rank) != (1, 1) else {}["[red]key"]
"""


def vector_loss(model, step, rank):
    batch = torch.randn(6, WIDTH, generator=generator_for(step, rank)).to(next(model.parameters()).device)
    return model(batch).float().square().mean()


def small():
    return nn.Sequential(nn.Linear(WIDTH, 5), nn.Tanh(), nn.Linear(5, 3))


def verify(model=small, loss=vector_loss, backends="fsdp1", steps=1, **options):
    gc.freeze()
    return anyshard.verify(model, loss, backends=backends, steps=steps, **options)


@pytest.fixture
def user_file(tmp_path):
    (tmp_path / "user_code.py").write_text(USER_FILE)
    return tmp_path / "user_code.py"


@pytest.fixture
def faulty_backends(tmp_path, monkeypatch):
    info = tmp_path / "faulty-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: faulty\nVersion: 1.0\n")
    lines = [f"{name} = verification.faulty_backends:{name.title()}" for name in ("doubling", "slipping", "dying")]
    (info / "entry_points.txt").write_text("\n".join(["[anyshard.backends]", *lines]))
    monkeypatch.syspath_prepend(tmp_path)


def test_the_example_is_the_same_on_every_backend_and_after_each_resume(tmp_path):
    arguments = (f"{EXAMPLE}:build", "--loss", f"{EXAMPLE}:loss", "--steps", 1, "--json", "--plot", tmp_path / "a.svg")
    done = anyshard_command("verify", *arguments)
    runs, expected = done.report["runs"], done.report["unsharded_losses"]
    assert done.status == 0 and done.report["same"] and "fsdp1: step 0" in done.err
    resumes = {run["resumed_from"]: run["backend"] for run in runs if run["resumed_from"]}
    assert set(resumes) == set(resumes.values()) == set(BACKENDS) and all(a != b for a, b in resumes.items())
    assert expected[1] < expected[0]
    assert all(run["losses"] == pytest.approx([expected[run["first_step"]]], rel=1e-4) for run in runs)
    assert "'layers.0.self_attn'" in done.report["notes"][0]
    picture = (tmp_path / "a.svg").read_text(encoding="utf-8")
    assert all(word in picture for word in (*BACKENDS, "loss minus unsharded"))


def test_faulty_backends_are_named_and_the_right_one_is_not(faulty_backends, user_file):
    backends = ("--backends", "doubling,dying", "--backends", "slipping,FSDP1", "--optimizer", "adam", "--steps", 2)
    done = anyshard_command("verify", f"{user_file}:build", "--loss", f"{user_file}:loss", *backends, "--json")
    assert done.status == 1
    assert [(r["backend"], r["status"], r["step"], r["what"], r["parameter"]) for r in done.report["runs"]] == [
        ("doubling", "differs", 0, "gradient", "0.weight"),
        ("dying", "fails", 1, None, None),
        ("slipping", "differs", 1, "gradient", "2.bias"),
        ("fsdp1", "same", None, None, None),
    ]
    assert "died with status 7" in done.report["runs"][1]["message"]


def test_a_doubled_gradient_shows_in_bf16_too(faulty_backends):
    with pytest.raises(ShardingError, match=r"doubling differs at step 0: the gradient of '0\.weight'"):
        verify(backends="doubling", param_dtype="bf16")


def test_a_loss_that_counts_the_pieces_differs():
    def per_element(model, step, rank):
        return vector_loss(model, step, rank) / sum(parameter.numel() for parameter in model.parameters())

    with pytest.raises(ShardingError, match="fsdp1 differs at step 0: the gradient"):
        verify(loss=per_element, parameters="local")
    assert verify(loss=per_element)["same"]


def test_an_optimizer_that_loses_its_state_on_pieces_shows_after_the_resume():
    class Picky(torch.optim.SGD):
        def load_state_dict(self, saved):
            """Keeps only the momentum that has the shape that it expects."""
            if self.param_groups[0]["params"][0].shape == (5, WIDTH):
                super().load_state_dict(saved)

    with pytest.raises(ShardingError, match=r"\(resumed from fsdp1\) differs at step 1: the weight of '0\.weight'"):
        verify(optimizer=functools.partial(Picky, lr=0.01, momentum=0.9), parameters="local")


@pytest.mark.skipif(TORCH < (2, 5), reason="torch has Adafactor from 2.5 on")
def test_an_optimizer_that_needs_whole_tensors_verifies():
    assert verify(optimizer=torch.optim.Adafactor)["same"]


class WithSpare(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, 3)
        self.spare = nn.Parameter(torch.ones(5))


def test_weight_decay_leaves_an_unused_parameter_alone():
    assert verify(WithSpare)["same"]


@pytest.mark.parametrize(
    "options",
    [
        {"world_size": 3},
        {"param_dtype": "bf16", "reduce_dtype": "bf16", "world_size": 3, "backends": "fairscale"},
        {"strategy": "hybrid", "shard_size": 2, "world_size": 4, "exclude": ["4"], "activation_checkpointing": "full"},
    ],
)
def test_dropout_and_batch_statistics_are_no_difference(options):
    # The first bias has a gradient of pure noise, of which Adam makes full steps.
    model = nn.Sequential(nn.Linear(WIDTH, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 5), nn.Linear(5, 3))
    model[3].weight.requires_grad_(False)
    before = model[0].weight.clone()
    report = verify(model, steps=2, **options)
    assert [note.split(".")[0] for note in report["notes"]] == [
        "Dropout or other randomness in '2'",
        "Batch statistics in '1'",
    ]
    assert report["dtype"] == ("bfloat16" if "param_dtype" in options else "float32")
    assert torch.equal(model[0].weight, before)


@on_ranks(1)
def test_a_caller_with_a_process_group_gets_new_processes():
    assert verify(world_size=1, backends="ddp")["same"]
    with pytest.raises(ShardingError, match="at the top level of a file"):
        verify(lambda: small())


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def hang_with_a_child(folder, model, step, rank):
    child = subprocess.Popen(["sleep", "60"])
    (folder / f"{os.getpid()} {child.pid}").touch()
    time.sleep(60)


def test_a_hang_is_located_and_leaves_no_process(tmp_path):
    with pytest.raises(ShardingError, match=r"'step 0': nothing happened for 8 seconds.*rank 1 .* hang_with_a_child"):
        verify(loss=functools.partial(hang_with_a_child, tmp_path), timeout=8)
    started = [pid for path in tmp_path.iterdir() for pid in path.name.split()]
    assert len(started) == 4 and not any(map(is_running, started))


def test_a_crash_in_the_users_code_is_bad_input(user_file):
    done = anyshard_command("verify", f"{user_file}:build", "--loss", f"{user_file}:crash")
    assert (done.status, done.out) == (2, "")
    assert f"stopped at 'step 1': KeyError: '[red]key' (rank 1 at {user_file}:13 in crash)" in done.err


SHARED, COUNTER = small(), iter(range(1, 100))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"model": lambda: SHARED}, "the very same '0.weight'"),
        ({"model": lambda: small().to("meta")}, "verify needs weights"),
        ({"model": sys.exit}, "SystemExit"),
        ({"loss": lambda *args: vector_loss(*args) * next(COUNTER)}, "when it was repeated"),
        ({"loss": lambda *args: vector_loss(*args).item()}, "returned a float"),
        ({"loss": lambda *args: vector_loss(*args) / 0}, "The loss is not finite"),
        ({"model": Net, "units": ["Blok"]}, "Did you mean 'Block'"),
        ({"loss": "train.py:loss"}, "must be a function"),
        ({"backends": "fsdp3"}, "Unknown backend"),
        ({"backends": "ddp", "offload": True}, "refuses 'offload'"),
        ({"backends": []}, "no backend"),
        ({"steps": 0}, "from 1 up"),
        ({"init": "last"}, "Drop the init option"),
    ],
)
def test_bad_input_is_explained(arguments, words):
    with pytest.raises(ShardingError, match=words):
        verify(world_size=1, **arguments)


def test_the_text_report_has_the_finding_and_a_bad_plot_path_is_refused_first(faulty_backends, user_file):
    arguments = ("verify", f"{user_file}:build", "--loss", f"{user_file}:loss", "--backends", "doubling")
    refused = anyshard_command(*arguments, "--plot", "losses.txt")
    assert refused.status == 2 and "must end in" in refused.err and "unsharded" not in refused.err
    done = anyshard_command(*arguments)
    assert done.status == 1 and "doubling differs at step 0: the gradient of '0.weight'" in done.out
