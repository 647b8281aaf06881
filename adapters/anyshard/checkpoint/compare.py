"""How two checkpoints differ."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from anyshard.checkpoint.contents import Contents, OptimizerRecord, StoredTensor
from anyshard.checkpoint.equality import same_value
from anyshard.config import dtype_name

# The conversion to doubles takes four times a part's memory.
_PART_ELEMENTS = 1 << 20


@dataclasses.dataclass(frozen=True)
class Difference:
    #: "model", "optimizer" or "extra".
    section: str
    name: str
    detail: str
    #: The largest absolute difference of two tensors, if it is finite.
    max_abs: float | None = None


def differences(first: Contents, second: Contents, atol: float, weights_only: bool) -> Iterator[Difference]:
    """With `atol` 0, tensors must have the same bits. An optimizer or extra that only one has is not compared."""
    yield from _between("model", "", first.tensors | first.module_state, second.tensors | second.module_state, atol)
    if weights_only:
        return
    if first.optimizers and second.optimizers:
        ours, theirs = ({key: _tree(record) for key, record in each.optimizers.items()} for each in (first, second))
        yield from _between("optimizer", "", ours, theirs, atol)
    if first.has_extra and second.has_extra:
        extras = [dict(enumerate(each.extras)) if each.extras[1:] else each.extras[0] for each in (first, second)]
        yield from _between("extra", "", extras[0], extras[1], atol)


def _tree(record: OptimizerRecord) -> dict[str, Any]:
    groups = {index: {**group, "params": set(group["params"])} for index, group in enumerate(record.groups)}
    return {"state": {name: state for name, state in record.state.items() if state}, "param_groups": groups}


def _between(section: str, name: str, first: Any, second: Any, atol: float) -> Iterator[Difference]:
    if isinstance(first, Mapping) and isinstance(second, Mapping):
        for key in {**first, **second}:
            path = f"{name}/{key}".lstrip("/")
            if key in first and key in second:
                yield from _between(section, path, first[key], second[key], atol)
            else:
                yield Difference(section, path, f"only in {'A' if key in first else 'B'}")
    elif all(isinstance(each, (StoredTensor, torch.Tensor)) for each in (first, second)):
        if found := _compare_tensors(first, second, atol):
            yield Difference(section, name, *found)
    elif not same_value(first, second):
        if isinstance(first, set) and isinstance(second, set):
            first, second = first - second, second - first
        yield Difference(section, name, f"{_brief(first)} and {_brief(second)}")


def _brief(value: Any) -> str:
    return f"a tensor of shape {value.shape}" if isinstance(value, StoredTensor) else reprlib.repr(value)


def _compare_tensors(first: Any, second: Any, atol: float) -> tuple[str, float | None] | None:
    if tuple(first.shape) != tuple(second.shape):
        return f"shapes {tuple(first.shape)} and {tuple(second.shape)}", None
    count, largest = 0, 0.0
    for ours, theirs in zip(_parts(first), _parts(second)):
        if not same_value(ours, theirs):
            wide = torch.complex128 if ours.is_complex() or theirs.is_complex() else torch.float64
            left, right = ours.to(wide), theirs.to(wide)
            is_equal = (left == right) | (left.isnan() & right.isnan())
            gaps = (left - right).abs().masked_fill(is_equal, 0).nan_to_num(math.inf, math.inf)
            is_other = gaps > atol
            if ours.dtype == theirs.dtype and not atol:
                bits = (each.view(torch.uint8).view(len(each), -1) for each in (ours, theirs))
                is_other = torch.ne(*bits).any(1)
            count, largest = count + int(is_other.sum()), max(largest, float(gaps.max()))
    details = [f"dtypes {dtype_name(first.dtype)} and {dtype_name(second.dtype)}"] * (first.dtype != second.dtype)
    details += [f"{count:,} of {math.prod(first.shape):,} elements differ, by up to {largest:.3g}"] * bool(count)
    return ("; ".join(details), largest if math.isfinite(largest) else None) if details else None


def _parts(tensor: StoredTensor | torch.Tensor) -> Iterator[torch.Tensor]:
    if isinstance(tensor, StoredTensor):
        return tensor.parts(_PART_ELEMENTS)
    return iter(torch.split(tensor.reshape(-1), _PART_ELEMENTS))
