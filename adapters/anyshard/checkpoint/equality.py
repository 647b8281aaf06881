"""Whether two saved values are the same, bit for bit."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import torch

from anyshard.checkpoint.contents import StoredTensor
from anyshard.checkpoint.tensorfile import plain


def same_bits(first: StoredTensor, second: StoredTensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    if first is second or (first.fingerprint is not None and first.fingerprint == second.fingerprint):
        return True
    return all(map(same_value, first.parts(), second.parts()))


def same_value(first: Any, second: Any) -> bool:
    if isinstance(first, StoredTensor) and isinstance(second, StoredTensor):
        return same_bits(first, second)
    first, second = (each.whole() if isinstance(each, StoredTensor) else each for each in (first, second))
    if isinstance(first, torch.Tensor) or isinstance(second, torch.Tensor):
        is_alike = type(first) is type(second) and (first.shape, first.dtype) == (second.shape, second.dtype)
        return is_alike and torch.equal(*(plain(each).view(-1).view(torch.uint8) for each in (first, second)))
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        return first.keys() == second.keys() and all(same_value(first[key], second[key]) for key in first)
    if isinstance(first, (list, tuple)) and isinstance(second, (list, tuple)):
        return len(first) == len(second) and all(map(same_value, first, second))
    return bool(_comparable(first) == _comparable(second))


def _comparable(value: Any) -> Any:
    numpy = sys.modules.get("numpy")
    if numpy is not None and isinstance(value, numpy.ndarray):
        return "array", value.dtype.str, value.shape, value.tobytes()
    return ("not a number",) if isinstance(value, (float, complex)) and value != value else value
