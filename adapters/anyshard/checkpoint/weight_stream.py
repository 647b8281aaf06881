"""Whole weights, one bucket at a time, as an inference engine takes them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch

from anyshard.checkpoint.live import buffers_of, ignored_of
from anyshard.errors import ShardingError
from anyshard.plan import packed
from anyshard.plan.build import is_castable
from anyshard.plan.layout import item_size
from anyshard.plan.names import plain_name
from anyshard.state import FlatGroup, ShardedParam, ShardedState, packed_modules, param_behind, separate_copy
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.subclasses import as_plain_tensors, read_data

CALL = "stream_weights()"
_Wholes = list[tuple[ShardedParam, torch.Tensor]]


def stream_weights(sharded: ShardedState, dtype: torch.dtype | None, limit: int) -> Iterator[tuple[str, torch.Tensor]]:
    sharded.refuse_while_summoned(CALL)
    sharded.settle()
    if sharded.inner:
        raise ShardingError(f"{CALL} cannot give each rank the weights of the other inner models. Use state_dict().")
    device, modules = sharded.topology.device, list(packed_modules(sharded.root, with_ignored=True))
    named, shells = set(sharded.params), dict[object, tuple[str, torch.Tensor]]()
    for prefix, module in modules:
        for name, weight in packed.packed_in(module).items():
            shells.setdefault(param_behind(packed.stored_tensor(weight)) or id(weight), (prefix + name, weight))
    for bucket in _buckets(sharded.groups, dtype, limit):
        # Any code may have run since the last bucket, and a rank may have left its loop.
        sharded.require_all(CALL)
        if sharded.synchronizer is None:
            sharded.topology.roll_call.barrier(CALL)
        for param, whole in _gather_one(bucket, dtype) if isinstance(bucket, ShardedParam) else _gather(bucket, dtype):
            if param in named:
                yield plain_name(param.name), whole
            elif param in shells:
                name, weight = shells.pop(param)
                yield plain_name(name), separate_copy(weight, whole)
            del whole
    for name, weight in shells.values():  # which every rank has whole
        yield plain_name(name), _copy_of_whole(weight, device)
    for prefix, module in modules:
        for name, tensor in packed.further_state(module).items():
            yield plain_name(prefix + name), tensor.to(device, copy=True)
    for name, tensor in (buffers_of(sharded) | ignored_of(sharded)).items():
        wanted = dtype if dtype is not None and is_castable(tensor.dtype) else tensor.dtype
        yield plain_name(name), tensor.detach().to(device, wanted, copy=True)


def _copy_of_whole(weight: torch.Tensor, device: torch.device) -> torch.Tensor:
    payload = packed.find_payload(weight)
    if payload is None:  # only its library could copy it
        return weight
    with as_plain_tensors():
        plain = read_data(payload.value).to(device, copy=True)
    return separate_copy(weight, plain)


def _sent_dtype(param: ShardedParam, dtype: torch.dtype | None) -> torch.dtype:
    is_cast = is_castable(param.shard.dtype) and param.slot.packs is None
    return dtype if dtype is not None and is_cast else param.shard.dtype


def _buckets(
    groups: Sequence[FlatGroup], dtype: torch.dtype | None, limit: int
) -> Iterator[list[FlatGroup] | ShardedParam]:
    """Runs of flat parameters. One that is too large, or is not plainly sharded, goes weight by weight."""
    run, filled = list[FlatGroup](), 0
    for group in groups:
        size = group.layout.length * item_size(_sent_dtype(group.params[0], dtype))
        if size > limit or group.layout.shard_size == 1 or group.layout.slice_indices:
            yield from group.params
            continue
        if filled + size > limit:
            yield run
            run, filled = [], 0
        run.append(group)
        filled += size
    if run:
        yield run


def _gather_one(param: ShardedParam, dtype: torch.dtype | None) -> _Wholes:
    with outside_autograd():
        return [(param, param.gather(param.shard.to(_sent_dtype(param, dtype))))]


def _gather(groups: list[FlatGroup], dtype: torch.dtype | None) -> Iterator[tuple[ShardedParam, torch.Tensor]]:
    """With one all-gather."""
    topology = groups[0].params[0].topology
    with outside_autograd():
        parts = [_own_range(group, _sent_dtype(group.params[0], dtype), topology.device) for group in groups]
        sizes = [len(part) for part in parts]
        rows = topology.shard.all_gather(torch.cat(parts)).view(topology.shard.size, -1)
        del parts
    for group, columns in zip(groups, rows.split(sizes, dim=1)):
        with outside_autograd():
            flat = (
                columns.clone(memory_format=torch.contiguous_format).view(-1).view(_sent_dtype(group.params[0], dtype))
            )
        for param in group.params:
            yield param, flat.narrow(0, param.slot.offset, param.slot.numel).view(param.shape)
        del flat


def _own_range(group: FlatGroup, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """As bytes. It is put together from the shards, which may have left the backend's memory."""
    part = torch.zeros(group.layout.range_length, dtype=dtype, device=device)
    for param in group.params:
        part[param.start_in_flat_shard :][: param.stop - param.start] = param.shard
    return part.view(torch.uint8)
