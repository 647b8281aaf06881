"""Opens a safetensors or a `torch.save` file, and leaves the tensors where they are."""

from __future__ import annotations

import json
from typing import Any

from anyshard.errors import ShardingError
from anyshard.formats.contents import StateDict
from anyshard.formats.dtypes import PACKED, SAFETENSORS_CODES
from anyshard.formats.equality import same_bits
from anyshard.formats.foreign.archive import read_archive
from anyshard.formats.foreign.records import as_versions
from anyshard.formats.foreign.views import Storage, StridedTensor, as_shape
from anyshard.formats.hints import Shape
from anyshard.formats.manifest import reading
from anyshard.formats.storage import Location

#: The keys in a header's metadata under which we note which names are tied, and a state dict's `_metadata`.
TIES, VERSIONS = "anyshard.ties", "anyshard.versions"
#: The key that marks a file as one that we wrote, and may replace.
WRITER = "anyshard.writer"
MAX_HEADER_BYTES = 100_000_000  # the safetensors library's own limit
_OFFSETS = "DCP_SHARDING_INFO"
# These describe the file, and would be untrue of another.
_LAYOUT_KEYS = (TIES, VERSIONS, WRITER, _OFFSETS, "DCP_VERSION", "format")
_DTYPE_NAMES = {code: name for name, code in SAFETENSORS_CODES.items()}


def is_safetensors(path: Location) -> bool:
    with reading(path), path.open("rb") as file:
        head = file.read(9)
    is_pickled = head.startswith(b"PK\x03\x04") or head[:4] == b"\x80\x02\x8a\x0a"
    return not is_pickled and (head[4:] == b"\0\0\0\0{" or path.suffix.lower() == ".safetensors")


def read_file(path: Location) -> Any:
    if not is_safetensors(path):
        return read_archive(path)
    tensors, offsets = read_safetensors(path)
    if any(map(any, offsets.values())):
        raise ShardingError(
            f"{str(path)!r} has one rank's pieces. Give it and the other ranks' files the names that torch gave them, "
            "as in 'shard-00001-model-00001-of-00001.safetensors'."
        )
    return tensors


def read_safetensors(path: Location, at: int = 0) -> tuple[StateDict, dict[str, Shape]]:
    """The file from byte `at` on. If torch saved pieces in it, also where each starts in its tensor."""
    with reading(path), path.open("rb") as file:
        file.seek(at)
        head, size = file.read(8), path.stat().st_size
        length = int.from_bytes(head, "little")
        if length > min(MAX_HEADER_BYTES, size - at - 8):
            raise ValueError(f"it starts with {head + file.read(40)!r}, not with a header that fits in it")
        header = json.loads(file.read(length))
        metadata = header.pop("__metadata__", None) or {}
        tensors, end = {}, at + 8 + length
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            start, stop = (at + 8 + length + as_shape([offset])[0] for offset in entry["data_offsets"])
            view = StridedTensor(Storage(path, start, stop - start), *_type_of(entry, name, path))
            if start != end or view.nbytes != stop - start:
                raise ValueError(f"the place of {name!r} does not fit its shape or its neighbours")
            tensors[name], end = view, stop
        if end != size:
            raise ValueError(f"it has {size:,} bytes in place of {end:,}")
        ties = json.loads(metadata.get(TIES, "{}"))
        # Another tool may have changed one of the copies and kept the note.
        tied = {name: tensors[first] for name, first in ties.items() if name in tensors and first in tensors}
        tensors.update({name: view for name, view in tied.items() if same_bits(view, tensors[name])})
        state = StateDict((name, tensors[name]) for name in header)
        state.versions = as_versions(json.loads(metadata.get(VERSIONS, "{}")))
        state.metadata = {key: f"{text:s}" for key, text in metadata.items() if key not in _LAYOUT_KEYS}
        pieces = json.loads(metadata.get(_OFFSETS, "{}"))
        return state, {name: as_shape(piece["saved_offsets"]) for name, piece in pieces.items()}


def _type_of(entry: dict[str, Any], name: str, path: Location) -> tuple[str, Shape]:
    dtype_name, shape = _DTYPE_NAMES.get(entry["dtype"]), as_shape(entry["shape"])
    if dtype_name is None or (dtype_name == PACKED and shape[-1] % 2):
        raise ShardingError(
            f"{name!r} in {str(path)!r} is {entry['dtype']!r} of shape {shape}, which torch cannot hold."
        )
    return dtype_name, (*shape[:-1], shape[-1] // 2) if dtype_name == PACKED else shape
