"""A rank's part of a tensor as torch's `ShardedTensor`, which knows only boxes. A range needs up to 2N - 1 of them."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch
from torch.distributed._shard.metadata import ShardMetadata
from torch.distributed._shard.sharded_tensor.api import ShardedTensor as ShardedTensor
from torch.distributed._shard.sharded_tensor.metadata import ShardedTensorMetadata, TensorProperties
from torch.distributed._shard.sharded_tensor.shard import Shard
from torch.distributed._shard.sharding_spec.api import EnumerableShardingSpec

from anyshard.errors import ShardingError
from anyshard.ranks.topology import Team
from anyshard.slicing import Slicing, within
from anyshard.state import ShardedParam
from anyshard.tensors.dispatch import gathered_if_dtensor
from anyshard.tensors.storage import Split
from anyshard.versions.subclasses import as_dtensor, is_dtensor

#: The offsets, and the sizes.
Box = tuple[list[int], list[int]]


def boxes_of(shape: Sequence[int], start: int, stop: int) -> Iterator[Box]:
    """In the order of the elements."""
    row = math.prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        if not within and (rows := (stop - start) // row):
            yield [index, *[0] * len(shape[1:])], [rows, *shape[1:]]
            start += rows * row
        else:
            end = min(row, within + stop - start)
            yield from (([index, *offsets], [1, *sizes]) for offsets, sizes in boxes_of(shape[1:], within, end))
            start += end - within


def _boxes_in_slice(slicing: Slicing, start: int, stop: int) -> Iterator[Box]:
    index = bisect.bisect_right(slicing.starts, start) - 1
    for offsets, sizes in boxes_of(
        slicing.shape_of(index), start - slicing.starts[index], stop - slicing.starts[index]
    ):
        runs = [within(each, at, at + size) for each, at, size in zip(slicing.slices[index], offsets, sizes)]
        # A box's elements must lie together in the part, so one that has a gap goes row by row up to there.
        gap = max((dim for dim, each in enumerate(runs) if len(each) > 1), default=0)
        rows = [[(at, at + 1) for low, high in each for at in range(low, high)] for each in runs[:gap]]
        for box in itertools.product(*rows, *runs[gap:]):
            yield [low for low, _ in box], [high - low for low, high in box]


def _boxes_by_rank(split: Split, shape: Sequence[int]) -> Iterator[tuple[int, list[int], list[int]]]:
    """The ranks are the job's."""
    for rank, start, stop in split.spans:
        boxes = boxes_of(shape, start, stop) if split.order is None else _boxes_in_slice(split.order, start, stop)
        yield from ((split.team.ranks[rank], *box) for box in boxes)


def in_boxes(part: torch.Tensor, shape: torch.Size, split: Split) -> Any:
    """It shares the memory of `part`."""
    everyones, own, rest = [], [], part.detach().view(-1)
    for rank, offsets, sizes in _boxes_by_rank(split, shape):
        everyones.append(ShardMetadata(offsets, sizes, f"rank:{rank}/{part.device}"))
        if rank == split.team.ranks[split.team.rank]:
            own.append(Shard(rest[: math.prod(sizes)].view(sizes), everyones[-1]))
            rest = rest[math.prod(sizes) :]
    return _assembled(own, everyones, shape, part.dtype, group=None, are_rows=False)


def _assembled(
    own: list[Shard], everyones: list[ShardMetadata], shape: torch.Size, dtype: torch.dtype, group: Any, are_rows: bool
) -> Any:
    properties = TensorProperties(dtype, pin_memory=any(shard.tensor.is_pinned() for shard in own))
    spec = None if are_rows else EnumerableShardingSpec(everyones)  # torch recognises its own cut
    tensor = ShardedTensor._init_from_local_shards_and_global_metadata(
        own, ShardedTensorMetadata(everyones, shape, properties), sharding_spec=spec
    )
    if group is not None:  # only now, since old releases would count the boxes' ranks within it
        tensor._process_group = group
    return tensor


