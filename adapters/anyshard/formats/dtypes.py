"""Element types by torch's names for them. Moving bytes needs only their widths, and so no torch."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from anyshard.errors import ShardingError

if TYPE_CHECKING:
    import torch

#: Two numbers in a byte. torch counts the bytes of the last dimension, and safetensors the numbers.
PACKED = "float4_e2m1fn_x2"

_BY_WIDTH = {
    8: {"float64": "F64", "complex64": "C64", "int64": "I64", "uint64": "U64"},
    4: {"float32": "F32", "int32": "I32", "uint32": "U32"},
    2: {"float16": "F16", "bfloat16": "BF16", "int16": "I16", "uint16": "U16"},
    1: {
        **{"int8": "I8", "uint8": "U8", "bool": "BOOL", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
        **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ", "float8_e8m0fnu": "F8_E8M0"},
        PACKED: "F4",
    },
}
SAFETENSORS_CODES = {name: code for codes in _BY_WIDTH.values() for name, code in codes.items()}
WIDTHS = {"complex128": 16, "complex32": 4} | {name: width for width, codes in _BY_WIDTH.items() for name in codes}


def dtype_named(name: str) -> torch.dtype:
    import torch

    dtype = vars(torch).get(name)
    if not isinstance(dtype, torch.dtype):
        raise ShardingError(f"The checkpoint has the dtype {name!r}, which torch {torch.__version__} lacks.")
    return dtype


def name_of(dtype: torch.dtype) -> str:
    return str(dtype).rpartition(".")[2]


@functools.cache
def width_of(name: str) -> int:
    if name in WIDTHS:
        return WIDTHS[name]
    import torch

    return torch.empty(0, dtype=dtype_named(name)).element_size()


def same_width(name: str) -> torch.dtype:
    """A dtype in which every torch can rearrange those elements."""
    return dtype_named({1: "uint8", 2: "int16", 4: "int32", 8: "int64"}.get(width_of(name), name))
