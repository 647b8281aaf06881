"""Whether two saved values are the same, bit for bit."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshard.formats.contents import StoredTensor, as_stored
from anyshard.formats.memory import is_instance, is_tensor


def same_bits(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.shape, first.dtype_name) != (second.shape, second.dtype_name):
        return False
    if first is second or (first.fingerprint is not None and first.fingerprint == second.fingerprint):
        return True
    return all(ours == theirs for ours, theirs in zip(first.parts(), second.parts()))


def same_value(first: Any, second: Any) -> bool:
    tensors = [as_stored(each) for each in (first, second) if isinstance(each, StoredTensor) or is_tensor(each)]
    if tensors:
        return len(tensors) == 2 and same_bits(*tensors)
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same_value(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(same_value, first, second))
    return bool(_comparable(first) == _comparable(second))


def _comparable(value: Any) -> Any:
    if is_instance(value, "numpy", "ndarray"):
        return "array", value.dtype.str, value.shape, value.tobytes()
    return ("not a number",) if isinstance(value, (float, complex)) and value != value else value
