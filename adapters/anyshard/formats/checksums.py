"""One CRC-32 over bytes that are read in pieces, in any order and on any thread, so that none is read twice."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import threading
import zlib
from collections.abc import Iterator
from typing import Callable

#: Our format has a checksum for each block, so that a reader can check a range without reading the rest.
BLOCK_BYTES = 1 << 20
_GAP_BYTES = 1 << 22
_POLYNOMIAL, _ONE = 0xEDB88320, 1 << 31

_POSTPONED: contextvars.ContextVar[set[Checksum] | None] = contextvars.ContextVar("postponed", default=None)


def _product(first: int, second: int) -> int:
    """Of two polynomials, modulo CRC-32's. The highest bit is the constant term."""
    product = 0
    for bit in range(31, -1, -1):
        product ^= second if first >> bit & 1 else 0
        second = second >> 1 ^ (_POLYNOMIAL if second & 1 else 0)
    return product


@functools.lru_cache(1024)
def _shift(size: int) -> int:
    """x to the power of the bits in `size` bytes."""
    if size < 2:
        return _ONE >> 8 * size
    half = _shift(size // 2)
    return _product(_product(half, half), _shift(size % 2))


def joined_crc(first: int, second: int, second_size: int) -> int:
    return _product(first, _shift(second_size)) ^ second if first else second


class Checksum:
    """`read(start, stop)` gives the bytes that no piece has. `fail` raises."""

    __slots__ = ("_expected", "_fail", "_lock", "_pieces", "_read", "_size", "_unseen", "is_checked")

    def __init__(
        self, expected: int, size: int, read: Callable[[int, int], memoryview], fail: Callable[[], None]
    ) -> None:
        self._expected, self._size, self._read, self._fail = expected, size, read, fail
        self._pieces: dict[int, tuple[int, int]] = {}
        self._lock, self._unseen, self.is_checked = threading.Lock(), size, False

    def add(self, start: int, data: memoryview) -> None:
        """Checks all the bytes now, unless that is postponed."""
        piece, postponed = (len(data), zlib.crc32(data)), _POSTPONED.get()
        with self._lock:
            self._unseen -= 0 if start in self._pieces else len(data)
            self._pieces[start] = max(piece, self._pieces.get(start, piece))
            if postponed is not None:
                (postponed.add if self._unseen > 0 else postponed.discard)(self)
        if postponed is None or self._unseen <= 0:
            self.check()

    def check(self) -> None:
        with self._lock:
            if self.is_checked:
                return
            crc = done = 0
            for start, (size, piece) in sorted({**self._pieces, self._size: (0, 0)}.items()):
                if start >= done:
                    for at in range(done, start, _GAP_BYTES):
                        crc = zlib.crc32(self._read(at, min(at + _GAP_BYTES, start)), crc)
                    crc, done = joined_crc(crc, piece, size) if size else crc, start + size
            if crc != self._expected:
                self._fail()
            self.is_checked = True
            self._pieces.clear()


def postponing(checks: set[Checksum]) -> contextvars.Context:
    """What runs in this context gets its bytes unchecked. The caller owes `check()` to all that is left in `checks`."""
    context = contextvars.copy_context()
    context.run(_POSTPONED.set, checks)
    return context


@contextlib.contextmanager
def unchecked() -> Iterator[None]:
    """For a look at a few bytes that go nowhere."""
    token = _POSTPONED.set(set())
    try:
        yield
    finally:
        _POSTPONED.reset(token)
