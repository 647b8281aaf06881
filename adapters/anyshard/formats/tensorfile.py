"""Writes a safetensors file one part of a tensor at a time, which the safetensors library cannot."""

from __future__ import annotations

import dataclasses
import itertools
import json
import zlib
from collections.abc import Mapping

from anyshard.formats.checksums import BLOCK_BYTES
from anyshard.formats.contents import HeldTensor, StoredTensor
from anyshard.formats.dtypes import PACKED, SAFETENSORS_CODES
from anyshard.formats.sink import Sink
from anyshard.formats.storage import Location
from anyshard.formats.streaming import stream


@dataclasses.dataclass(frozen=True)
class Written:
    offset: int
    checksums: list[int]


def code_of(tensor: StoredTensor) -> str | None:
    """None for what safetensors cannot hold."""
    return None if tensor.dtype_name == PACKED and not tensor.shape else SAFETENSORS_CODES.get(tensor.dtype_name)


def _describe(tensor: StoredTensor, start: int) -> dict[str, object]:
    code, shape = code_of(tensor), list(tensor.shape)
    if code is None:
        code, shape = "U8", [tensor.nbytes]
    elif tensor.dtype_name == PACKED:
        shape[-1] *= 2
    return {"dtype": code, "shape": shape, "data_offsets": [start, start + tensor.nbytes]}


def write_tensors(
    path: Location,
    tensors: Mapping[str, StoredTensor],
    metadata: Mapping[str, str] | None = None,
    checksums: bool = True,
) -> dict[str, Written]:
    """Write the file and flush it to the disk. Returns where each tensor lies."""
    # Widest first, which keeps every tensor aligned with no gaps.
    ordered = dict(sorted(tensors.items(), key=lambda item: -item[1].width))
    starts = list(itertools.accumulate((tensor.nbytes for tensor in ordered.values()), initial=0))
    header = {key: _describe(tensor, start) for (key, tensor), start in zip(ordered.items(), starts)}
    text = json.dumps({"__metadata__": {**(metadata or {}), "format": "pt"}, **header}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    written = [Written(8 + len(text) + start, []) for start in starts]
    # A live model's save is often loaded again in the same job.
    stays_cached = all(isinstance(tensor, HeldTensor) for tensor in tensors.values())
    with Sink(path, starts[-1], stays_cached) as sink:
        sink.write(len(text).to_bytes(8, "little") + text)
        for index, part in stream(list(ordered.values())):
            sink.write(part)
            if checksums:  # parts are whole blocks, but for a tensor's last
                blocks = (part[start : start + BLOCK_BYTES] for start in range(0, len(part), BLOCK_BYTES))
                written[index].checksums.extend(map(zlib.crc32, blocks))
    return dict(zip(ordered, written))
