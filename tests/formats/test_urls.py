"""URLs, on fsspec's own file systems. A real object store is in tests/clients/storage."""

import shutil
import sys
from pathlib import Path

import fsspec
import pytest
import torch

from anyshard import ShardedModel, ShardingError
from anyshard.formats.detect import Hints, open_checkpoint
from anyshard.formats.storage import as_location
from formats.samples import (
    DATA,
    TRAINERS,
    Sample,
    assert_same_tensors,
    cli,
    convert_to,
    flat_tensors,
    recoverable,
    report,
)
from parity import Net, seeded
from ranks import on_ranks

SAMPLE = Sample("fairscale_flat_w3")


@pytest.fixture
def url(tmp_path):
    system = fsspec.filesystem("memory")
    yield f"memory://{tmp_path.name} é"
    if system.exists(f"{tmp_path.name} é"):
        system.rm(f"{tmp_path.name} é", recursive=True)


@pytest.mark.parametrize("name", [SAMPLE.name, *recoverable(TRAINERS)])
def test_every_format_is_read_from_a_url(url, name):
    fsspec.filesystem("memory").put(str(Sample(name).folder), url, recursive=True)
    assert_same_tensors(flat_tensors(open_checkpoint(as_location(url), Hints())), Sample(name).expected)


def test_transposed_tensors_and_the_old_format_are_read_from_a_url(url):
    weights = {"turned": torch.arange(6.0).view(2, 3).t()}
    for is_zip in (True, False):
        with fsspec.open(f"{url}/a.pt", "wb") as file:
            torch.save({"model": weights, "long": "x" * 300_000}, file, _use_new_zipfile_serialization=is_zip)
        assert torch.equal(open_checkpoint(as_location(url), Hints()).tensors["turned"].whole(), weights["turned"])


@pytest.mark.parametrize("kind", ["anyshard", "safetensors", "pt", "hf", "dcp"])
def test_every_output_is_written_to_a_url(url, kind):
    convert_to(kind, SAMPLE, f"{url}/out")
    assert report("diff", f" {url.replace('memory', 'MEMORY')}/out/", SAMPLE.folder)["same"]
    assert "is the source" in cli("convert", f"{url}/out", f"{url}/out", "--to", kind, status=2)


def test_version_1_opens_inside_an_archive(tmp_path):
    archive = shutil.make_archive(tmp_path / "a", "zip", DATA, "version1")
    assert report("diff", f"zip://version1::file://{archive}", f"file://{DATA / 'version1'}")["same"]


def test_a_missing_package_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert "needs a package that is missing. Please install gcsfs" in cli("inspect", "gs://bucket/run", status=2)
    monkeypatch.setitem(sys.modules, "fsspec", None)
    assert "Install fsspec" in cli("inspect", "memory://run", status=2)


@on_ranks(2)
def test_no_url_becomes_a_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = ShardedModel(seeded(Net))
    for path, message in (("nowhere://bucket/run", "does not know"), (Path("memory://bucket/run"), "lost a slash")):
        for call in (model.save, model.load, lambda path: ShardedModel(seeded(Net), init=path)):
            with pytest.raises(ShardingError, match=message):
                call(path)
    with pytest.raises(ShardingError, match="a folder that all ranks share"):
        model.save("memory://each process has its own")
    assert not list(tmp_path.iterdir())
