"""A run moves between shapes of mesh, and to plain data parallelism."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import anyshard
from anyshard.checkpoint import last_save
from anyshard.formats.reader import read_native
from anyshard.formats.storage import as_location
from anyshard.plan.outer import slicing_of
from meshes.layers import NEEDS_DTENSORS, Net, Pair, mesh_of, sgd, spread
from parity import TORCH, assert_close, seeded
from ranks import device, on_ranks, rank, run_on_ranks
from test_docs import blocks_of

if TORCH >= (2, 4):
    import torch.distributed.checkpoint as dcp
    from torch.distributed._tensor import DTensor, Replicate, Shard
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

pytestmark = NEEDS_DTENSORS
FIXTURE = Path(__file__).parents[1] / "data/version3"


def save_ours(pair, folder):
    pair.model.save(folder, pair.optimizer)


def save_in_background(pair, folder):
    pair.model.save(folder, pair.optimizer, blocking=False).result()


def save_alone(pair, folder):
    """As after a signal."""
    last_save.save(pair.model._sharded, "save()", as_location(folder), pair.optimizer, None, False)


def save_torchs(pair, folder):
    dcp.save(dict(zip(("model", "optimizer"), get_state_dict(pair.model, pair.optimizer))), checkpoint_id=folder)


def load_ours(pair, folder):
    pair.model.load(folder, pair.optimizer)


def load_torchs(pair, folder):
    state = dict(zip(("model", "optimizer"), get_state_dict(pair.model, pair.optimizer)))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(pair.model, pair.optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])


def save_plainly(pair, folder):
    if rank() == 0:
        torch.save([pair.model.state_dict(), pair.optimizer.state_dict()], folder)
    torch.distributed.barrier()


def load_plainly(pair, folder):
    for target, state in zip((pair.model, pair.optimizer), torch.load(folder, "cpu", weights_only=True)):
        target.load_state_dict(state)


@pytest.mark.parametrize(
    ("save", "load"),
    [
        pytest.param(save_ours, load_ours, marks=pytest.mark.core),
        (save_in_background, load_ours),
        (save_alone, load_ours),
        (save_torchs, load_torchs),
        (save_torchs, load_ours),
        (save_plainly, load_plainly),
    ],
)
@on_ranks(4)
def test_a_run_resumes_on_other_meshes(sharding_backend, save, load, tmp_path):
    old = Pair("tensor and experts", backend=sharding_backend)
    hybrid = {"strategy": "hybrid", "shard_size": 1}
    stages = [("tensor", hybrid), ("only tensor", {}), ("one expert each", {}), ("data", {}), ("tensor", {})]
    for stage, (layout, options) in enumerate(stages):
        old.train(1)
        save(old, tmp_path / str(stage))
        new = Pair(layout, seed=1, backend="fairscale" if stage % 2 else sharding_backend, **options)
        new.plain, new.plain_optimizer, new.steps = old.plain, old.plain_optimizer, old.steps
        load(new, tmp_path / str(stage))
        old = new
    old.train(1)
    old.assert_same()


def train_and_save(folder):
    pair = Pair("tensor and experts")
    pair.train()
    pair.model.save(folder, pair.optimizer)
    return pair.plain.state_dict(), pair.plain_optimizer.state_dict()["state"]


@pytest.mark.unforked
def test_convert_joins_the_slices(tmp_path):
    weights, momenta = run_on_ranks(4, train_and_save, tmp_path / "run")[0]
    assert json.loads((tmp_path / "run/anyshard.json").read_text())["version"] == 3
    subprocess.run([sys.executable, "-m", "anyshard", "convert", tmp_path / "run", tmp_path / "whole.pt"], check=True)
    joined = torch.load(tmp_path / "whole.pt", weights_only=True)
    assert_close(joined["model"], dict(weights))
    assert_close(
        joined["optimizer"]["state"], dict(zip(dict(Net().named_parameters()), map(momenta.get, range(len(momenta)))))
    )


@on_ranks(4)
def test_a_model_from_the_meta_device_is_filled(sharding_backend, tmp_path):
    pair = Pair("data", backend=sharding_backend)
    pair.model.save(tmp_path)
    with torch.device("meta"):
        module = Net()
    layout = spread(module, "tensor and experts")
    model = anyshard.ShardedModel(module, mesh=layout.data, init=tmp_path, backend=sharding_backend)
    assert_close(dict(model.state_dict()), dict(pair.plain.state_dict()))


def layouts_of_a_cube():
    yield [Shard(1), Shard(2)]
    yield [Shard(0), Shard(0)]
    yield [Replicate(), Shard(2)]
    if TORCH >= (2, 5):
        from torch.distributed.tensor.placement_types import _StridedShard

        yield from ([Shard(0), _StridedShard(dim, split_factor=2)] for dim in (1, 2))
        yield [_StridedShard(0, split_factor=2), Replicate()]


def cube(whole, mesh, placements):
    slicing, index = slicing_of(whole.shape, (mesh, placements))
    local = slicing.take(whole, index).clone()
    tensor = DTensor.from_local(local, mesh, placements, run_check=False, shape=whole.shape, stride=whole.stride())
    return nn.ParameterDict({"cube": nn.Parameter(tensor)})


@on_ranks(4)
def test_any_placements(tmp_path):
    mesh, world = mesh_of(a=2, b=2), mesh_of(world=4)
    whole = torch.arange(4 * 8 * 12.0, device=device()).view(4, 8, 12)
    for number, placements in enumerate(layouts_of_a_cube()):
        module = cube(whole, mesh, placements)
        if TORCH >= (2, 10) or all(type(each) in (Shard, Replicate) for each in placements):
            assert torch.equal(module.cube.full_tensor(), whole)  # torch means the same by them
        model = anyshard.ShardedModel(module, mesh=world)
        assert torch.equal(model.cube, whole)
        model.save(tmp_path / f"{number}")
        dcp.save(model.state_dict(), checkpoint_id=tmp_path / f"{number}-torch")
        stored = read_native(as_location(tmp_path / f"{number}")).tensors["cube"]
        assert stored.read(7, 201).tolist() == list(range(7, 201))
        assert b"".join(stored.parts(50)) == whole.cpu().numpy().tobytes()
        for other in layouts_of_a_cube():
            for name in f"{number}", f"{number}-torch":
                loaded = anyshard.ShardedModel(cube(-whole, mesh, other), mesh=world, init=tmp_path / name)
                assert torch.equal(loaded.cube, whole)


@pytest.mark.skipif(TORCH < (2, 6), reason="the examples use public names of torch 2.6")
@on_ranks(4)
def test_the_examples_in_the_docs_run(tmp_path):
    os.chdir(tmp_path)
    names = {}
    for block in blocks_of("meshes"):
        exec(block, names)
    assert (tmp_path / "runs/experts/anyshard.json").exists()


@on_ranks(2)
def test_version_3_opens():
    model = anyshard.ShardedModel(seeded(Net))
    optimizer, expected = sgd(model.parameters()), torch.load(FIXTURE.with_suffix(".pt"), weights_only=True)
    model.load(FIXTURE, optimizer)
    assert_close(dict(model.state_dict()), expected["model"])
    assert_close(optimizer.state_dict()["state"], expected["momenta"])
