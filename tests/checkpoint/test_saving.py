"""No save is lost. ANYSHARD_TEST_KILLS sets how many saves are killed."""

import concurrent.futures
import functools
import os
import random
import resource
import shutil
import signal
import sys
import threading

import pytest
import torch
from torch import nn

import ranks
from anyshard import ShardedModel, ShardingError
from anyshard.formats import writer
from anyshard.formats.contents import in_memory
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.manifest import MANIFEST, read_manifest
from formats.samples import DATA, Sample, assert_same_tensors, cli, flat_tensors, snapshot
from parity import Net, seeded, token_loss
from ranks import device, from_all, on_ranks, rank, run_on_ranks

KILLS = int(os.environ.get("ANYSHARD_TEST_KILLS", 5))


def filled(value, **options):
    """Every weight and moment has that value, so a mix of two saves shows."""
    model = ShardedModel(seeded(Net), backend="fsdp1", **options)
    optimizer = torch.optim.SGD(model.parameters(), lr=0, momentum=0.5)
    refill(model, optimizer, value)
    return model, optimizer


def refill(model, optimizer, value):
    for parameter in model.parameters():
        parameter.data.fill_(value)
        optimizer.state[parameter]["momentum_buffer"] = parameter.detach().clone()


def value_in(folder):
    contents = open_checkpoint(folder, Hints())
    tensors = [tensor for key, tensor in flat_tensors(contents).items() if key != "model/shift"]
    assert len(tensors) == 2 * len(list(Net().parameters())) + 1
    assert all((tensor == contents.extras[0]).all() for tensor in tensors)
    return contents.extras[0]


def strangers_in(folder):
    return {path.name for path in folder.iterdir()} - {MANIFEST, *read_manifest(folder)["files"]}


class Assassin:
    """Counts the lines that run in the code that touches files, and kills this process at one of them."""

    def __init__(self, fatal_line):
        self.fatal_line, self.lines = fatal_line, 0

    def __call__(self, frame, event, argument):
        name = frame.f_code.co_name
        is_writer = frame.f_code.co_filename == writer.__file__ and not name.startswith(
            ("_join", "_check", "_stem", "<")
        )
        if name not in ("_write", "write_tensors", "publish", "_check_destination") and not (
            is_writer and name not in ("add_range", "encode")
        ):
            return None
        self.lines += event == "line"
        if self.lines == self.fatal_line:
            os.kill(os.getpid(), signal.SIGKILL)
        return self


def save_until_killed(folder, value, victim, fatal_line, blocking=True):
    model, optimizer = filled(value)
    assassin = Assassin(fatal_line if rank() == victim else -1)
    (sys.settrace if blocking else threading.settrace)(assassin)
    try:
        future = model.save(folder, optimizer=optimizer, extra=value, blocking=blocking)
        if future is not None:
            future.result()
    except ShardingError:  # rank 0 took the store with it
        threading.Event().wait(ranks.TIMEOUT)
    sys.settrace(None)
    return assassin.lines


def test_a_killed_save_leaves_the_old_or_the_new_one_whole(tmp_path):
    dice, latest, outcomes = random.Random(KILLS), 0, []
    (tmp_path / "anyshard-notes.json").write_text("mine")
    lines = run_on_ranks(2, save_until_killed, tmp_path, latest, None, 0)
    for value in range(1, 2 * KILLS):
        victim = dice.choice((0, 0, 1))
        # Rank 0's last lines are those that make the save visible.
        line = lines[victim] - dice.randrange(dice.choice((60, lines[victim])))
        try:
            run_on_ranks(2, save_until_killed, tmp_path, value, victim, line, blocking=dice.random() < 0.7)
            latest = value  # this save had fewer lines
        except pytest.fail.Exception as death:
            assert f"rank {victim} of 2: died with status -9" in str(death)
            assert value_in(tmp_path) in (latest, value)
            latest = value_in(tmp_path)
            outcomes.append(latest == value)
        if len(outcomes) == KILLS:
            break
    assert len(outcomes) == KILLS
    print(f"{KILLS} kills: {outcomes.count(False)} left the old save, {outcomes.count(True)} the new one")
    run_on_ranks(2, save_until_killed, tmp_path, -1, None, 0)
    assert value_in(tmp_path) == -1 and strangers_in(tmp_path) == {"anyshard-notes.json"}


