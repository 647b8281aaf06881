"""Which elements of which parameter a rank holds under the real FSDP1, FSDP2 and fairscale."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.versions.release import TORCH

DTENSOR_HOME = "torch.distributed.tensor" if TORCH >= (2, 5) else "torch.distributed._tensor"


class FlatRange(NamedTuple):
    """`holder[offset:][:length]` is the flattened parameter from its element `start` on."""

    holder: torch.Tensor
    module: nn.Module
    name: str
    numel: int
    start: int
    offset: int
    length: int


def _ranges(holder: torch.Tensor, members: list[Any], first: int, length: int) -> Iterator[FlatRange]:
    """The rank has `length` elements from `first` on. A member is a module or None, a name and a size."""
    position = 0
    for module, name, numel in members:
        start, stop = (min(max(each - position, 0), numel) for each in (first, first + length))
        if module is not None:
            yield FlatRange(holder, module, name, numel, start, max(position - first, 0), stop - start)
        position += numel


def flat_ranges(wrapper: nn.Module) -> Iterator[FlatRange]:
    """Nothing, unless that is a real wrapper of FSDP1 or fairscale."""
    fields = vars(wrapper)
    for handle in fields.get("_handles") or [fields.get("_handle")]:  # a list up to torch 2.0
        if hasattr(handle, "uses_sharded_strategy"):
            yield from _of_fsdp1(handle, fields["rank"])
    if "_num_flatten_params" in fields:
        for holder in fields["params"]:
            yield from _of_fairscale(wrapper, holder, fields["rank"])


def _of_fsdp1(handle: Any, rank: int) -> Iterator[FlatRange]:
    flat = handle.flat_param
    infos, sizes = iter(flat._param_infos), getattr(flat, "_numels_with_padding", flat._numels)
    members: list[Any] = []
    for numel, is_padding in zip(sizes, getattr(flat, "_is_padding_mask", [False] * len(sizes))):
        info = None if is_padding else next(infos)
        members.append((None, "", numel) if info is None else (info.module, info.param_name, numel))
    length = getattr(flat, "_local_shard", flat).numel()  # a wrapper that has never run has none
    ranges = list(_ranges(flat, members, rank * length if handle.uses_sharded_strategy else 0, length))
    yield from ranges
    for each, original in zip(ranges, getattr(flat, "_params", None) or ()):  # with `use_orig_params`
        yield each._replace(holder=original, offset=0)


def _of_fairscale(wrapper: nn.Module, holder: Any, rank: int) -> Iterator[FlatRange]:
    if hasattr(holder, "_param_infos"):
        members = [(module, name, numel) for (_, module, name), numel in zip(holder._param_infos, holder._param_numels)]
    else:
        places = ((module, name) for module in wrapper.modules() for name in module._parameters)
        module, name = next((module, name) for module, name in places if module._parameters[name] is holder)
        members = [(module, name, holder._orig_size.numel())]
    return _ranges(holder, members, rank * holder.numel() if holder._is_sharded else 0, holder.numel())


def is_real_dtensor(tensor: torch.Tensor) -> bool:
    return issubclass(type(tensor), getattr(sys.modules.get(DTENSOR_HOME), "DTensor", ()))


def rows_of(tensor: Any) -> tuple[int, torch.Tensor]:
    """Where a rank's part of a `DTensor` starts, and that part. One that is split in another way is gathered."""
    split = [axis for axis, placement in enumerate(tensor.placements) if not placement.is_replicate()]
    if not split:
        return 0, tensor.to_local()
    if len(split) > 1 or not tensor.placements[split[0]].is_shard(0):
        return 0, tensor.full_tensor()
    mesh, rows = tensor.device_mesh, tensor.shape[0]
    first = min(math.ceil(rows / mesh.size(split[0])) * mesh.get_local_rank(split[0]), rows)
    return first * math.prod(tensor.shape[1:]), tensor.to_local()
