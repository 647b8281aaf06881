"""Writes a safetensors file one tensor at a time, which the safetensors library cannot."""

from __future__ import annotations

import ctypes
import dataclasses
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Callable

import torch

from anyshard.checkpoint.sink import Sink
from anyshard.config import dtype_name
from anyshard.errors import ShardingError
from anyshard.plan.layout import item_size

#: Each block has its own checksum, so that a reader can check a range without reading the rest.
BLOCK_BYTES = 1 << 20

DTYPE_CODES = {
    **{"float64": "F64", "float32": "F32", "float16": "F16", "bfloat16": "BF16", "complex64": "C64"},
    **{"int64": "I64", "int32": "I32", "int16": "I16", "int8": "I8", "bool": "BOOL"},
    **{"uint64": "U64", "uint32": "U32", "uint16": "U16", "uint8": "U8"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}


@dataclasses.dataclass(frozen=True)
class Pending:
    """A tensor to write. `parts` gives its elements in order, and is called when its turn comes."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    parts: Callable[[], Iterable[torch.Tensor]]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * item_size(self.dtype)

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Pending:
        return cls(tensor.dtype, tuple(tensor.shape), lambda: [tensor])


@dataclasses.dataclass(frozen=True)
class Written:
    offset: int
    checksums: list[int]


def dtype_named(name: str) -> torch.dtype:
    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ShardingError(f"The checkpoint has the dtype {name!r}, which torch {torch.__version__} lacks.")
    return dtype


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, laid out as a file has them."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy and without numpy."""
    memory = (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B") if tensor.numel() else memoryview(bytearray())


def write_tensors(
    path: Path, tensors: Mapping[str, Pending], metadata: Mapping[str, str] | None = None, checksums: bool = True
) -> dict[str, Written]:
    """Write the file and flush it to the disk. Returns where each tensor lies."""
    # Widest first, which keeps every tensor aligned with no gaps.
    keys = sorted(tensors, key=lambda key: -item_size(tensors[key].dtype))
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for key in keys:
        pending = tensors[key]
        size = pending.nbytes
        code = DTYPE_CODES.get(dtype_name(pending.dtype))
        # A dtype that safetensors lacks is stored as its bytes.
        header[key] = {
            "dtype": code or "U8",
            "shape": pending.shape if code else [size],
            "data_offsets": [end, end + size],
        }
        end += size
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    written = {}
    with Sink(path) as sink:
        sink.write(len(text).to_bytes(8, "little") + text)
        for key in keys:
            written[key] = Written(sink.position, [])
            for part in tensors[key].parts():
                memory, position = memory_of(plain(part)), sink.position - written[key].offset
                sink.write(memory)
                if checksums:
                    _extend_checksums(written[key].checksums, position, memory)
    return written


def _extend_checksums(checksums: list[int], position: int, memory: memoryview) -> None:
    head = min(-position % BLOCK_BYTES, len(memory))
    if head:
        checksums[-1] = zlib.crc32(memory[:head], checksums[-1])
    checksums.extend(zlib.crc32(memory[start : start + BLOCK_BYTES]) for start in range(head, len(memory), BLOCK_BYTES))