@pytest.mark.parametrize("full_on", [0, 1])
@on_ranks(2)
def test_a_full_disk_fails_on_every_rank_and_keeps_the_old_save(tmp_path, full_on):
    model, optimizer = filled(1)
    model.save(tmp_path, optimizer=optimizer, extra=1)
    refill(model, optimizer, 2)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000 if rank() == full_on else limits[0], limits[1]))
    with pytest.raises(ShardingError, match="File too large"):
        model.save(tmp_path, optimizer=optimizer, extra=2)
    future = model.save(tmp_path, optimizer=optimizer, extra=2, blocking=False)
    concurrent.futures.wait([future])
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert value_in(tmp_path) == 1
    # Whoever ignores the future hears of the failure at the next save.
    with pytest.raises(ShardingError, match=r"background save .* failed.*File too large"):
        model.save(tmp_path, optimizer=optimizer, extra=2)
    model.save(tmp_path, optimizer=optimizer, extra=2)
    assert value_in(tmp_path) == 2 and not strangers_in(tmp_path)


@on_ranks(2)
def test_training_goes_on_while_a_save_is_written(tmp_path):
    model, optimizer = filled(1)
    gate, write = threading.Event(), writer.Share.write
    writer.Share.write = lambda *arguments: gate.wait(ranks.TIMEOUT) and write(*arguments)  # a slow disk
    future = model.save(tmp_path, optimizer=optimizer, extra=1, blocking=False)
    token_loss(model, 0, rank()).backward()
    refill(model, optimizer, 2)
    assert not future.done() and not any(from_all((tmp_path / MANIFEST).exists()))
    gate.set()
    future.result()
    assert value_in(tmp_path) == 1


def flip_last_byte(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)


@on_ranks(2)
def test_damage_is_refused_on_every_rank_before_anything_changes(tmp_path):
    model, optimizer = filled(1)
    model.save(tmp_path / "other", optimizer=optimizer)
    harms = {
        "missing": os.unlink,
        "cut": functools.partial(os.truncate, length=500),
        "flipped": flip_last_byte,
        "of another save": lambda path: shutil.copyfile(next(tmp_path.glob("other/*rank1.safetensors")), path),
    }
    for name, harm in harms.items():
        refill(model, optimizer, 2)
        model.save(tmp_path / name, optimizer=optimizer)
        refill(model, optimizer, 3)
        path = from_all(next(tmp_path.glob(f"{name}/*rank1.safetensors")))[0]
        if rank() == 0:
            harm(path)
        with pytest.raises(ShardingError, match=path.name):
            model.load(tmp_path / name, optimizer=optimizer)
        for parameter in model.parameters():
            assert (parameter == 3).all() and (optimizer.state[parameter]["momentum_buffer"] == 3).all()


class ThreeLayers(nn.Module):
    def __init__(self):
        super().__init__()
        self.always, self.never, self.early = (nn.Linear(3, 3) for _ in range(3))
        self.temperature = nn.Parameter(torch.tensor(2.0))

    def forward(self, names):
        x = torch.ones(3, device=device())
        for name in names:
            x = getattr(self, name)(x)
        return (x * self.temperature).square().sum()


STEPS = [["always", "early"], ["always"], ["always", "never", "early"]]


def adam_and_steps(model, steps, folder=None):
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1, eps=0.1)
    extra = folder and model.load(folder, optimizer=optimizer)
    for names in steps:
        optimizer.zero_grad(set_to_none=True)
        model(names).backward()
        optimizer.step()
    return optimizer, extra


def interrupt(folder):
    for count in (0, 2):
        model = ShardedModel(seeded(ThreeLayers), find_unused_parameters=True)
        optimizer, _ = adam_and_steps(model, STEPS[:count])
        model.save(folder / str(count), optimizer=optimizer, extra={"seen": torch.full((40,), rank())})


def go_on(folder, count):
    plain = seeded(ThreeLayers).to(device())
    adam_and_steps(plain, STEPS)
    model = ShardedModel(seeded(ThreeLayers, 5), find_unused_parameters=True)
    optimizer, extra = adam_and_steps(model, STEPS[count:], folder / str(count))
    model.save(folder / "end", optimizer=optimizer)
    torch.testing.assert_close(model.state_dict(), plain.state_dict(), check_device=False)
    return int(extra["seen"][0])


