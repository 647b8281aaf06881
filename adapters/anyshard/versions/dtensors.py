"""What we need of `DTensor`'s inner workings."""

from __future__ import annotations

import copy
import functools
from collections.abc import Collection, Sequence
from typing import Any

import torch

from anyshard.versions import fsdp2
from anyshard.versions.release import TORCH, private

#: Before, a `DTensor` is made from other arguments than a spec.
CAN_BUILD = TORCH >= (2, 4)


def spec_in(spec: Any, dtype: torch.dtype) -> Any:
    """The same layout, of a contiguous tensor in that dtype."""
    spec, meta = copy.copy(spec), spec.tensor_meta
    spec.tensor_meta = meta._replace(stride=torch.empty(meta.shape, device="meta").stride(), dtype=dtype)
    return spec


@functools.cache
def dtensor_class() -> Any:
    return fsdp2.dtensors().DTensor


def build(local: torch.Tensor, spec: Any) -> Any:
    """Over that very tensor, and in no graph."""
    cls = dtensor_class()
    return cls.__new__(cls, local, spec, requires_grad=False)  # its `__init__` does nothing, and takes longer


def cut_of(placement: Any) -> tuple[int, int] | None:
    """The dimension that it cuts, and into how many packed weights it parts that first. None if it cuts none."""
    if not hasattr(placement, "dim"):
        return None
    return placement.dim, int(getattr(placement, "split_factor", 1))


def arrived(local: Any) -> torch.Tensor:
    """A functional collective gives a wrapper, which waits when it is used."""
    return local.trigger_wait() if hasattr(local, "trigger_wait") else local  # type: ignore[no-any-return]


def strided_shard(dim: int, count: int) -> Any:
    """FSDP2's placement along a dimension that tensor parallelism has cut into `count` parts before it."""
    if TORCH < (2, 5):
        return fsdp2.dtensors().Shard(dim)
    return private(fsdp2.dtensors(), "placement_types._StridedShard")(dim, split_factor=count)


def joined(first: Any, second: Any) -> Any:
    """One mesh with the axes of both."""
    if hasattr(first, "_concatenate"):
        return first._concatenate([first, second])
    find_root = private(
        "torch.distributed.device_mesh", "_mesh_resources.get_root_mesh", "_mesh_resources.get_parent_mesh"
    )
    return find_root(first)[first.mesh_dim_names + second.mesh_dim_names]


def conversions() -> tuple[Any, Any]:
    """The autograd functions that make a plain tensor of a `DTensor`, and the other way."""
    module = dtensor_class().to_local.__module__
    return private(module, "_ToTorchTensor"), private(module, "_FromTorchTensor")


def redistribution() -> Any:
    """The module that makes the collectives of `DTensor`s."""
    return private(dtensor_class().to_local.__module__.rpartition(".")[0], "_redistribute")


def gradient_placements(placements: Sequence[Any], partial: Collection[int]) -> tuple[Any, ...]:
    """torch's default for a local tensor's gradient, but a partial sum along those axes."""
    api = fsdp2.dtensors()
    usual = [api.Replicate() if each.is_partial() else each for each in placements]
    return tuple(api.Partial() if axis in partial else each for axis, each in enumerate(usual))


def is_partial_sum(placement: Any) -> bool:
    return bool(placement.is_partial() and placement.reduce_op == "sum")
