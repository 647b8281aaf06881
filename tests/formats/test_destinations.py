"""A place that cannot take a save is refused before any data is written. Real stores are in tests/clients/storage."""

import contextlib
import errno
import io
import os
import shutil
from pathlib import Path

import fsspec
import pytest
from fsspec.implementations.local import LocalFileSystem

from anyshard import ShardingError
from anyshard.formats import sink
from formats.samples import Sample, cli, convert_to, snapshot
from formats.stores import assert_holds, check_conversion, check_saves, filled, save_alone
from ranks import from_all, on_ranks, rank

NOBODY = 65534


class StreamedFile(io.BufferedWriter):
    """As in Google's zonal buckets: it shows as it is written, and cannot be discarded, nor committed once closed."""

    def commit(self):
        self.flush()

    def discard(self):
        pass


class Streaming(LocalFileSystem):
    protocol = "streaming"

    @classmethod
    def _strip_protocol(cls, path):
        return path.removeprefix("streaming://")

    def _open(self, path, mode="rb", **options):
        return super()._open(path, mode) if mode == "rb" else StreamedFile(io.FileIO(path, "w"))


fsspec.register_implementation("streaming", Streaming, clobber=True)


@on_ranks(2)
def test_saves_are_whole_where_files_show_as_they_are_written(tmp_path):
    check_saves(f"streaming://{tmp_path}/last", tmp_path / "last")


@pytest.mark.parametrize("kind", ["anyshard", "pt"])
def test_outputs_are_whole_where_files_show_as_they_are_written(tmp_path, kind):
    check_conversion(f"streaming://{tmp_path}", tmp_path, kind)


@contextlib.contextmanager
def writing_no_data():
    write, sizes = sink.Sink.write, [0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sink.Sink, "write", lambda self, data: (sizes.append(len(data)), write(self, data)))
        yield patch
    assert max(sizes) < 10


def no_rename(patch):
    def fail(*paths):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    patch.setattr(Path, "replace", fail)


def no_replacing(patch):
    """As a rename of WebHDFS, which reports no error."""
    patch.setattr(Path, "replace", lambda old, new: new.exists() or old.rename(new))


def little_room(patch, free=10_000):
    """Enough for either rank's data, and not for both."""
    usage = shutil.disk_usage("/")._replace(free=free)
    patch.setattr(shutil, "disk_usage", lambda path: usage)


def assert_refused(model, path, message):
    with pytest.raises(ShardingError, match=message):
        model.save(path)
    with pytest.raises(ShardingError, match=message):
        model.save(path, blocking=False).result()
    assert message in save_alone(model, path, None)


@on_ranks(2)
def test_every_rank_hears_before_any_data_and_the_earlier_save_stays(tmp_path):
    folder, model = tmp_path / "last", filled(2)
    filled(1).save(folder, extra=1)
    before = snapshot(folder)
    faults = {no_rename: "a rename fails", no_replacing: "does not replace", little_room: "needs 16,640 bytes"}
    for fault, message in faults.items():
        with writing_no_data() as patch:
            fault(patch)
            assert_refused(model, folder, message)
    with writing_no_data():
        user = os.geteuid()
        folder.chmod(0o555)
        if user == 0 and rank() == 1:  # root may write anyway
            os.seteuid(NOBODY)
        assert_refused(model, folder, "Permission denied")
        os.seteuid(user)
        folder.chmod(0o755)
    with writing_no_data():
        (tmp_path / "host").mkdir(exist_ok=True)
        os.chdir(tmp_path / "host" if rank() else tmp_path)
        # Each process has another folder behind this path, as each host has behind that of its own disk.
        assert_refused(model, "/proc/self/cwd/last", "a folder that all ranks share")
    from_all(None)
    assert snapshot(folder) == before and not snapshot(tmp_path / "host" / "last")
    assert_holds(folder, 1)


@pytest.mark.parametrize("kind", ["anyshard", "safetensors", "pt", "hf", "dcp"])
def test_a_conversion_is_refused_before_any_data(tmp_path, kind):
    for fault, message in {no_rename: "a rename fails", lambda patch: little_room(patch, 100): "100 are free"}.items():
        with writing_no_data() as patch:
            fault(patch)
            assert message in convert_to(kind, Sample("fairscale_flat_w3"), tmp_path / "new" / "a", status=2)
        assert not list(tmp_path.iterdir())


def test_a_mount_that_does_not_know_its_size_is_written_to(tmp_path, monkeypatch):
    usage = shutil.disk_usage("/")._replace(total=0, free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    cli("convert", Sample("fairscale_flat_w3").folder, tmp_path / "a.pt")
