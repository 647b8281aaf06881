"""An item of a distributed checkpoint that zstd compressed, as a file."""

from __future__ import annotations

import tempfile
import threading
import weakref
from typing import BinaryIO, cast

from anyshard.errors import ShardingError
from anyshard.formats.storage import Location, RangeFile

DESCRIPTOR = "stream.zstd/1"
_STEP_BYTES = 1 << 20


class Unpacked:
    """A frame can only be read from its start, so it is unpacked once: into a temporary file, if it is large."""

    def __init__(self, path: Location, start: int, size: int, limit: int) -> None:
        try:
            import zstandard
        except ImportError:
            raise ShardingError(f"{str(path)!r} is compressed with zstd. Install zstandard to read it.") from None
        self._name, self._lock, self.size = str(path), threading.Lock(), 0
        self._file = tempfile.SpooledTemporaryFile(_STEP_BYTES // 2)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        with path.open("rb") as file:
            source = cast(BinaryIO, RangeFile.within(file, start, size))
            frames = zstandard.ZstdDecompressor().stream_reader(source, _STEP_BYTES, read_across_frames=True)
            try:
                while data := frames.read(_STEP_BYTES):
                    self.size += len(data)
                    if self.size > limit:
                        raise ValueError(f"the item at byte {start:,} unpacks to over the {limit:,} bytes it may have")
                    self._file.write(data)
            except zstandard.ZstdError as error:
                raise ValueError(f"the item at byte {start:,} cannot be unpacked ({error})") from error

    def __str__(self) -> str:
        return self._name

    def open(self, mode: str = "rb") -> BinaryIO:
        return cast(BinaryIO, RangeFile(self._fetch, self.size))

    def _fetch(self, start: int, stop: int) -> bytes:
        with self._lock:
            self._file.seek(start)
            return self._file.read(stop - start)
