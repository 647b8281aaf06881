"""Tensors that lie in one file, and are read from it only when asked."""

from __future__ import annotations

import functools
import math
import mmap
import struct
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from anyshard.formats.checksums import Checksum
from anyshard.formats.contents import StoredTensor
from anyshard.formats.dtypes import same_width
from anyshard.formats.manifest import damaged, reading
from anyshard.formats.memory import memory_of
from anyshard.formats.storage import Readable

MAX_DIMENSIONS = 64
#: How many elements a tensor may have beyond those that its file holds, as `expand` gives.
MAX_REPEATED = 1 << 28
_ZIP_HEADER = struct.Struct("<4s22xHH")
_PREPARING = threading.Lock()


def as_shape(lengths: Any) -> tuple[int, ...]:
    shape = tuple(lengths)
    if len(shape) > MAX_DIMENSIONS or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError("a tensor's shape is no shape")
    if math.prod(filter(None, shape)) >= 1 << 60:
        raise ValueError("a tensor's shape is too large")
    return shape


class Storage:
    """Bytes of a file. In a zip archive `start` is that of the entry's header, and all are checked on first use."""

    __slots__ = ("_checksum", "_is_zipped", "crc", "path", "size", "start")

    def __init__(self, path: Readable, start: int, size: int, crc: int | None = None) -> None:
        self.path, self.start, self.size = path, start, size
        self.crc = crc or None  # torch writes 0 when told not to compute it
        self._is_zipped = crc is not None
        self._checksum: Checksum | None = None

    def fill(self, target: memoryview, start: int) -> None:
        checksum = self._prepare()
        _read_into(self.path, self.start + start, target)
        if checksum and not checksum.is_checked:
            checksum.add(start, target)

    def mapped(self) -> memoryview:
        if checksum := self._prepare():
            checksum.check()
        if not isinstance(self.path, Path):
            return _downloaded(self)
        with reading(self.path), self.path.open("rb") as file:
            skip = self.start % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(file.fileno(), skip + self.size, access=mmap.ACCESS_COPY, offset=self.start - skip)
            return memoryview(pages)[skip:]

    def _prepare(self) -> Checksum | None:
        if self._is_zipped:
            at = self.start
            header = _read(self.path, at, 0, _ZIP_HEADER.size)
            with _PREPARING:
                if self._is_zipped and self.start == at:
                    magic, name_length, extra_length = _ZIP_HEADER.unpack(header)
                    if magic != b"PK\x03\x04":
                        raise damaged(self.path, f"no tensor starts at byte {at:,}")
                    self.start += _ZIP_HEADER.size + name_length + extra_length
                    if self.crc:
                        read = functools.partial(_read, self.path, self.start)
                        fail = functools.partial(_refuse, self.path, self.start)
                        self._checksum = Checksum(self.crc, self.size, read, fail)
                    self._is_zipped = False
        return self._checksum


def _read_into(path: Readable, start: int, target: memoryview) -> None:
    with reading(path), path.open("rb") as file:
        file.seek(start)
        if file.readinto(target) != len(target):  # type: ignore[attr-defined]
            raise ValueError("it is cut short")


def _read(path: Readable, base: int, start: int, stop: int) -> memoryview:
    _read_into(path, base + start, data := memoryview(bytearray(stop - start)))
    return data


def _refuse(path: Readable, start: int) -> None:
    raise damaged(path, f"the checksum of the tensor at byte {start:,} differs")


@functools.lru_cache(1)
def _downloaded(storage: Storage) -> memoryview:
    """Each part of a transposed tensor needs bytes from all over it."""
    return _read(storage.path, storage.start, 0, storage.size)


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


class StridedTensor(StoredTensor):
    __slots__ = ("offset", "storage", "strides")

    def __init__(self, storage: Storage, dtype_name: str, shape: Any, offset: int = 0, strides: Any = None) -> None:
        self.storage, self.dtype_name, self.shape = storage, dtype_name, as_shape(shape)
        (self.offset,) = as_shape([offset])
        dense = _dense_strides(self.shape)
        steps = dense if strides is None else tuple(as_shape([step])[0] for step in strides)
        if len(steps) != len(self.shape):
            raise ValueError("a tensor's strides do not fit its shape")
        is_dense = all(length == 1 or step == usual for length, step, usual in zip(self.shape, steps, dense))
        #: None if the elements lie in order.
        self.strides = None if is_dense or not self.numel else steps
        last = offset + sum((length - 1) * step for length, step in zip(self.shape, steps))
        held = storage.size // self.width
        if self.numel and last >= held:
            raise ValueError("a tensor reaches past its data")
        if self.numel > held + MAX_REPEATED:
            raise ValueError(f"a tensor repeats more than {MAX_REPEATED:,} elements")

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal for two names of one tensor."""
        return (self.storage, self.dtype_name, self.shape, self.offset, self.strides)

    @property
    def fingerprint(self) -> object:
        return (self.storage.crc, self.storage.size, self.offset, self.strides) if self.storage.crc else None

    def fill(self, target: memoryview, start: int) -> None:
        if self.strides is None:
            self.storage.fill(target, self.offset * self.width + start)
            return
        import torch

        row, count = self.nbytes // self.shape[0], self.storage.size // self.width
        flat = torch.frombuffer(self.storage.mapped(), dtype=same_width(self.dtype_name), count=count)
        rows = flat.as_strided(self.shape, self.strides, self.offset)
        rows = rows[start // row : -(-(start + len(target)) // row)].contiguous()
        target[:] = memory_of(rows)[start % row :][: len(target)]
