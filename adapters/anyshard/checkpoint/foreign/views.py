"""Tensors that lie in one file, and are read from it only when asked."""

from __future__ import annotations

import math
import mmap
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import torch

from anyshard.checkpoint.contents import StoredTensor, width_of
from anyshard.checkpoint.manifest import reading
from anyshard.checkpoint.tensorfile import BLOCK_BYTES, memory_of

MAX_DIMENSIONS = 64
#: How many elements a tensor may have beyond those that its file holds, as `expand` gives.
MAX_REPEATED = 1 << 28
_ZIP_HEADER = struct.Struct("<4s22xHH")


def as_shape(lengths: Any) -> tuple[int, ...]:
    shape = tuple(lengths)
    if len(shape) > MAX_DIMENSIONS or not all(type(length) is int and length >= 0 for length in shape):
        raise ValueError("a tensor's shape is no shape")
    if math.prod(filter(None, shape)) >= 1 << 60:
        raise ValueError("a tensor's shape is too large")
    return shape


class Storage:
    """Bytes of a file. In a zip archive `start` is that of the entry's header, and all are checked on first use."""

    __slots__ = ("_is_checked", "_is_zipped", "crc", "path", "size", "start")

    def __init__(self, path: Path, start: int, size: int, crc: int | None = None) -> None:
        self.path, self.start, self.size = path, start, size
        self.crc = crc or None  # torch writes 0 when told not to compute it
        self._is_zipped, self._is_checked = crc is not None, not crc

    def fill(self, target: memoryview, start: int) -> None:
        with reading(self.path), self.path.open("rb") as file:
            is_all = len(target) == self.size
            self._prepare(file, check=not is_all)
            file.seek(self.start + start)
            if file.readinto(target) != len(target):
                raise ValueError("it is cut short")
            if not self._is_checked:
                self._compare(zlib.crc32(target))

    def mapped(self, dtype: torch.dtype) -> torch.Tensor:
        with reading(self.path), self.path.open("rb") as file:
            self._prepare(file, check=True)
            skip = self.start % mmap.ALLOCATIONGRANULARITY
            pages = mmap.mmap(file.fileno(), skip + self.size, access=mmap.ACCESS_COPY, offset=self.start - skip)
            return torch.frombuffer(pages, dtype=dtype, count=self.size // width_of(dtype), offset=skip)

    def _prepare(self, file: BinaryIO, check: bool) -> None:
        if self._is_zipped:
            file.seek(self.start)
            magic, name_length, extra_length = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            if magic != b"PK\x03\x04":
                raise ValueError(f"no tensor starts at byte {self.start:,}")
            self.start += _ZIP_HEADER.size + name_length + extra_length
            self._is_zipped = False
        if check and not self._is_checked:
            file.seek(self.start)
            crc = 0
            for done in range(0, self.size, BLOCK_BYTES):
                crc = zlib.crc32(file.read(min(BLOCK_BYTES, self.size - done)), crc)
            self._compare(crc)

    def _compare(self, crc: int) -> None:
        if crc != self.crc:
            raise ValueError(f"the checksum of the tensor at byte {self.start:,} differs")
        self._is_checked = True


def _dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(math.prod(shape[dimension + 1 :]) for dimension in range(len(shape)))


class View(StoredTensor):
    __slots__ = ("offset", "storage", "strides")

    def __init__(self, storage: Storage, dtype: torch.dtype, shape: Any, offset: int = 0, strides: Any = None) -> None:
        self.storage, self.dtype, self.shape = storage, dtype, as_shape(shape)
        (self.offset,) = as_shape([offset])
        dense = _dense_strides(self.shape)
        steps = dense if strides is None else tuple(as_shape([step])[0] for step in strides)
        if len(steps) != len(self.shape):
            raise ValueError("a tensor's strides do not fit its shape")
        is_dense = all(length == 1 or step == usual for length, step, usual in zip(self.shape, steps, dense))
        #: None if the elements lie in order.
        self.strides = None if is_dense or not self.numel else steps
        last = offset + sum((length - 1) * step for length, step in zip(self.shape, steps))
        held = storage.size // width_of(dtype)
        if self.numel and last >= held:
            raise ValueError("a tensor reaches past its data")
        if self.numel > held + MAX_REPEATED:
            raise ValueError(f"a tensor repeats more than {MAX_REPEATED:,} elements")

    @property
    def place(self) -> tuple[Any, ...]:
        """Equal for two names of one tensor."""
        return (self.storage, self.dtype, self.shape, self.offset, self.strides)

    @property
    def fingerprint(self) -> object:
        return (self.storage.crc, self.storage.size, self.offset, self.strides) if self.storage.crc else None

    def fill(self, target: memoryview, start: int) -> None:
        if self.strides is None:
            self.storage.fill(target, self.offset * width_of(self.dtype) + start)
            return
        row = self.nbytes // self.shape[0]
        rows = self.storage.mapped(self.dtype).as_strided(self.shape, self.strides, self.offset)
        rows = rows[start // row : -(-(start + len(target)) // row)].contiguous()
        target[:] = memory_of(rows)[start % row :][: len(target)]