def in_rows(param: ShardedParam, whole: torch.Tensor, mesh: Any) -> Any:
    """A copy of this rank's rows, as FSDP1 gives them: torch's helpers take that cut for granted.

    It is a `DTensor` if there is a `mesh`, and plain unless `param` is split.
    """
    whole, team = whole.detach(), param.topology.shard
    if not param.is_split or not param.slot.numel:
        return whole.clone()
    count = math.ceil(len(whole) / team.size)
    rows = whole[team.rank * count :][:count].clone()
    if mesh is not None:
        return as_dtensor(rows, mesh, whole.shape)
    everyones = [
        ShardMetadata(
            [start, *[0] * (whole.dim() - 1)], list(whole[start:][:count].shape), f"rank:{rank}/{rows.device}"
        )
        for rank, start in zip(team.ranks, range(0, len(whole), count))
    ]
    own = [Shard(rows, everyones[team.rank])] if len(rows) else []
    return _assembled(own, everyones, whole.shape, whole.dtype, team.group, are_rows=True)


def on_cpu(tensor: Any, copy: Callable[[torch.Tensor], torch.Tensor] = torch.Tensor.cpu) -> Any:
    def moved(box: ShardMetadata) -> ShardMetadata:
        return ShardMetadata(box.shard_offsets, box.shard_sizes, f"rank:{box.placement.rank()}/cpu")  # type: ignore[union-attr]

    own = [Shard(copy(shard.tensor), moved(shard.metadata)) for shard in tensor.local_shards()]
    everyones = [*map(moved, tensor.metadata().shards_metadata)]
    are_rows = not isinstance(tensor.sharding_spec(), EnumerableShardingSpec)
    return _assembled(own, everyones, tensor.size(), tensor.dtype, tensor._process_group, are_rows)


def is_spread(value: object) -> bool:
    """Whether it is one of torch's two kinds of tensor of which a rank has a part."""
    return isinstance(value, ShardedTensor) or is_dtensor(value)


def own_elements(param: ShardedParam, value: Any) -> torch.Tensor:
    """This rank's range of a tensor with the parameter's shape. One that is spread otherwise needs all ranks."""
    if not isinstance(value, ShardedTensor):
        return param.cut(gathered_if_dtensor(value).detach())
    ours = list(_boxes_by_rank(param.split, param.shape)) if param.is_split else []
    boxes: Any = value.metadata().shards_metadata
    if ours != [(box.placement.rank(), box.shard_offsets, box.shard_sizes) for box in boxes]:
        return param.cut(gathered(value, param.topology.device))
    parts = [shard.tensor.view(-1) for shard in value.local_shards()]
    return torch.cat(parts) if parts else param.shard.new_empty(0, dtype=value.dtype)


def _within(whole: torch.Tensor, box: ShardMetadata) -> torch.Tensor:
    return whole[tuple(slice(at, at + size) for at, size in zip(box.shard_offsets, box.shard_sizes))]


def filled(tensor: Any, whole: torch.Tensor) -> Any:
    for shard in tensor.local_shards():
        shard.tensor.copy_(_within(whole, shard.metadata))
    return tensor


def gathered(tensor: Any, device: torch.device) -> torch.Tensor:
    """On all ranks of the tensor's process group."""
    team, whole = Team.of(tensor._process_group), torch.zeros(tensor.size(), dtype=tensor.dtype, device=device)
    owners = {box.placement.rank() for box in tensor.metadata().shards_metadata}
    for shard in tensor.local_shards():
        _within(whole, shard.metadata).copy_(shard.tensor)
    count = torch.tensor(sum(shard.tensor.numel() for shard in tensor.local_shards()), device=device)
    if team.all_reduce(count) != whole.numel():
        raise ShardingError(
            f"A ShardedTensor of ranks {sorted(owners)} has copies on other ranks, and is not split as this model is. "
            "Save and load it with torch.distributed.checkpoint."
        )
    team.all_reduce(whole.view(-1).view(torch.uint8))  # each byte is zero on all ranks but one
    return whole
