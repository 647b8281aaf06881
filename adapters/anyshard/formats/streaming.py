"""The bytes of many tensors in order, read and checked ahead by a few threads, in a fixed amount of memory."""

from __future__ import annotations

import collections
import concurrent.futures
from collections.abc import Iterator, Sequence

from anyshard.formats.checksums import Checksum, postponing
from anyshard.formats.contents import HeldTensor, StoredTensor

_PART_BYTES = 1 << 22
_THREADS, _AHEAD = 4, 5


def stream(tensors: Sequence[StoredTensor]) -> Iterator[tuple[int, memoryview]]:
    """Each part, with its tensor's position. It stays valid until the part after the next is asked for.

    Some checksums are compared only at the end, so nothing may be published before that.
    """
    checks: set[Checksum] = set()
    waiting: collections.deque[tuple[int, memoryview, concurrent.futures.Future[None] | None]] = collections.deque()
    buffers: collections.deque[memoryview] = collections.deque()

    def take() -> tuple[int, memoryview]:
        index, part, filling = waiting.popleft()
        if filling is not None:
            filling.result()
        return index, part

    with concurrent.futures.ThreadPoolExecutor(_THREADS, "anyshard-read") as pool:
        for index, tensor in enumerate(tensors):
            if isinstance(tensor, HeldTensor):
                while waiting:
                    yield take()
                yield index, tensor.memory()
                continue
            for start in range(0, tensor.nbytes, _PART_BYTES):
                size = min(_PART_BYTES, tensor.nbytes - start)
                reused = buffers.popleft() if len(buffers) > _AHEAD else memoryview(b"")
                buffers.append(reused if len(reused) >= size else memoryview(bytearray(size)))
                part = buffers[-1][:size]
                waiting.append((index, part, pool.submit(postponing(checks).run, tensor.fill, part, start)))
                if len(waiting) >= _AHEAD:
                    yield take()
        while waiting:
            yield take()
        collections.deque(pool.map(Checksum.check, checks), maxlen=0)
