"""Sums, norms and extremes of whole tensors: each rank reduces its part, and one small collective joins the results."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.tensors.storage import GlobalStorage
from anyshard.versions import optim
from anyshard.versions.autograd import outside_autograd

_NORM_ORDER = {"norm": "p", "linalg_vector_norm": "ord", "linalg_norm": "ord", "_foreach_norm": "ord"}
_KINDS = {"sum": "sum", "mean": "mean", "max": "max", "amax": "max", "min": "min", "amin": "min", "any": "any"}
_KINDS |= {"all": "all", "count_nonzero": "count"}
NAMES = frozenset((*_NORM_ORDER, *_KINDS))
_OF_NOTHING = {"max": -math.inf, "min": math.inf, "all": 1.0}


class Reduction(NamedTuple):
    kind: str
    order: float = 0.0


def parse(name: str, rest: Sequence[Any], kwargs: Mapping[str, Any], dtype: torch.dtype) -> Reduction | None:
    """`rest` are the arguments after the tensor. None for any form that keeps a dimension, or that we do not know."""
    options = {key: value for key, value in kwargs.items() if value is not None and value is not False}
    if name in _NORM_ORDER:
        order = rest[0] if rest else options.pop(_NORM_ORDER[name], None)
        is_matrix_norm = name == "linalg_norm" and order is not None
        order = 2 if order is None or order == "fro" else order
        fits = isinstance(order, (int, float)) and order > 0 and dtype.is_floating_point and not is_matrix_norm
        return Reduction("norm", float(order)) if fits and len(rest) < 2 and not options else None
    kind = _KINDS[name]
    fits = kind in ("any", "all", "count") or dtype.is_floating_point or (dtype == torch.bool and kind == "sum")
    return Reduction(kind) if fits and not rest and not options else None


def reduce(reduction: Reduction, storages: Sequence[GlobalStorage], call: str) -> tuple[list[torch.Tensor], bool]:
    """The storages have one dtype, device and shard group. Also returns whether all ranks took part.

    Either way the bits are the same, so that ranks cannot drift apart.
    """
    synchronizer, topology = storages[0].synchronizer, storages[0].split.topology
    is_together = synchronizer.try_meeting(call, storages, reduction)
    with outside_autograd():
        if is_together:
            table = torch.zeros(topology.shard.size, len(storages), dtype=torch.float64, device=topology.device)
            table[topology.shard.rank] = _of_parts(reduction, [storage.part for storage in storages])
            table = topology.shard.all_reduce(table).to(storages[0].device)
        else:
            table = torch.stack([_alone(reduction, storage) for storage in storages], 1)
        totals = _join(reduction, table)
        if reduction.kind == "mean":
            totals = totals / storages[0].split.numel
        return list(totals.to(_dtype(reduction, storages[0])).unbind()), is_together


def _alone(reduction: Reduction, storage: GlobalStorage) -> torch.Tensor:
    whole = storage.synchronizer.read_alone(storage)
    parts = [whole[:0]] * storage.split.topology.shard.size
    for rank, start, stop in storage.split.spans:
        parts[rank] = whole[start:stop]
    return _of_parts(reduction, parts)


def _of_parts(reduction: Reduction, parts: Sequence[torch.Tensor]) -> torch.Tensor:
    kind, filled = reduction.kind, [part for part in parts if part.numel()]
    found = iter(optim.norms(filled, reduction.order) if kind == "norm" else [_of_part(kind, part) for part in filled])
    nothing = torch.full((), _OF_NOTHING.get(kind, 0.0), device=parts[0].device)
    return torch.stack([next(found) if part.numel() else nothing for part in parts]).double()


def _of_part(kind: str, part: torch.Tensor) -> torch.Tensor:
    if kind in ("sum", "mean"):
        return part.sum(
            dtype=torch.float64 if part.dtype == torch.bool else torch.promote_types(part.dtype, torch.float32)
        )
    return (part.count_nonzero() if kind == "count" else getattr(part, kind)()).double()  # type: ignore[no-any-return]


def _join(reduction: Reduction, table: torch.Tensor) -> torch.Tensor:
    if reduction.kind == "norm":
        return torch.linalg.vector_norm(table, reduction.order, dim=0)  # type: ignore[no-any-return]
    if reduction.kind in ("max", "any"):
        return table.amax(0)
    return table.amin(0) if reduction.kind in ("min", "all") else table.sum(0)


def _dtype(reduction: Reduction, storage: GlobalStorage) -> torch.dtype:
    if reduction.kind in ("any", "all"):
        return torch.uint8 if storage.dtype == torch.uint8 else torch.bool
    return torch.int64 if reduction.kind == "count" or storage.dtype == torch.bool else storage.dtype


def derivative(reduction: Reduction, part: torch.Tensor, result: torch.Tensor, numel: int) -> torch.Tensor:
    """Of a sum, mean or norm, by the elements in `part`."""
    if reduction.kind != "norm":
        return torch.full_like(part, 1 / numel if reduction.kind == "mean" else 1)
    slope = part.sign() * (part.abs() / result).pow(reduction.order - 1)
    return slope.masked_fill(result == 0, 0)


def has_derivative(reduction: Reduction) -> bool:
    return reduction.kind in ("sum", "mean") or (reduction.kind == "norm" and 1 <= reduction.order < math.inf)
