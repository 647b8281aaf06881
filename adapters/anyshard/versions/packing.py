"""Around the backends' collectives. They copy a unit's gradients into one buffer, and ours arrive as one already."""

from __future__ import annotations

import functools
from typing import Any

import torch
import torch.distributed as dist

from anyshard.patching import Overlay, Swaps, rebind


def _pass_gradient(pack: Any, gradients: list[torch.Tensor], buffer: torch.Tensor, world_size: int) -> None:
    if len(gradients) == 1 and gradients[0].shape == buffer.shape:
        buffer.data = gradients[0].to(buffer.dtype)
    else:
        pack(gradients, buffer, world_size)


@functools.cache
def for_fsdp2(package: str) -> Swaps:
    found = rebind((package,), foreach_reduce_scatter_copy_in=None)
    return Swaps(
        [(module, name, functools.partial(_pass_gradient, getattr(module, name))) for module, name, _ in found]
    )


def _join_chunks(chunks: list[torch.Tensor]) -> torch.Tensor:
    whole = chunks[0]._base
    is_all_of_it = whole is not None and all(chunk._base is whole for chunk in chunks)
    return whole if whole is not None and is_all_of_it and sum(map(len, chunks)) == len(whole) else torch.cat(chunks)


@functools.cache
def for_fairscale() -> Swaps:
    """It also zeroes the output, which the collective overwrites."""
    lean = Overlay(torch, cat=_join_chunks, zeros_like=torch.empty_like)
    return Swaps(rebind(("fairscale.internal.reduce_scatter_bucketer",), torch=lean))


@functools.cache
def collectives_for_fairscale() -> Swaps:
    """It calls them by private names, of which torch warns."""

    def newest(*names: str) -> Any:
        return next(getattr(dist, name) for name in names if hasattr(dist, name))

    current = Overlay(
        dist,
        _all_gather_base=newest("all_gather_single", "all_gather_into_tensor"),
        _reduce_scatter_base=newest("reduce_scatter_single", "reduce_scatter_tensor"),
    )
    users = ("fairscale.nn.data_parallel.fully_sharded_data_parallel", "fairscale.internal.reduce_scatter_bucketer")
    return Swaps(rebind(users, dist=current))
