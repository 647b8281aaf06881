"""How two checkpoints differ."""

from __future__ import annotations

import dataclasses
import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from anyshard.formats.contents import Contents, OptimizerRecord, StoredTensor, as_stored, map_leaves
from anyshard.formats.dtypes import PACKED
from anyshard.formats.equality import same_value
from anyshard.formats.memory import is_instance, is_tensor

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
        # A .pt file has lists in place of arrays, such as those in numpy's random state.
        extras = map_leaves(extras, lambda leaf: leaf.tolist() if is_instance(leaf, "numpy", "ndarray") else leaf)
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
    elif all(isinstance(each, StoredTensor) or is_tensor(each) for each in (first, second)):
        if found := _compare_tensors(as_stored(first), as_stored(second), atol):
            yield Difference(section, name, *found)
    elif not same_value(first, second):
        if isinstance(first, set) and isinstance(second, set):
            first, second = first - second, second - first
        yield Difference(section, name, f"{_brief(first)} and {_brief(second)}")


def _brief(value: Any) -> str:
    return f"a tensor of shape {value.shape}" if isinstance(value, StoredTensor) else reprlib.repr(value)


def _compare_tensors(first: StoredTensor, second: StoredTensor, atol: float) -> tuple[str, float | None] | None:
    if first.shape != second.shape:
        return f"shapes {first.shape} and {second.shape}", None
    names = (first.dtype_name, second.dtype_name)
    count, largest = 0, 0.0
    for ours, theirs in zip(first.parts(_PART_ELEMENTS), second.parts(_PART_ELEMENTS)):
        if names[0] != names[1] or ours != theirs:
            others, gap = _measure((first, second), (ours, theirs), atol)
            count, largest = count + others, max(largest, gap)
    details = [f"dtypes {names[0]} and {names[1]}"] * (names[0] != names[1])
    details += [f"{count:,} of {first.numel:,} elements differ, by up to {largest:.3g}"] * bool(count)
    return ("; ".join(details), largest if math.isfinite(largest) else None) if details else None


def _measure(tensors: Sequence[StoredTensor], parts: Sequence[bytearray], atol: float) -> tuple[int, float]:
    """How many elements differ, and by how much at most."""
    import torch

    bits = [torch.frombuffer(part, dtype=torch.uint8).view(-1, each.width) for each, part in zip(tensors, parts)]
    names = {each.dtype_name for each in tensors}
    if PACKED in names:  # torch has no arithmetic for it
        return int(torch.ne(*bits).any(1).sum()), math.inf
    wide = torch.complex128 if any(each.dtype.is_complex for each in tensors) else torch.float64
    left, right = (torch.frombuffer(part, dtype=each.dtype).to(wide) for each, part in zip(tensors, parts))
    is_equal = (left == right) | (left.isnan() & right.isnan())
    gaps = (left - right).abs().masked_fill(is_equal, 0).nan_to_num(math.inf, math.inf)
    is_other = torch.ne(*bits).any(1) if len(names) == 1 and not atol else gaps > atol
    return int(is_other.sum()), float(gaps.max())
