"""What every store must do, for the tests of each. A `url` here stands for the local `folder`."""

import contextlib
import resource
import sys

import pytest
import torch
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.checkpoint.lone_save import LoneSave
from anyshard.formats.manifest import MANIFEST
from anyshard.formats.storage import as_location
from formats.samples import Sample, convert_to, report, snapshot
from ranks import from_all, rank, run_in_fork


def filled(value):
    model = ShardedModel(nn.Linear(64, 64))
    for parameter in model.parameters():
        parameter.data.fill_(value)
    return model


def assert_holds(path, value):
    model = filled(0)
    assert model.load(path) == value and all((parameter == value).all() for parameter in model.parameters())


def save_alone(model, path, extra):
    """Returns the first rank's error, on all."""
    error, state = None, model.state_dict()
    model(torch.ones(64, device=state["weight"].device))  # the ranks meet, and so agree on the weights
    if rank() == 0:
        save = LoneSave()
        for name, tensor in state.items():
            save.add_tensor(name, tensor)
        try:
            save.write(as_location(path), {}, extra)
        except ShardingError as failure:
            error = str(failure)
    return from_all(error)[0]


@contextlib.contextmanager
def files_of_at_most(size):
    """For a process of its own."""
    limits, sys.dont_write_bytecode = resource.getrlimit(resource.RLIMIT_FSIZE), True  # an import would leave it cut
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def check_saves(url, folder):
    """On two ranks."""
    for value in (1, 2):
        filled(value).save(url, extra=value)
    filled(3).save(url, extra=3, blocking=False).result()
    assert_holds(url, 3)
    assert len(snapshot(folder)) == 3
    assert save_alone(filled(4), url, 4) is None
    assert_holds(url, 4)
    manifest = (folder / MANIFEST).read_bytes()
    # Too little for a rank's data, and then for the manifest alone, which is longer than any rank's part.
    for limit, extra in ((1000, 5), (100_500, "x" * 100_000)):
        model = filled(5)
        with files_of_at_most(limit), pytest.raises(ShardingError, match="File too large"):
            model.save(url, extra=extra)
        assert (folder / MANIFEST).read_bytes() == manifest
    assert_holds(url, 4)


def check_conversion(url, folder, kind):
    sample = Sample("fairscale_flat_w3")

    def fail():
        before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        with files_of_at_most(1000):
            assert "File too large" in convert_to(kind, sample, f"{url}/out", status=2)
        assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before

    run_in_fork(fail)
    convert_to(kind, sample, f"{url}/out")
    if kind not in ("hf", "dcp"):  # those need a new folder
        run_in_fork(fail)
        convert_to(kind, sample, f"{url}/out")
    assert report("diff", f"{url}/out", sample.folder)["same"] and not list(folder.rglob("*.partial"))
