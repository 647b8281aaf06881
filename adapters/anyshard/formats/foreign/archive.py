"""Opens what `torch.save` writes, in its zip format or the one before, and leaves the tensors on disk."""

from __future__ import annotations

import struct
import zipfile
from typing import Any, BinaryIO

from anyshard.errors import ShardingError
from anyshard.formats.dtypes import width_of
from anyshard.formats.foreign.records import Settler, TypedStorage
from anyshard.formats.foreign.unpickle import MAX_BYTES, unpickle
from anyshard.formats.foreign.views import Storage, as_shape
from anyshard.formats.manifest import reading, refuse_lfs_pointer
from anyshard.formats.storage import RangeFile, Readable

_OLD_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def is_archive(path: Readable) -> bool:
    """Whether it starts as one does. An empty file is one that was cut short."""
    with reading(path), path.open("rb") as file:
        head = file.read(48)
    if not head or head.startswith(b"PK") or _OLD_MAGIC in head:
        return True
    refuse_lfs_pointer(path)
    return False


def read_archive(path: Readable, start: int = 0, size: int | None = None, settler: type[Settler] = Settler) -> Any:
    """The saved value. A distributed checkpoint has many archives in one file, each of `size` bytes."""
    with reading(path), path.open("rb") as file:
        length = file.seek(0, 2) - start if size is None else size
        file.seek(start)
        head = file.read(48)
        if head.startswith(b"PK"):
            return _read_zip(path, file, start, length, settler)
        if _OLD_MAGIC in head:
            return _read_old(path, file, start, length, settler)
        if size is not None:
            raise ValueError(f"no torch.save archive starts at byte {start:,}")
    refuse_lfs_pointer(path)
    found = f"starts with {head!r}" if head else "is empty"
    raise ShardingError(f"{str(path)!r} is not a file that torch.save wrote: it {found}. Copy or download it again.")


def _read_zip(path: Readable, file: BinaryIO, start: int, size: int, settler: type[Settler]) -> Any:
    try:
        archive = zipfile.ZipFile(RangeFile.within(file, start, size))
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


def _read_old(path: Readable, file: BinaryIO, start: int, size: int, settler: type[Settler]) -> Any:
    """Five pickles, then each storage after its length. There are no checksums."""
    storages: dict[str, TypedStorage] = {}

    def persistent(reference: Any) -> Any:
        if reference[0] == "module":  # a class with its source
            return reference[1]
        if reference[5] is not None:
            raise ShardingError(f"{str(path)!r} has views of storages, as before torch 0.4. Load and save it again.")
        typed = storages.setdefault(f"{reference[2]:s}", TypedStorage(Storage(path, -1, 0), reference[1]))
        typed.storage.size = as_shape([reference[4]])[0] * width_of(typed.dtype_name)
        return typed

    # Nothing says where the pickles end, so more and more of the file is read until they do.
    for length in (min(size, MAX_BYTES >> shift) for shift in (12, 9, 6, 3, 0)):
        data, pickles, at = RangeFile.within(file, start, size).read(length), [], 0
        try:
            for _ in range(5):
                value, at = unpickle(data, at, persistent)
                pickles.append(value)
            break
        except (ValueError, struct.error):
            if length in (size, MAX_BYTES):
                raise
    _, _, system, value, keys = pickles
    if not system["little_endian"]:
        raise _big_endian(path)
    settle = settler(at)
    for key in keys:
        typed = storages.pop(f"{key:s}")
        file.seek(start + at)
        if int.from_bytes(file.read(8), "little") * width_of(typed.dtype_name) != typed.storage.size:
            raise ValueError("it is cut short, or a tensor's length is overwritten")
        typed.storage.start = start + at + 8
        at += 8 + typed.storage.size
    if storages or at > size:
        raise ValueError("it is cut short")
    return settle(value)


def _big_endian(path: Readable) -> ShardingError:
    return ShardingError(f"{str(path)!r} is from a big-endian machine. Load and save it again with torch 2.1 or later.")