def test_partial_or_absent_state_and_per_rank_extras_round_trip(tmp_path):
    run_on_ranks(2, interrupt, tmp_path)
    assert run_on_ranks(2, go_on, tmp_path, 0) == [0, 1]
    cli("convert", tmp_path / "2", tmp_path / "2.pt")
    cli("convert", tmp_path / "2.pt", tmp_path / "2")
    assert len(open_checkpoint(tmp_path / "2", Hints()).extras) == 2
    assert run_on_ranks(3, go_on, tmp_path, 2) == [0, 0, 0]
    state = open_checkpoint(tmp_path / "end", Hints()).optimizers[""].state
    assert [int(state[f"{name}.bias"]["step"]) for name in ("always", "never", "early")] == [3, 1, 2]


def adapted(seed):
    model = seeded(Net, seed).requires_grad_(False)
    model.blocks[1].up.requires_grad_(True)
    return model


@on_ranks(3)
def test_a_save_of_trained_parameters_restores_only_those(tmp_path):
    ShardedModel(adapted(1)).save(tmp_path / "adapter", trained_only=True)
    model = ShardedModel(adapted(2))
    model.load(tmp_path / "adapter")
    saved = {
        name: value for name, value in adapted(1).state_dict().items() if name.startswith(("blocks.1.up", "shift"))
    }
    assert_same_tensors(model.state_dict(), adapted(2).state_dict() | saved)
    assert "Load with strict=False" in cli("convert", tmp_path / "adapter", tmp_path / f"{rank()}.pt")
    assert_same_tensors(torch.load(tmp_path / f"{rank()}.pt")["model"], saved)


@on_ranks(2)
def test_another_kind_of_optimizer_is_refused():
    sample = Sample("fsdp2_dcp_torch213_w2")
    model = ShardedModel(sample.build())
    parameters = dict(model.named_parameters())
    optimizer = torch.optim.SGD([{"params": [parameters[name] for name in group]} for group in sample.groups], lr=1)
    with pytest.raises(ShardingError, match="of different kinds"):
        model.load(sample.folder, optimizer=optimizer)


@pytest.mark.core
def test_format_version_1_still_opens():
    """Three ranks loaded that sample and saved it again. This folder must never be rewritten."""
    before, sample = snapshot(DATA / "version1"), Sample("fsdp2_dcp_torch213_w2")
    contents = open_checkpoint(DATA / "version1", Hints())
    assert_same_tensors(flat_tensors(contents), sample.expected)
    assert [group["params"] for group in contents.optimizers[""].groups] == sample.groups
    assert contents.ties() == {"head.weight": "embed.weight"}
    assert contents.extras == [{"step": 3, "rank": index, "betas": (0.5, float("inf"))} for index in range(3)]
    assert snapshot(DATA / "version1") == before


@pytest.mark.core
def test_format_version_2_still_opens():
    """That sample's weights, converted from a safetensors file with metadata. This folder must never be rewritten."""
    contents = open_checkpoint(DATA / "version2", Hints())
    assert_same_tensors(in_memory(contents.tensors), Sample("fairscale_flat_w3").weights)
    assert contents.metadata == {"licence": "MIT"} and contents.versions["blocks.0.up"] == {"version": 1}


def test_a_manifest_that_could_not_be_loaded_is_not_written(tmp_path):
    def save_twice():
        model, optimizer = filled(1.0)
        model.save(tmp_path, optimizer, extra=1.0)
        writer.MAX_BYTES = 100
        refill(model, optimizer, 2.0)
        with pytest.raises(ShardingError, match="could not be loaded"):
            model.save(tmp_path, optimizer, extra=2.0)

    run_on_ranks(2, save_twice)
    assert value_in(tmp_path) == 1


@pytest.mark.parametrize("lost", range(3))
def test_all_ranks_hear_of_a_file_that_one_finds_missing(lost, tmp_path):
    def save_and_load():
        model, optimizer = filled(1.0)
        model.save(tmp_path, optimizer)
        if rank() == 0:
            next(tmp_path.glob(f"*rank{lost}.safetensors")).unlink()
        from_all(None)
        with pytest.raises(ShardingError, match=f"rank{lost}.safetensors' is missing"):
            model.load(tmp_path, optimizer)

    run_on_ranks(3, save_and_load)
