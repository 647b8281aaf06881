"""Reads our format. Every byte that is handed out has passed its checksum."""

from __future__ import annotations

import abc
import dataclasses
import hashlib
import json
import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, Callable, TypeVar

from anyshard.formats import values
from anyshard.formats.checksums import BLOCK_BYTES
from anyshard.formats.contents import Contents, OptimizerRecord, SlicedTensor, StoredTensor
from anyshard.formats.groups import choose_part
from anyshard.formats.index import Index, read_index
from anyshard.formats.manifest import MANIFEST, beside, damaged, inside, read_manifest, reading
from anyshard.formats.storage import Location
from anyshard.slicing import Slicing

_Item = TypeVar("_Item")
_MOST_SLICES = 1 << 16


@dataclasses.dataclass(frozen=True)
class _Range:
    """In bytes: `start` and `stop` within the tensor, `offset` within the file."""

    path: Location
    start: int
    stop: int
    offset: int
    checksums: list[int]

    def copy_into(self, target: memoryview, start: int) -> None:
        """Fill what this range has of `target`, which begins at byte `start` of the tensor."""
        low, high = max(start, self.start), min(start + len(target), self.stop)
        if low >= high:
            return
        # Whole blocks go straight into `target`, in one read. A block that sticks out of it is read aside.
        first = min(low + (self.start - low) % BLOCK_BYTES, self.stop)
        last = high if high == self.stop else high - (high - self.start) % BLOCK_BYTES
        with reading(self.path), self.path.open("rb") as file:
            if first < last:
                self._read(file, first, target[first - start : last - start])
            for at in {low} if first > last else {at for at, stop in ((low, first), (last, high)) if at < stop}:
                begin = at - (at - self.start) % BLOCK_BYTES
                block = memoryview(bytearray(min(BLOCK_BYTES, self.stop - begin)))
                self._read(file, begin, block)
                stop = min(high, begin + len(block))
                target[at - start : stop - start] = block[at - begin : stop - begin]

    def _read(self, file: Any, begin: int, blocks: memoryview) -> None:
        position = file.seek(self.offset + begin - self.start)
        count = file.readinto(blocks)
        for index, at in enumerate(range(0, len(blocks), BLOCK_BYTES), (begin - self.start) // BLOCK_BYTES):
            if count != len(blocks) or zlib.crc32(blocks[at : at + BLOCK_BYTES]) != self.checksums[index]:
                raise damaged(self.path, f"the checksum differs near byte {position + at:,}")


class _DataFiles:
    def __init__(self, folder: Location, sizes: dict[str, int]) -> None:
        self.folder, self.names, self._sizes = folder, list(sizes), sizes
        self._paths: dict[str, Location] = {}

    def range(self, name: str, start: int, stop: int, offset: int, checksums: list[int]) -> _Range:
        size = stop - start
        if not 0 < size <= self._sizes[name] - _count(offset) or len(checksums) != math.ceil(size / BLOCK_BYTES):
            raise ValueError("a tensor's ranges do not fit together")
        if name not in self._paths:
            self._paths[name] = beside(self.folder, name)
        return _Range(self._paths[name], start, stop, offset, list(checksums))

    def check(self, turn: slice) -> None:
        for name in self.names[turn]:
            path, size = inside(self.folder, name), self._sizes[name]
            if path.stat().st_size != size:
                raise damaged(path, f"it has {path.stat().st_size:,} bytes in place of {size:,}")


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 62:
        raise ValueError("a position is no whole number")
    return value


class _RangedTensor(StoredTensor):
    def __init__(self, entry: dict[str, Any]) -> None:
        self.shape, self.dtype_name = tuple(entry["shape"]), f"{entry['dtype']:s}"
        if not all(type(length) is int and length >= 0 for length in self.shape):
            raise ValueError(f"{self.shape} is no shape")

    def _require_covered(self, spans: list[tuple[int, int]]) -> None:
        if [0, *(stop for _, stop in spans)] != [*(start for start, _ in spans), self.nbytes]:
            raise ValueError("a tensor's ranges do not cover it once")

    @abc.abstractmethod
    def _ranges_at(self, low: int, high: int) -> Iterator[_Range]:
        """At least those that have any of these bytes."""

    def fill(self, target: memoryview, start: int) -> None:
        for part in self._ranges_at(start, start + len(target)):
            part.copy_into(target, start)


class _ListedTensor(_RangedTensor):
    """Its entry has every range."""

    def __init__(self, entry: dict[str, Any], files: _DataFiles) -> None:
        super().__init__(entry)
        self._ranges = []
        for part in sorted(entry["ranges"], key=lambda part: part["start"]):
            start, stop = _count(part["start"]) * self.width, _count(part["stop"]) * self.width
            self._ranges.append(files.range(part["file"], start, stop, part["offset"], part["crc32"]))
        self._require_covered([(part.start, part.stop) for part in self._ranges])

    def _ranges_at(self, low: int, high: int) -> Iterator[_Range]:
        return iter(self._ranges)


class _IndexedTensor(_RangedTensor):
    """Its entry has runs of equally long ranges in consecutive files. The index has the rest, for who asks."""

    def __init__(self, entry: dict[str, Any], files: _DataFiles, index: Index) -> None:
        super().__init__(entry)
        self._key, self._files, self._index = entry["key"], files, index
        self._runs = [
            (_count(start) * self.width, _count(length) * self.width, _count(file), _count(count))
            for start, length, file, count in entry["runs"]
        ]
        self._require_covered([(start, start + size * count) for start, size, _, count in self._runs])

    def _ranges_at(self, low: int, high: int) -> Iterator[_Range]:
        with reading(self._index.path):
            for start, size, file, count in self._runs:
                for step in range(max((low - start) // size, 0), min((high - 1 - start) // size + 1, count)):
                    offset, *checksums = self._index.places(file + step)[self._key]
                    at = start + step * size
                    yield self._files.range(self._files.names[file + step], at, at + size, offset, checksums)


def _in_own_order(tensor: StoredTensor, entry: dict[str, Any]) -> StoredTensor:
    if "slices" not in entry:
        return tensor
    parts = tuple(
        tuple(tuple((_count(start), _count(stop)) for start, stop in runs) for runs in each) for each in entry["slices"]
    )
    if len(parts) != len(tensor.shape) or not 0 < math.prod(map(len, parts)) <= _MOST_SLICES:
        raise ValueError("a tensor's slices do not fit its shape")
    for length, each in zip(tensor.shape, parts):
        runs = sorted(run for runs in each for run in runs)
        if [0, *(stop for _, stop in runs)] != [*(start for start, _ in runs), length] or any(a >= b for a, b in runs):
            raise ValueError("a tensor's slices do not cover it once")
    return SlicedTensor(tensor, Slicing(tensor.shape, parts))


class _OnDemand(Sequence[_Item]):
    """For what a save has one of for each rank."""

    def __init__(self, manifest: Location, count: int, make: Callable[[int], _Item]) -> None:
        self._manifest, self._positions, self._make = manifest, range(count), make

    def __len__(self) -> int:
        return len(self._positions)

    def __getitem__(self, at: Any) -> Any:
        if isinstance(at, slice):
            return [self[position] for position in self._positions[at]]
        position = self._positions[at]
        with reading(self._manifest):
            return self._make(position)


def read_native(folder: Location, turn: tuple[int, int] | None = None) -> Contents:
    """`turn` is as in `Hints`. Such ranks share the checks, or each would ask the storage about every file."""
    with reading(folder / MANIFEST):
        contents = _contents_of(folder, slice(turn[0], None, turn[1]) if turn else slice(None))
    return contents if turn else dataclasses.replace(contents, extras=list(contents.extras), files=list(contents.files))


def read_first_extra(folder: Location) -> Any:
    """It checks only what it reads."""
    folder = choose_part(folder, None)
    with reading(folder / MANIFEST):
        return _contents_of(folder, slice(0)).extras[0]


def _contents_of(folder: Location, turn: slice) -> Contents:
    path, index = folder / MANIFEST, read_index(folder)
    manifest = index.outline if index else read_manifest(folder)
    files = _DataFiles(folder, manifest["files"])
    files.check(turn)
    if index:
        index.check_blocks(turn)

    def stored(entries: dict[str, Any]) -> dict[str, StoredTensor]:
        return {
            name: _in_own_order(_IndexedTensor(entry, files, index) if index else _ListedTensor(entry, files), entry)
            for name, entry in entries.items()
        }

    def decoded(tree: Any) -> Any:
        return values.decode(tree, lambda entry: _ListedTensor(entry, files).whole())

    def extra(rank: int) -> Any:
        return decoded(index.extra(rank) if index else manifest["extras"][rank])

    tensors = stored(manifest["tensors"])
    optimizers = {
        key: OptimizerRecord(
            [{**group, "params": list(group["params"])} for group in decoded(saved["groups"])],
            {name: {**decoded(state["values"]), **stored(state["tensors"])} for name, state in saved["state"].items()},
            saved["class"],
        )
        for key, saved in manifest["optimizers"].items()
    }
    names, modules = [MANIFEST, *files.names], manifest.get("modules")
    return Contents(
        {name: tensors[owner] for name, owner in manifest["names"].items()},
        optimizers,
        _OnDemand(path, len(manifest["extras"]), extra) or [None],
        dict(decoded(manifest["module_state"])),
        list(manifest["omitted"]),
        ranks=max(len(files.names), len(manifest["extras"])),
        files=_OnDemand(path, len(names), lambda at: beside(folder, names[at])),
        digest=index.digest if index else hashlib.sha256(json.dumps(manifest).encode()).hexdigest(),
        folder=folder,
        versions={module: dict(each) for module, each in decoded(manifest.get("versions", {})).items()},
        metadata={key: f"{text:s}" for key, text in manifest.get("metadata", {}).items()},
        own_versions={module: dict(each) for module, each in modules["versions"].items()} if modules else {},
        is_raw=bool(modules["raw"]) if modules else "versions" not in manifest,
    )
