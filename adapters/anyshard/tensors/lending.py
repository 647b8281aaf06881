"""Global tensors that stay in their places while the model runs, as the payloads of packed weights do.

Their libraries keep them, and views of them, wherever they like: in a layer's state, or in autograd's context. So they
never get the gathered memory itself. It is lent for the length of one operation, and a view of it is global again.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from anyshard.patching import Function
from anyshard.tensors.tensor import Args, GlobalTensor, GlobalView, Kwargs, make, replaced
from anyshard.tensors.views import window_of
from anyshard.versions.storages import storage_id


def borrow(tensors: list[GlobalTensor]) -> dict[int, torch.Tensor]:
    """By `id`: the flat, gathered value behind each that has one now."""
    cells = ((id(tensor), tensor._anyshard_view.cell) for tensor in tensors)
    return {key: flat for key, cell in cells if cell.lend is not None and (flat := cell.lend()) is not None}


def run(function: Function, args: Args, kwargs: Kwargs, flats: dict[int, torch.Tensor]) -> Any:
    given: list[tuple[GlobalTensor, torch.Tensor, torch.Tensor]] = []

    def as_plain(tensor: GlobalTensor) -> torch.Tensor:
        flat = flats.get(id(tensor))
        if flat is None:
            return tensor
        given.append((tensor, tensor._as_own_class(tensor._anyshard_view.of(flat)), flat))
        return given[-1][1]

    plain_args, plain_kwargs = replaced((tuple(args), dict(kwargs)), as_plain)
    return replaced(function(*plain_args, **plain_kwargs), functools.partial(_as_result, given), torch.Tensor)


def _as_result(given: list[tuple[GlobalTensor, torch.Tensor, torch.Tensor]], result: torch.Tensor) -> torch.Tensor:
    """A view that no window can describe stays plain, and keeps the buffer for as long as it lives."""
    for tensor, plain, _ in given:
        if result is plain:
            return tensor
    if type(result) is not torch.Tensor or result.requires_grad or result.layout != torch.strided:
        return result
    for tensor, _, flat in given:
        if result.dtype != flat.dtype or storage_id(result) != storage_id(flat):
            continue
        if 0 <= result.storage_offset() - flat.storage_offset() < flat.numel():
            view = tensor._anyshard_view
            return make(GlobalView(view.cell, result.shape, window_of(result, flat), view.base))
    return result
