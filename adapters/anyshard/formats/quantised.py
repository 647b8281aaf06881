"""Tells quantised weights by their structure, since each library has its own names for their scales."""

from __future__ import annotations

from anyshard.formats.contents import PACKED_SETTINGS, Contents, StoredTensor

_WIDE_FLOATS = ("float64", "float32", "float16", "bfloat16")
#: GPTQ and AWQ pack their bits in int32. torch's own indices are int64.
_PACKING_INTEGERS = ("int8", "uint8", "int16", "uint16", "int32", "uint32")


def find_quantised(contents: Contents) -> str | None:
    """The name of one such weight, or of its module."""
    for name in contents.module_state:
        if name.endswith(PACKED_SETTINGS):
            return name.rpartition(".")[0]
    tensors = contents.tensors
    # Scales are floats in the weight's module, or in a child of that.
    with_floats = {
        owner for name, each in tensors.items() if each.dtype_name in _WIDE_FLOATS for owner in _owners(name)[:2]
    }
    for name, tensor in tensors.items():
        owners = _owners(name)
        if owners[0] in tensors:  # no module's key lies within a tensor's, as the scales of bitsandbytes' 4 bits do
            return owners[0]
        if owners[0] in with_floats and _may_be_payload(tensor):
            return name
    return None


def _owners(name: str) -> list[str]:
    """From the innermost to the root."""
    parts = name.split(".")
    return [".".join(parts[:length]) for length in reversed(range(len(parts)))]


def _may_be_payload(tensor: StoredTensor) -> bool:
    if len(tensor.shape) < 2:
        return False
    if tensor.dtype_name in _PACKING_INTEGERS:
        return any(part.strip(b"\0\1") for part in tensor.parts())  # a mask has only zeros and ones
    return tensor.dtype_name.startswith(("float8", "float4"))
