"""Other models, nestings and rank counts than the samples have.

Each layout gets one of three models. With ANYSHARD_TEST_SEEDS=N, each gets N.
"""

import importlib
import os
from functools import partial

import pytest

from anyshard import ShardingError
from anyshard.formats.detect import Hints, open_checkpoint
from formats import writers
from formats.samples import assert_same_tensors, flat_tensors
from parity import TORCH
from ranks import run_on_ranks

THOROUGH = int(os.environ.get("ANYSHARD_TEST_SEEDS", 0))
SEEDS = range(THOROUGH or 3)
# The writer, the first torch that can run it, and the hints that must be enough.
LAYOUTS = {
    "fairscale flat": (writers.fairscale_shards, (1, 13), ""),
    "fairscale flat, no metadata": (partial(writers.fairscale_shards, metadata=None), (1, 13), "model"),
    "fairscale": (partial(writers.fairscale_shards, flatten=False, metadata="fsdp_metadata"), (1, 13), "groups"),
    "fairscale off a GPU": (partial(writers.fairscale_shards, flatten=False, off_gpu=True), (1, 13), "groups"),
    "fairscale, no metadata": (
        partial(writers.fairscale_shards, flatten=False, metadata=None),
        (1, 13),
        "model groups",
    ),
    "fairscale hybrid": (partial(writers.fairscale_shards, hybrid=True), (1, 13), ""),
    "fairscale consolidated": (writers.fairscale_consolidated, (1, 13), "model units"),
    "fairseq consolidated": (partial(writers.fairscale_consolidated, metadata=True), (1, 13), ""),
    "fsdp1 local flat": (partial(writers.fsdp1_local, original=False), (1, 13), "model"),
    "fsdp1 local": (partial(writers.fsdp1_local, original=True), (2, 0), "model groups"),
    "fsdp1 hybrid": (partial(writers.fsdp1_sharded, original=True, hybrid=True), (2, 4), "groups"),
    "fsdp1 sharded flat": (partial(writers.fsdp1_sharded, original=False), (2, 1), "model units"),
    "fsdp1 sharded": (partial(writers.fsdp1_sharded, original=True), (2, 1), "groups"),
    "fsdp2": (writers.fsdp2, (2, 4), "groups"),
    "fsdp2 hybrid": (partial(writers.fsdp2, hybrid=True), (2, 6), "groups"),
    "fsdp2 dcp": (partial(writers.fsdp2, distributed=True), (2, 4), ""),
    "fsdp2 dcp hybrid": (partial(writers.fsdp2, distributed=True, hybrid=True), (2, 6), ""),
    "fsdp2 dcp, flattened optimizer": (partial(writers.fsdp2, distributed=True, flatten=True), (2, 4), ""),
}


def ranks_of(seed):
    return 2 + seed % 3


def layouts_of(seed):
    return [
        name
        for index, (name, (_, since, _)) in enumerate(LAYOUTS.items())
        if since <= TORCH and (ranks_of(seed) == 4 if "hybrid" in name else THOROUGH or index % 2 == seed)
    ]


def write_all(seed, folder):
    for name in layouts_of(seed):
        (folder / name).mkdir(exist_ok=True)
        LAYOUTS[name][0](seed, folder / name)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    if TORCH >= (2, 4):
        importlib.import_module("torch.distributed.checkpoint.state_dict")  # once, not on every rank
    folders = {seed: tmp_path_factory.mktemp("generated") for seed in SEEDS}
    for seed, folder in folders.items():
        run_on_ranks(ranks_of(seed), write_all, seed, folder)
    return folders


@pytest.mark.unforked
@pytest.mark.parametrize(("seed", "layout"), [(seed, name) for seed in SEEDS for name in layouts_of(seed)])
def test_the_result_is_exact_and_fewer_hints_never_make_it_wrong(written, seed, layout):
    folder, model, expected = written[seed] / layout, writers.build(seed), writers.truth(seed)
    known = {"model": model, "units": writers.units_of(model), "groups": {"": writers.shuffled_groups(seed)}}
    needed = {key: known[key] for key in LAYOUTS[layout][2].split()}
    assert_same_tensors(flat_tensors(open_checkpoint(folder, Hints(**needed))), expected)
    for left_out in needed:
        try:
            contents = open_checkpoint(folder, Hints(**{key: needed[key] for key in needed if key != left_out}))
        except ShardingError as error:
            assert f"--{left_out}" in str(error)
        else:
            assert_same_tensors(flat_tensors(contents), expected)
