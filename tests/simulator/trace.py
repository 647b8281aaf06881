"""What the simulated GPU did during a stretch of code."""

import contextlib
import dataclasses
from typing import NamedTuple

from .activation import is_active

MATMULS = ("mm", "addmm", "bmm", "baddbmm")
COPIES = ("copy_", "H2D", "D2H", "cat", "_chunk_cat", "split_with_sizes_copy")

open_recordings = []


class HostWait(NamedTuple):
    reason: str
    place: str


class Kernel(NamedTuple):
    name: str  # an aten operator, 'H2D', 'D2H', or a collective such as 'nccl:all_gather'
    stream: int
    clock: dict  # for each stream, how many of its kernels have finished once this one has
    bytes_written: int
    place: str

    def precedes(self, other):
        return other.clock.get(self.stream, 0) >= self.clock[self.stream]

    def can_overlap(self, other):
        return not self.precedes(other) and not other.precedes(self)


@dataclasses.dataclass
class Recording:
    host_waits: list = dataclasses.field(default_factory=list)
    kernels: list = dataclasses.field(default_factory=list)
    peak_memory: int = 0  # bytes in live tensors
    worst_memory: int = 0  # with what record_stream withholds, if the host runs as far ahead as it may

    def named(self, *names):
        return [kernel for kernel in self.kernels if kernel.name in names]

    def collectives(self, kind=""):
        """All, or those of a kind such as 'all_gather', 'reduce_scatter' or 'all_reduce'."""
        return [kernel for kernel in self.kernels if kernel.name.startswith(f"nccl:{kind}")]

    def overlapping(self, kind=""):
        """The collectives that can run beside some matrix product, since no wait orders the two."""
        products = self.named(*MATMULS)
        return [kernel for kernel in self.collectives(kind) if any(map(kernel.can_overlap, products))]

    def bytes_copied(self, names=COPIES):
        return sum(kernel.bytes_written for kernel in self.named(*names))


@contextlib.contextmanager
def recording():
    """Records every thread of this process. It waits for nothing, so earlier work may still be in flight."""
    record = Recording()
    if not is_active():  # a test may also run on a real GPU
        yield record
        return
    from .native import synchronizer

    with synchronizer() as books:
        record.peak_memory, record.worst_memory = books.allocated, books.worst_case()
        open_recordings.append(record)
    try:
        yield record
    finally:
        with synchronizer():
            open_recordings[:] = [other for other in open_recordings if other is not record]
