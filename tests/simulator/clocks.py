"""The synchronizer: a vector clock for each stream, and the accesses to each block of memory.

Two accesses to the same bytes race if one writes and no wait orders them. CUDA's caching allocator is taken to reuse
a freed block as early as its rules allow: at once, for any later allocation on the stream that allocated it.
"""

import collections
from typing import NamedTuple

from .places import place
from .reporting import report
from .trace import HostWait, Kernel, open_recordings

HOST = -1


class Access(NamedTuple):
    stream: int
    tick: int
    start: int
    end: int
    writes: bool
    place: str

    def is_behind(self, clock):
        return clock.get(self.stream, 0) >= self.tick

    def conflicts_with(self, other):
        return (self.writes or other.writes) and self.start < other.end and other.start < self.end


class Block:
    def __init__(self, size, pool, former_accesses):
        self.size, self.pool = size, pool  # the pool is the stream that allocated it
        self.former_accesses = former_accesses  # to the freed blocks that it may be made of
        self.accesses = {}
        self.recorded_streams = set()


def merge(clock, other):
    for stream, tick in other.items():
        if clock.get(stream, 0) < tick:
            clock[stream] = tick


class Synchronizer:
    def __init__(self):
        self.stream_names = {0: "the default stream", HOST: "the host"}
        self.allocated = self.peak = 0
        self._clocks = collections.defaultdict(dict)  # stream -> {stream: the last of its kernels that is behind}
        self._blocks = {}
        self._freed_accesses = collections.defaultdict(dict)  # pool -> {stream: its last access to a freed block}
        self._withheld = []  # (bytes, clock): freed, but not reusable until the device reaches the clock
        self.devices = set()

    def _clock(self, stream):
        merge(self._clocks[stream], self._clocks[HOST])  # what the host has seen finish is behind all later launches
        return self._clocks[stream]

    def now(self, stream):
        return dict(self._clock(stream))

    def everything(self):
        clock = {}
        for other in list(self._clocks.values()):
            merge(clock, other)
        return clock

    def stream_waits(self, stream, clock):
        merge(self._clocks[stream], clock)

    def host_waits(self, clock, reason):
        merge(self._clocks[HOST], clock)
        for record in open_recordings:
            record.host_waits.append(HostWait(reason, place()))

    def host_has_seen(self, clock):
        return all(self._clocks[HOST].get(stream, 0) >= tick for stream, tick in clock.items())

    def worst_case(self):
        self._withheld = [(size, clock) for size, clock in self._withheld if not self.host_has_seen(clock)]
        return self.allocated + sum(size for size, _ in self._withheld)

    def allocate(self, address, size, pool, device):
        self._blocks[address] = Block(size, pool, list(self._freed_accesses[pool].values()))
        if pool == HOST:
            return
        if self.devices and device not in self.devices:
            report(f"second device: this process uses GPU {min(self.devices)}, and GPU {device} at {place()}")
        self.devices.add(device)
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        for record in open_recordings:
            record.peak_memory = max(record.peak_memory, self.allocated)
            record.worst_memory = max(record.worst_memory, self.worst_case())

    def record_stream(self, address, stream):
        if address in self._blocks:
            self._blocks[address].recorded_streams.add(stream)

    def free(self, address):
        block = self._blocks.pop(address, None)
        if block is None or block.pool == HOST:  # the allocator of pinned memory guards its blocks with events
            return
        self.allocated -= block.size
        guard = {}  # the block returns only when its recorded streams have got as far as they are now
        for stream in block.recorded_streams - {block.pool}:
            merge(guard, self._clocks[stream])
        if guard:
            self._withheld.append((block.size, guard))
        last = self._freed_accesses[block.pool]
        for access in block.accesses.values():
            if not access.is_behind(guard) and (access.stream not in last or last[access.stream].tick < access.tick):
                last[access.stream] = access

    def launch(self, name, stream, spans):
        """`spans` holds the (block's address, first byte, end, whether it is written) of each tensor."""
        clock, where = self._clock(stream), place()
        tick = clock[stream] = clock.get(stream, 0) + 1
        for record in open_recordings if stream != HOST else ():
            written = sum(end - start for _, start, end, writes in spans if writes)
            record.kernels.append(Kernel(name, stream, dict(clock), written, where))
        for address, start, end, writes in spans:
            if address in self._blocks:
                self._check(self._blocks[address], Access(stream, tick, start, end, writes, f"{name}@{where}"), clock)

    def _check(self, block, access, clock):
        for earlier in block.accesses.values():
            if not earlier.is_behind(clock) and earlier.conflicts_with(access):
                report(f"race: {self._describe(access)} may overtake {self._describe(earlier)}")
        for earlier in block.former_accesses if access.writes else ():
            if not earlier.is_behind(clock):
                report(f"reuse after free: {self._describe(access)} may overtake {self._describe(earlier)}")
        block.accesses[access.stream, access.start, access.end, access.writes] = access

    def _describe(self, access):
        stream = self.stream_names.get(access.stream, f"stream {access.stream}")
        return f"a {'write' if access.writes else 'read'} by {access.place} on [{stream}]"
