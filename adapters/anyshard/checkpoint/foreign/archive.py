"""Opens what `torch.save` writes, in its zip format or the one before, and leaves the tensors on disk."""

from __future__ import annotations

import io
import mmap
import zipfile
from pathlib import Path
from typing import Any, BinaryIO

from anyshard.checkpoint.contents import width_of
from anyshard.checkpoint.foreign.records import Settler, TypedStorage
from anyshard.checkpoint.foreign.unpickle import MAX_BYTES, unpickle
from anyshard.checkpoint.foreign.views import Storage, as_shape
from anyshard.checkpoint.manifest import reading
from anyshard.errors import ShardingError

_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def read_archive(path: Path, start: int = 0, size: int | None = None, settler: type[Settler] = Settler) -> Any:
    """The saved value. A distributed checkpoint has many archives in one file, each of `size` bytes."""
    with reading(path), path.open("rb") as file:
        file.seek(start)
        head = file.read(48)
        if head.startswith(b"PK"):
            return _read_zip(path, file, start, path.stat().st_size if size is None else size, settler)
        if _OLD_MAGIC in head:
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _read_old(path, data, start, settler)
        if size is not None:
            raise ValueError(f"no torch.save archive starts at byte {start:,}")
    found = f"starts with {head!r}" if head else "is empty"
    raise ShardingError(f"{str(path)!r} is not a file that torch.save wrote: it {found}. Copy or download it again.")


class _Window(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, file: BinaryIO, start: int, size: int) -> None:
        self._file, self._start, self._size, self._at = file, start, size, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = min(max(offset + (0, self._at, self._size)[whence], 0), self._size)
        return self._at

    def read(self, size: int = -1, /) -> bytes:
        self._file.seek(self._start + self._at)
        left = self._size - self._at
        data = self._file.read(left if size < 0 else min(size, left))
        self._at += len(data)
        return data


def _read_zip(path: Path, file: BinaryIO, start: int, size: int, settler: type[Settler]) -> Any:
    try:
        archive = zipfile.ZipFile(_Window(file, start, size))
    except zipfile.BadZipFile as error:
        raise ValueError("it is cut short, or its end is overwritten") from error
    entries = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    if "data.pkl" not in entries or any(entry.compress_type != zipfile.ZIP_STORED for entry in entries.values()):
        raise ShardingError(f"{str(path)!r} is a zip archive, but not as torch.save writes them. Unpack it first.")
    if entries["data.pkl"].file_size > MAX_BYTES:
        raise ValueError(f"its pickle is over {MAX_BYTES:,} bytes")

    def storage_of(name: str) -> Storage:
        entry = entries[name]
        if not 0 <= entry.header_offset <= size - entry.file_size:
            raise ValueError(f"its entry {name!r} lies outside it")
        return Storage(path, start + entry.header_offset, entry.file_size, entry.CRC)

    def bytes_of(name: str) -> bytes:
        storage = storage_of(name)
        data = bytearray(storage.size)
        storage.fill(memoryview(data), 0)
        return bytes(data)

    if "byteorder" in entries and entries["byteorder"].file_size == len("big"):
        raise _big_endian(path)
    storages: dict[str, Storage] = {}

    def persistent(reference: Any) -> TypedStorage:
        name = f"data/{reference[2]:s}"
        return TypedStorage(storages.get(name) or storages.setdefault(name, storage_of(name)), reference[1])

    value, end = unpickle(bytes_of("data.pkl"), 0, persistent)
    return settler(end)(value)


def _read_old(path: Path, data: mmap.mmap, at: int, settler: type[Settler]) -> Any:
    """Five pickles, then each storage after its length. There are no checksums."""
    storages: dict[str, TypedStorage] = {}

    def persistent(reference: Any) -> Any:
        if reference[0] == "module":  # a class with its source
            return reference[1]
        if reference[5] is not None:
            raise ShardingError(f"{str(path)!r} has views of storages, as before torch 0.4. Load and save it again.")
        typed = storages.setdefault(f"{reference[2]:s}", TypedStorage(Storage(path, -1, 0), reference[1]))
        typed.storage.size = as_shape([reference[4]])[0] * width_of(typed.dtype)
        return typed

    pickles = []
    for _ in range(5):
        value, at = unpickle(data, at, persistent)
        pickles.append(value)
    _, _, system, value, keys = pickles
    if not system["little_endian"]:
        raise _big_endian(path)
    settle = settler(at)
    for key in keys:
        typed = storages.pop(f"{key:s}")
        if int.from_bytes(data[at : at + 8], "little") * width_of(typed.dtype) != typed.storage.size:
            raise ValueError("it is cut short, or a tensor's length is overwritten")
        typed.storage.start = at + 8
        at += 8 + typed.storage.size
    if storages or at > len(data):
        raise ValueError("it is cut short")
    return settle(value)


def _big_endian(path: Path) -> ShardingError:
    return ShardingError(f"{str(path)!r} is from a big-endian machine. Load and save it again with torch 2.1 or later.")
