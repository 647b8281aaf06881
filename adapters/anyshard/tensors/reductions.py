"""Sums, norms and extremes of whole tensors: each rank reduces its part, and one small collective joins the results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.tensors.storage import GlobalStorage, Split
from anyshard.versions import optim
from anyshard.versions.autograd import outside_autograd

#: The norms, each with its keyword for the order.
_NORM_ORDER = {"norm": "p", "linalg_vector_norm": "ord", "linalg_norm": "ord", "_foreach_norm": "ord"}
_KINDS = {
    "sum": "sum",
    "mean": "mean",
    "max": "max",
    "amax": "max",
    "min": "min",
    "amin": "min",
    "any": "any",
    "all": "all",
    "count_nonzero": "count",
}
NAMES = frozenset((*_NORM_ORDER, *_KINDS))
#: The result for an empty part, where that is not 0.
_OF_NOTHING = {"max": -math.inf, "min": math.inf, "all": 1.0}


class Reduction(NamedTuple):
    kind: str
    order: float = 0.0


class Totals(NamedTuple):
    #: One for each storage.
    values: list[torch.Tensor]
    #: False if this rank has computed them alone. The bits are the same, so that ranks cannot drift apart.
    is_from_all_ranks: bool


def parse(name: str, rest: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype) -> Reduction | None:
    """`rest` are the arguments after the tensor. None for any form that keeps a dimension, or that we do not know."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if name in _NORM_ORDER:
        order = rest[0] if rest else options.pop(_NORM_ORDER[name], None)
        if len(rest) > 1 or options or not dtype.is_floating_point:
            return None
        return _norm_of_order(name, order)
    if rest or options:
        return None
    kind = _KINDS[name]
    takes_any_dtype = kind in ("any", "all", "count")
    if takes_any_dtype or dtype.is_floating_point or (dtype == torch.bool and kind == "sum"):
        return Reduction(kind)
    return None


def _norm_of_order(name: str, order: object) -> Reduction | None:
    if name == "linalg_norm" and order is not None:  # it may be a matrix norm
        return None
    if order is None or order == "fro":
        return Reduction("norm", 2.0)
    if isinstance(order, (int, float)) and order > 0:
        return Reduction("norm", float(order))
    return None


def compute(reduction: Reduction, storages: Sequence[GlobalStorage], call: str) -> Totals:
    """The storages have one dtype, device and team."""
    first, splits = storages[0], [storage.split for storage in storages]
    have_all_met, dtype = first.synchronizer.try_meeting(call, storages, reduction), dtype_of(reduction, first.dtype)
    with outside_autograd():
        if have_all_met:
            own = of_parts(reduction, [storage.part if storage.part.numel() else None for storage in storages])
            return Totals(joined(reduction, own, splits, dtype, first.device), True)
        table = torch.stack(
            [_by_parts(reduction, each.synchronizer.read_alone(each), each.split) for each in storages], 1
        )
        return Totals(_totals(reduction, table, splits, dtype), False)


def of_tensor(reduction: Reduction, tensor: torch.Tensor) -> torch.Tensor:
    """By torch's own function."""
    if reduction.kind == "norm":
        return torch.linalg.vector_norm(tensor, reduction.order)  # type: ignore[no-any-return]
    return getattr(tensor, "count_nonzero" if reduction.kind == "count" else reduction.kind)()  # type: ignore[no-any-return]


def of_parts(reduction: Reduction, parts: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
    """None stands for an empty part, and for its result."""
    if reduction.kind != "norm" or len(parts) == 1:
        return [None if part is None else _of_part(reduction, part) for part in parts]
    found = iter(optim.norms([part for part in parts if part is not None], reduction.order))
    return [None if part is None else next(found) for part in parts]


def joined(
    reduction: Reduction, own: Sequence[torch.Tensor | None], splits: Sequence[Split], dtype: torch.dtype, device: Any
) -> list[torch.Tensor]:
    """The totals, from each rank's results `of_parts`. On all ranks of the splits' team."""
    team = splits[0].team
    table = torch.zeros(team.size, len(own), dtype=torch.float64, device=splits[0].topology.device)
    table[team.rank] = _stacked(reduction, own, device)
    return _totals(reduction, team.all_reduce(table).to(device), splits, dtype)


def of_whole(reduction: Reduction, whole: torch.Tensor, split: Split) -> torch.Tensor:
    """With the bits that the ranks would get together."""
    table = _by_parts(reduction, whole.reshape(-1), split)[:, None]
    return _totals(reduction, table, [split], dtype_of(reduction, whole.dtype))[0].clone()


def _by_parts(reduction: Reduction, flat: torch.Tensor, split: Split) -> torch.Tensor:
    whole = split.to_span_order(flat)
    results: list[torch.Tensor | None] = [None] * split.team.size
    for rank, start, stop in split.spans:
        results[rank] = _of_part(reduction, whole[start:stop]) if stop > start else None
    return _stacked(reduction, results, whole.device)


def _stacked(reduction: Reduction, results: Sequence[torch.Tensor | None], device: torch.device) -> torch.Tensor:
    nothing = torch.full((), _OF_NOTHING.get(reduction.kind, 0.0), device=device)
    return torch.stack([nothing if result is None else result for result in results]).double()


def _totals(
    reduction: Reduction, table: torch.Tensor, splits: Sequence[Split], dtype: torch.dtype
) -> list[torch.Tensor]:
    totals = _join(reduction, table)
    if reduction.kind == "mean":
        totals = torch.stack([total / split.numel for total, split in zip(totals, splits)])
    return list(totals.to(dtype).unbind())


def _of_part(reduction: Reduction, part: torch.Tensor) -> torch.Tensor:
    kind = reduction.kind
    if kind == "norm":
        return optim.norm(part, reduction.order)
    if kind in ("sum", "mean"):
        dtype = torch.float64 if part.dtype == torch.bool else torch.promote_types(part.dtype, torch.float32)
        return part.sum(dtype=dtype)
    result: torch.Tensor = part.count_nonzero() if kind == "count" else getattr(part, kind)()
    return result.double()


def _join(reduction: Reduction, table: torch.Tensor) -> torch.Tensor:
    if reduction.kind == "norm":
        return torch.linalg.vector_norm(table, reduction.order, dim=0)  # type: ignore[no-any-return]
    if reduction.kind in ("max", "any"):
        return table.amax(0)
    return table.amin(0) if reduction.kind in ("min", "all") else table.sum(0)


def dtype_of(reduction: Reduction, dtype: torch.dtype) -> torch.dtype:
    """Of the result, from that of the tensor."""
    if reduction.kind in ("any", "all"):
        return torch.uint8 if dtype == torch.uint8 else torch.bool
    return torch.int64 if reduction.kind == "count" or dtype == torch.bool else dtype


def derivative(reduction: Reduction, part: torch.Tensor, result: torch.Tensor, numel: int) -> torch.Tensor:
    """Of a sum, mean or norm, by the elements in `part`."""
    if reduction.kind != "norm":
        return torch.full_like(part, 1 / numel if reduction.kind == "mean" else 1)
    slope = part.sign() * (part.abs() / result).pow(reduction.order - 1)
    return slope.masked_fill(result == 0, 0)


def has_derivative(reduction: Reduction) -> bool:
    return reduction.kind in ("sum", "mean") or (reduction.kind == "norm" and 1 <= reduction.order < math.inf)
