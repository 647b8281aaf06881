"""fsspec's wrapper of Arrow's file systems, which hdfs:// uses. Its files have no commit."""

import fsspec
import pyarrow.fs
import pytest
from fsspec.implementations.arrow import ArrowFSWrapper

from formats.stores import check_conversion, check_saves
from ranks import on_ranks

pytestmark = pytest.mark.core


class Arrow(ArrowFSWrapper):
    protocol = "arrow"

    def __init__(self, **options):
        super().__init__(pyarrow.fs.LocalFileSystem(), **options)


fsspec.register_implementation("arrow", Arrow, clobber=True)


@on_ranks(2)
def test_saves_are_whole_or_leave_the_earlier_one(tmp_path):
    check_saves(f"arrow://{tmp_path}/last", tmp_path / "last")


@pytest.mark.parametrize("kind", ["anyshard", "safetensors", "pt", "hf", "dcp"])
def test_outputs_are_whole_or_leave_the_earlier_one(tmp_path, kind):
    check_conversion(f"arrow://{tmp_path}", tmp_path, kind)
