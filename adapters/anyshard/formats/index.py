"""The index within a manifest, by which a reader finds a few ranges without parsing those of every rank.

    {"format":"anyshard","version":1,"crc32":...,"index":[offset,size,crc32],
    "contents":{...},
    "places":[...],
    "outline":{...}}

A *pointer* such as `index` has an offset from the start of the second line, a size in bytes and a checksum. That one
leads to the *outline*, which is `contents` with these changes:

- A tensor has `runs` in place of `ranges`. Each is `[start, length, file, count]`: that many equally long ranges, one
  in each of the `files` from that position on. Entries of `stored` values keep their `ranges`.
- A tensor has a `key` into a file's *places*. There it has a list: the range's offset, and then its checksums.
- `places` has a pointer for each file, and `extras` one for each extra.
- `blocks` has a checksum for each MiB from the second line to the outline. The loading ranks share the checks of those,
  and of the files' sizes.

A manifest without an index, or one that a tool has reformatted, is parsed whole by each rank.
"""

from __future__ import annotations

import hashlib
import json
import re
import zlib
from typing import Any

from anyshard.formats.checksums import BLOCK_BYTES
from anyshard.formats.manifest import MANIFEST, damaged, read_manifest, reading, require_readable
from anyshard.formats.storage import Location

#: What version 2 added. A save is marked with the lowest version that it needs, so that earlier releases open it.
_SINCE_VERSION_2 = ("versions", "metadata")
_FIRST_LINE = re.compile(rb'\{"format":"anyshard","version":(\d+),"crc32":\d+,"index":\[(\d+),(\d+),(\d+)\],\n')
_FIRST_LINE_BYTES = 256

#: An offset from the end of the first line, a size and a CRC-32.
Pointer = list[int]


def _compact(value: Any) -> bytes:
    return json.dumps(value, separators=(",", ":"), check_circular=False).encode()


def seal(contents: dict[str, Any]) -> bytes:
    """The manifest's text."""
    text = bytearray(b'"contents":')
    start = len(text)
    text += _compact({key: value for key, value in contents.items() if key != "extras"})[:-1] + b',"extras":'
    extras = _append_list(text, contents["extras"])
    text += b"}"
    checksum = zlib.crc32(memoryview(text)[start:])
    outline, places = _outline_of(contents)
    text += b',\n"places":'
    outline.update(extras=extras, places=_append_list(text, places))
    text += b',\n"outline":'
    outline["blocks"] = [zlib.crc32(text[at : at + BLOCK_BYTES]) for at in range(0, len(text), BLOCK_BYTES)]
    pointer = _append(text, outline)
    first_line = _compact(
        {"format": "anyshard", "version": _version_of(contents), "crc32": checksum, "index": pointer}
    )[:-1]
    return b"".join((first_line, b",\n", text, b"}"))


def _version_of(contents: dict[str, Any]) -> int:
    states = (state for optimizer in contents["optimizers"].values() for state in optimizer["state"].values())
    if any("slices" in entry for owner in (contents, *states) for entry in owner["tensors"].values()):
        return 3
    return 2 if any(key in contents for key in _SINCE_VERSION_2) else 1


def _append(text: bytearray, value: Any) -> Pointer:
    piece = _compact(value)
    text += piece
    return [len(text) - len(piece), len(piece), zlib.crc32(piece)]


def _append_list(text: bytearray, values: list[Any]) -> list[Pointer]:
    pointers: list[Pointer] = []
    text += b"["
    for value in values:
        if pointers:
            text += b","
        pointers.append(_append(text, value))
    text += b"]"
    return pointers


def _outline_of(contents: dict[str, Any]) -> tuple[dict[str, Any], list[dict[str, tuple[int, ...]]]]:
    """With each file's places: by a tensor's key, the offset of its range in that file, and then the checksums."""
    numbers = {name: number for number, name in enumerate(contents["files"])}
    places: list[dict[str, tuple[int, ...]]] = [{} for _ in numbers]
    keys: list[str] = []

    def outlined(entry: dict[str, Any]) -> dict[str, Any]:
        keys.append(key := str(len(keys)))
        runs: list[list[int]] = []
        for part in sorted(entry["ranges"], key=lambda part: part["start"]):
            number, length = numbers[part["file"]], part["stop"] - part["start"]
            places[number][key] = (part["offset"], *part["crc32"])
            if runs and runs[-1][1] == length and runs[-1][2] + runs[-1][3] == number:
                runs[-1][3] += 1
            else:
                runs.append([part["start"], length, number, 1])
        return {**{name: value for name, value in entry.items() if name != "ranges"}, "key": key, "runs": runs}

    def with_runs(owner: dict[str, Any]) -> dict[str, Any]:
        return {**owner, "tensors": {name: outlined(entry) for name, entry in owner["tensors"].items()}}

    outline = with_runs(contents)
    outline["optimizers"] = {
        key: {**optimizer, "state": {name: with_runs(state) for name, state in optimizer["state"].items()}}
        for key, optimizer in contents["optimizers"].items()
    }
    return outline, places


class Index:
    def __init__(self, path: Location, first_line_bytes: int, pointer: Pointer) -> None:
        self.path, self._origin, self._outline_start = path, first_line_bytes, pointer[0]
        self._places: dict[int, dict[str, list[int]]] = {}
        text = self._read(pointer)
        self.outline: dict[str, Any] = json.loads(text)
        #: It stands for the whole save, as the outline has the checksums of all else.
        self.digest = hashlib.sha256(text).hexdigest()

    def extra(self, rank: int) -> Any:
        return json.loads(self._read(self.outline["extras"][rank]))

    def places(self, file: int) -> dict[str, list[int]]:
        if file not in self._places:
            self._places[file] = json.loads(self._read(self.outline["places"][file]))
        return self._places[file]

    def check_blocks(self, turn: slice) -> None:
        """Finds damage in the text that no reader may need."""
        for number, checksum in list(enumerate(self.outline["blocks"]))[turn]:
            start = number * BLOCK_BYTES
            self._read([start, min(BLOCK_BYTES, self._outline_start - start), checksum])

    def _read(self, pointer: Pointer) -> bytes:
        start, size, checksum = pointer
        if start < 0 or size < 0 or self._origin + start + size > self.path.stat().st_size:
            raise damaged(self.path, "it is shorter than its index says")
        with self.path.open("rb") as file:
            file.seek(self._origin + start)
            text = file.read(size)
        if zlib.crc32(text) != checksum:
            raise damaged(self.path, f"its checksum differs near byte {self._origin + start:,}")
        return text


def read_index(folder: Location) -> Index | None:
    """None for a manifest from before there was an index, or one that a tool has reformatted."""
    path = folder / MANIFEST
    with reading(path):
        with path.open("rb") as file:
            match = _FIRST_LINE.match(file.read(_FIRST_LINE_BYTES))
        if match is None:
            return None
        version, *pointer = map(int, match.groups())
        require_readable(path, version)
        return Index(path, match.end(), pointer)


def read_outline(folder: Location) -> dict[str, Any]:
    """All keys of the contents. Those of tensors may have runs."""
    index = read_index(folder)
    return index.outline if index else read_manifest(folder)


def listed_files(folder: Location) -> dict[str, int]:
    return dict(read_outline(folder)["files"])
