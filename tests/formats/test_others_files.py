"""What another tool has put in a checkpoint's place is never harmed, passed over or misnamed."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from anyshard import ShardedModel, ShardingError
from anyshard.dropin.openmmlab import writing
from anyshard.formats import writer
from anyshard.formats.detect import Hints, open_checkpoint, survey_checkpoint
from anyshard.formats.export import formats
from anyshard.formats.manifest import MANIFEST
from anyshard.formats.storage import as_location
from formats.samples import DATA, LEGACY, TRAINERS, Sample, cli, recoverable, report, snapshot
from formats.stores import assert_holds, filled
from ranks import from_all, on_ranks, rank

SAMPLE = Sample("fairscale_flat_w3")
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"4d" * 32 + b"\nsize 12345\n"


@on_ranks(2)
def test_a_folder_with_two_saves_is_refused_until_one_is_named(tmp_path):
    filled(1).save(tmp_path, extra=1)
    if rank() == 0:
        save_file({"weight": torch.full((64, 64), 2.0), "bias": torch.full((64,), 2.0)}, tmp_path / "model.safetensors")
    from_all(None)
    for load in (filled(0).load, lambda path: ShardedModel(nn.Linear(64, 64), init=path)):
        with pytest.raises(ShardingError, match=rf"two checkpoints.*{MANIFEST}.*model\.safetensors"):
            load(tmp_path)
    assert_holds(tmp_path / MANIFEST, 1)
    (model := filled(0)).load(tmp_path / "model.safetensors")
    assert all((parameter == 2).all() for parameter in model.parameters())


def test_each_tools_weights_make_the_folder_ambiguous_and_other_files_do_not(tmp_path):
    folder = shutil.copytree(DATA / "version1", tmp_path / "run")
    for name in ("config.json", "ema.pt", "scheduler.pt", "model_100.safetensors"):
        (folder / name).write_text("{}")
    assert report("diff", folder, DATA / "version1")["same"]
    for name in (
        *("pytorch_model.bin", "model-00001-of-00002.safetensors", "model.safetensors.index.json", ".metadata"),
        *("adapter_model.safetensors", "diffusion_pytorch_model.safetensors", "pytorch_model_fsdp.bin"),
        *("model.fp16.safetensors", "model.v1.5-00001-of-00002.safetensors", "model.safetensors.index.non_ema.json"),
        *("pytorch_model.fp16.bin", "diffusion_pytorch_model-00001-of-00002.fp16.safetensors"),
    ):
        (folder / name).touch()
        for path in (folder, folder / "config.json"):
            assert f"{name}'. Or move" in cli("convert", path, tmp_path / "out.pt", status=2)
        (folder / name).unlink()


@on_ranks(2)
def test_a_save_replaces_only_a_manifest(tmp_path):
    def put(text):
        from_all(None)
        if rank() == 0:
            (tmp_path / MANIFEST).write_text(text)
        from_all(None)

    for text in ('{"units": "Block"}', "// options"):
        put(text)
        with pytest.raises(ShardingError, match="is not a checkpoint's manifest"):
            filled(1).save(tmp_path)
        assert "is not a checkpoint's manifest" in cli("convert", SAMPLE.folder, tmp_path, status=2)
        assert snapshot(tmp_path) == {MANIFEST: text.encode()}
    for value, text in enumerate((json.dumps({"contents": {}, "format": "anyshard"}, indent=1), "", "\0" * 99)):
        put(text)
        filled(value).save(tmp_path, extra=value)
        assert_holds(tmp_path, value)


@pytest.mark.parametrize("name", ["out.safetensors", "out.pt"])
def test_a_conversion_replaces_only_its_own_file(tmp_path, name):
    out = tmp_path / name
    out.touch()
    for _ in range(2):
        cli("convert", SAMPLE.folder, out)
    if name == "out.pt":
        torch.save(torch.load(out), out)
    else:
        save_file({key: value.clone() for key, value in load_file(out).items()}, out)
    before = snapshot(tmp_path)
    assert "anyshard did not write it" in cli("convert", SAMPLE.folder, out, status=2)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("kind", ["pt", "dcp"])
def test_a_file_that_arrives_during_a_conversion_stays(tmp_path, monkeypatch, kind):
    if kind == "pt":
        target = theirs = tmp_path / "out.pt"
    else:  # at a URL, a folder is written in place
        target, theirs = as_location(f"local://{tmp_path}"), tmp_path / "notes.txt"
    contents = open_checkpoint(SAMPLE.folder, Hints())
    tensor = next(iter(contents.tensors.values()))
    stock = type(tensor).fill

    def fill(*arguments):
        theirs.write_text("theirs")
        if kind == "dcp":
            raise OSError("the disk has gone")
        stock(*arguments)

    monkeypatch.setattr(type(tensor), "fill", fill)
    with pytest.raises(ShardingError, match=r"did not write it|the disk has gone"):
        formats.export(contents, target, kind)
    assert snapshot(tmp_path) == {theirs.name: b"theirs"}


def test_removing_a_checkpoint_leaves_other_files(tmp_path):
    for name in ("alone", "shared"):
        shutil.copytree(DATA / "version1", tmp_path / name)
    (tmp_path / "shared" / "notes.txt").write_text("mine")
    with pytest.raises(ShardingError, match="also has 'notes"):
        writing.write({"meta": {}}, tmp_path / "shared")  # mmcv's save in its stock format
    for name in ("alone", "shared"):
        writer.remove(tmp_path / name)
    assert [path.name for path in tmp_path.rglob("*")] == ["shared", "notes.txt"]


def test_a_git_lfs_pointer_is_named_in_place_of_any_file_that_is_read(tmp_path):
    samples = [Sample(name).folder for home in (LEGACY, TRAINERS) for name in recoverable(home)]
    for number, source in enumerate([DATA / "version1", *samples]):
        if "zstd" in source.parent.name:
            continue
        folder = shutil.copytree(source, tmp_path / str(number))
        for path in survey_checkpoint(folder, Hints()).files:
            data = path.read_bytes()
            path.write_bytes(POINTER)
            with pytest.raises(ShardingError) as error:
                contents = survey_checkpoint(folder, Hints())
                raise contents.optimizer_problem or AssertionError(path)
            assert f"{path.name}' is a Git LFS pointer" in str(error.value), (source, path.name)
            path.write_bytes(data)


def test_a_git_lfs_pointer_is_not_copied_as_a_tokenizer(tmp_path):
    source = SAMPLE.copy_to(tmp_path)
    (source / "config.json").write_text("{}")
    (source / "tokenizer.model").write_bytes(POINTER)
    message = cli("convert", source, tmp_path / "out", "--to", "hf", *SAMPLE.model_option, status=2)
    assert "tokenizer.model' is a Git LFS pointer" in message and not (tmp_path / "out").exists()
