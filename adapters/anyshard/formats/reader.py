"""Reads our format. Every byte that is handed out has passed its checksum."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import zlib
from typing import Any

from anyshard.formats import values
from anyshard.formats.checksums import BLOCK_BYTES
from anyshard.formats.contents import Contents, OptimizerRecord, StoredTensor
from anyshard.formats.manifest import MANIFEST, beside, damaged, inside, read_manifest, reading
from anyshard.formats.storage import Location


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


class _RangedTensor(StoredTensor):
    def __init__(self, entry: dict[str, Any], paths: dict[str, Location], sizes: dict[str, int]) -> None:
        self.shape, self.dtype_name = tuple(entry["shape"]), f"{entry['dtype']:s}"
        if not all(type(length) is int and length >= 0 for length in self.shape):
            raise ValueError(f"{self.shape} is no shape")
        width, end = self.width, 0
        self._ranges = []
        for part in sorted(entry["ranges"], key=lambda part: part["start"]):
            start, stop, offset = (range(0, 1 << 62)[part[key]] for key in ("start", "stop", "offset"))
            size = (stop - start) * width
            fits = 0 < size <= sizes[part["file"]] - offset and len(part["crc32"]) == math.ceil(size / BLOCK_BYTES)
            if start != end or not fits:
                raise ValueError("a tensor's ranges do not fit together")
            self._ranges.append(_Range(paths[part["file"]], start * width, stop * width, offset, list(part["crc32"])))
            end = stop
        if end != self.numel:
            raise ValueError("a tensor's ranges do not cover it")

    def fill(self, target: memoryview, start: int) -> None:
        for part in self._ranges:
            part.copy_into(target, start)


def read_native(folder: Location, turn: tuple[int, int] = (0, 1)) -> Contents:
    """Ranks take turns at the files, or shared storage would be asked about each of them by each rank."""
    with reading(folder / MANIFEST):
        manifest = read_manifest(folder)
        _check_files(folder, list(manifest["files"].items())[turn[0] :: turn[1]])
        return _contents_of(manifest, folder)


def _check_files(folder: Location, sizes: list[tuple[str, int]]) -> None:
    for name, size in sizes:
        path = inside(folder, name)
        if path.stat().st_size != size:
            raise damaged(path, f"it has {path.stat().st_size:,} bytes in place of {size:,}")


def _contents_of(manifest: dict[str, Any], folder: Location) -> Contents:
    paths = {name: beside(folder, name) for name in manifest["files"]}

    def stored(entries: dict[str, Any]) -> dict[str, StoredTensor]:
        return {name: _RangedTensor(entry, paths, manifest["files"]) for name, entry in entries.items()}

    def decoded(tree: Any) -> Any:
        return values.decode(tree, lambda entry: _RangedTensor(entry, paths, manifest["files"]).whole())

    tensors = stored(manifest["tensors"])
    optimizers = {
        key: OptimizerRecord(
            [{**group, "params": list(group["params"])} for group in decoded(saved["groups"])],
            {name: {**decoded(state["values"]), **stored(state["tensors"])} for name, state in saved["state"].items()},
            saved["class"],
        )
        for key, saved in manifest["optimizers"].items()
    }
    return Contents(
        {name: tensors[owner] for name, owner in manifest["names"].items()},
        optimizers,
        [decoded(extra) for extra in manifest["extras"]] or [None],
        dict(decoded(manifest["module_state"])),
        list(manifest["omitted"]),
        ranks=max(len(manifest["files"]), len(manifest["extras"])),
        files=[folder / MANIFEST, *paths.values()],
        digest=hashlib.sha256(json.dumps(manifest).encode()).hexdigest(),
        folder=folder,
        versions={path: dict(each) for path, each in decoded(manifest.get("versions", {})).items()},
        metadata={key: f"{text:s}" for key, text in manifest.get("metadata", {}).items()},
    )
