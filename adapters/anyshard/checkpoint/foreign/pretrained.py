"""Reads safetensors files, and weights that are split over several files as transformers does it."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import Any

from anyshard.checkpoint.equality import same_bits
from anyshard.checkpoint.foreign.archive import read_archive
from anyshard.checkpoint.foreign.views import Storage, View, as_shape
from anyshard.checkpoint.manifest import damaged, inside, reading
from anyshard.checkpoint.tensorfile import DTYPE_CODES, dtype_named
from anyshard.errors import ShardingError

#: The key in a header's metadata under which we note which names are tied.
TIES = "anyshard.ties"
INDEX_SUFFIX = ".index.json"
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.\w+)")
_DTYPE_NAMES = {code: name for name, code in DTYPE_CODES.items()}


def is_safetensors(path: Path) -> bool:
    with reading(path), path.open("rb") as file:
        head = file.read(9)
    is_pickled = head.startswith(b"PK\x03\x04") or head[:4] == b"\x80\x02\x8a\x0a"
    return not is_pickled and (head[4:] == b"\0\0\0\0{" or path.suffix.lower() == ".safetensors")


def read_file(path: Path) -> Any:
    return _read_safetensors(path) if is_safetensors(path) else read_archive(path)


def _read_safetensors(path: Path) -> dict[str, View]:
    with reading(path), path.open("rb") as file:
        head, size = file.read(8), path.stat().st_size
        length = int.from_bytes(head, "little")
        if length > min(MAX_HEADER_BYTES, size - 8):
            raise ValueError(f"it starts with {head + file.read(40)!r}, not with a header that fits in it")
        header = json.loads(file.read(length))
        metadata = header.pop("__metadata__", None) or {}
        if "DCP_SHARDING_INFO" in metadata and path.name.startswith("shard-"):
            raise ShardingError(
                f"{str(path)!r} has one rank's pieces. Use torch's consolidate_safetensors_files first."
            )
        tensors, end = {}, 8 + length
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = (8 + length + as_shape([offset])[0] for offset in entry["data_offsets"])
            if entry["dtype"] not in _DTYPE_NAMES:
                raise ShardingError(
                    f"{name!r} in {str(path)!r} has the dtype {entry['dtype']!r}, which we cannot read."
                )
            view = View(Storage(path, start, stop - start), dtype_named(_DTYPE_NAMES[entry["dtype"]]), entry["shape"])
            if start != end or view.nbytes != stop - start:
                raise ValueError(f"the place of {name!r} does not fit its shape or its neighbours")
            tensors[name], end = view, stop
        if end != size:
            raise ValueError(f"it has {size:,} bytes in place of {end:,}")
        ties = json.loads(metadata.get(TIES, "{}"))
        # Another tool may have changed one of the copies and kept the note.
        tied = {name: tensors[first] for name, first in ties.items() if name in tensors and first in tensors}
        tensors.update({name: view for name, view in tied.items() if same_bits(view, tensors[name])})
        return {name: tensors[name] for name in header}


def read_parts(path: Path) -> tuple[dict[str, Any], list[Path]]:
    """`path` is an index, or a file with a name such as model-00001-of-00003.safetensors."""
    homes: dict[str, str] = {}
    with reading(path):
        if match := PART.fullmatch(path.name):
            names = [f"{match[1]}-{number:05}-of-{match[3]}{match[4]}" for number in range(1, int(match[3]) + 1)]
        else:
            if path.stat().st_size > MAX_HEADER_BYTES:
                raise ValueError(f"it is over {MAX_HEADER_BYTES:,} bytes")
            homes = json.loads(path.read_bytes())["weight_map"]
            names = list(dict.fromkeys(homes.values()))
        files = [inside(path.parent, name) for name in names]
        weights: dict[str, Any] = {}
        for file in files:
            part = read_file(file)
            if repeated := [name for name in part if name in weights]:
                raise damaged(file, f"it repeats {repeated[0]!r}, so the files are from different saves")
            weights.update(part)
        for name, home in homes.items():
            if name not in weights:
                raise damaged(path.parent / home, f"it lacks {name!r}, which {path.name} lists")
    return weights, list(dict.fromkeys([path, *files]))
