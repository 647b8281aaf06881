"""One rank's share of a state dict, as fairscale's shard files have it."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch.nn.modules.module import _IncompatibleKeys

from anyshard.checkpoint.live import buffers_of, params_of, stateful_modules
from anyshard.dropin.wraps import Wrap
from anyshard.errors import ShardingError, some_of
from anyshard.formats.foreign.fairscale_shards import backings
from anyshard.formats.hints import dotted
from anyshard.state import ShardedParam, ShardedState, param_of, without_inner_models

_LOAD = "load_local_state_dict()"


def state_dict(sharded: ShardedState, prefix: str, device: Any) -> dict[str, Any]:
    """Laid out like fairscale's with `flatten_parameters=False`, except that the shards are not padded."""
    sharded.settle()
    state: dict[str, Any] = {}
    for param in params_of(sharded):
        state.update(dict.fromkeys(param.slot.names, param.shard.to(device, copy=True)))
    for name, buffer in buffers_of(sharded).items():
        state[name] = buffer.to(device, sharded.buffer_dtypes.get(name, buffer.dtype), copy=True)
    state.update({key: module.get_extra_state() for key, module in stateful_modules(sharded).items()})
    return collections.OrderedDict((prefix + key, value) for key, value in state.items())


def metadata(sharded: ShardedState) -> dict[str, Any]:
    def describe(param: ShardedParam) -> dict[str, Any]:
        # What an earlier rank holds too counts as padding, so that fairscale's own tools can join the shards.
        is_copy = not param.is_first_copy
        sizes = {"shapes": [param.shape], "numels": [param.slot.numel]}
        return {"names": [param.name], **sizes, "padding": param.shard.numel() if is_copy else 0}

    unit = {
        "fsdp_path": "",
        "params": {param.name: describe(param) for param in params_of(sharded)},
        "no_broadcast_optim_state": False,
        "shared_param_info": [(param.name, alias) for param in params_of(sharded) for alias in param.slot.names[1:]],
    }
    return {"param_metadata": [unit], "unpadded": True, "buffer_names": list(buffers_of(sharded))}


def consolidate(
    shard_weights: Sequence[Mapping[str, Any]],
    shard_metadata: Sequence[Mapping[str, Any]],
    with_module_buffers: bool = True,
    strict: bool = True,
) -> dict[str, torch.Tensor]:
    """The whole state dict, from every rank's local one and its metadata. It needs no process group."""
    if not shard_weights or len(shard_weights) != len(shard_metadata):
        raise ShardingError("consolidate_shard_weights needs each rank's weights and its metadata, in rank order.")
    first, whole = shard_weights[0], {}
    for described in zip(*map(backings, shard_metadata)):
        key, shapes, _ = described[0]
        if key not in first and not strict:
            continue
        sizes = [math.prod(shape) for shape in shapes.values()]
        parts = [shard[key].reshape(-1) for shard in shard_weights if key in shard]
        if parts and all(part.numel() == sum(sizes) for part in parts):  # every rank saved all of it
            flat = parts[0]
        else:
            unpadded = [part[: len(part) - padding] for part, (_, _, padding) in zip(parts, described)]
            flat = torch.cat(unpadded) if parts else torch.empty(0)
        if len(flat) != sum(sizes):
            raise ShardingError(f"The shards have {len(flat)} of {sum(sizes)} elements of {key!r}. Pass every rank's.")
        whole.update({name: part.view(shapes[name]) for name, part in zip(shapes, flat.split(sizes))})
    for unit in shard_metadata[0]["param_metadata"]:
        for pair in unit["shared_param_info"]:
            source, alias = (dotted(unit["fsdp_path"], name) for name in pair)
            whole.update({alias: whole[source]} if source in whole else {})
    # Without flattening, fairscale's metadata omits ties. The two names share their memory.
    places = {first[name].data_ptr(): name for name in whole if name in first and first[name].numel()}
    for key, value in first.items():
        if key not in whole and torch.is_tensor(value) and value.data_ptr() in places:
            whole[key] = whole[places[value.data_ptr()]]
    buffers = shard_metadata[0]["buffer_names"] if with_module_buffers else ()
    return whole | {name: first[name] for name in buffers if name in first}


def load(wrap: Wrap, state: Mapping[str, Any], strict: bool) -> _IncompatibleKeys:
    """The wraps on other ranks load their parts by themselves."""
    sharded = wrap.sharding().sharded
    prefixes = sharded.inner_prefixes()
    apart = {prefixes[each.sharding().sharded]: each for each in wrap.apart()}
    with without_inner_models(sharded.root):
        own = {key: value for key, value in state.items() if not key.startswith(tuple(apart))}
        keys = _load_own(sharded, wrap.family(), own, strict)
    for prefix, inner in apart.items():
        theirs = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        for names, more in zip(keys, load(inner, theirs, strict)):
            names += [prefix + name for name in more]
    return keys


def _load_own(
    sharded: ShardedState, units: Sequence[Wrap], state: Mapping[str, Any], strict: bool
) -> _IncompatibleKeys:
    roll_call = sharded.topology.roll_call
    sharded.settle()
    holders = {name: [param] for param in sharded.params for name in param.slot.names}
    for unit in units:
        if parameters := unit.parameters():
            holders[dotted(unit.name, "flat_param_0")] = [param_of(parameter) for parameter in parameters]
    buffers, stateful = buffers_of(sharded), stateful_modules(sharded)
    sizes = roll_call.exchange(_LOAD, {key: state[key].numel() for key in holders if key in state})
    keys = list(sizes[0])
    loaded = {param for key in keys for param in holders[key]}
    missing = [param.name for param in sharded.params if param not in loaded]
    missing += [key for key in (*buffers, *stateful) if key not in state]
    unexpected = [key for key in state if key not in holders and key not in buffers and key not in stateful]
    with roll_call.sharing_errors(_LOAD):
        if any(list(each) != keys for each in sizes):
            raise _misfit("The ranks were given different keys.")
        if strict and (missing or unexpected):
            raise _misfit(f"It lacks [{some_of(missing)}] and has no place for [{some_of(unexpected)}].")
        for key in keys:
            _check_sizes(key, holders[key], [each[key] for each in sizes])
        for key in buffers.keys() & state.keys():
            if state[key].shape != buffers[key].shape:
                raise _misfit(f"Its {key!r} has shape {tuple(state[key].shape)}.")
    staged = [
        pair for key in keys for pair in _ranges(sharded, holders[key], state[key], [each[key] for each in sizes])
    ]
    ranges = dict(staged)
    with roll_call.sharing_errors(_LOAD):
        for param, values in staged:
            if values is not ranges[param] and not torch.equal(values, ranges[param]):
                raise ShardingError(
                    f"The model ties {some_of(param.slot.names)}, but fairscale trained them apart in separate wraps. "
                    "Build the model without that tie."
                )
    with sharded.writing_shards(_LOAD), torch.no_grad():
        for param, values in ranges.items():
            param.local.view(-1).copy_(values)
        for key in buffers.keys() & state.keys():
            buffers[key].copy_(state[key])
    for key in stateful.keys() & state.keys():
        stateful[key].set_extra_state(state[key])
    return _IncompatibleKeys(missing, unexpected)


def _misfit(problem: str) -> ShardingError:
    return ShardingError(
        f"This local state dict does not fit. {problem} It needs the model, wraps and rank count that saved it; "
        "model.load(path) reads shard files with any wraps and rank count."
    )


def _are_our_shards(params: Sequence[ShardedParam], sizes: list[int]) -> bool:
    spans = (params[0].layout.span(params[0].slot, rank) for rank in range(len(sizes)))
    return len(params) == 1 and sizes == [stop - start for start, stop in spans]


def _check_sizes(key: str, params: Sequence[ShardedParam], sizes: list[int]) -> None:
    """The ranks' tensors, end to end, are some whole copies, or one copy with fairscale's padding."""
    total = sum(param.slot.numel for param in params)
    is_padded = set(sizes) == {math.ceil(total / len(sizes))}
    if not (is_padded or sum(sizes) == total or set(sizes) == {total} or _are_our_shards(params, sizes)):
        raise _misfit(f"The ranks have {sizes} elements of {key!r}, and the model has {total}.")


def _ranges(
    sharded: ShardedState, params: Sequence[ShardedParam], mine: torch.Tensor, sizes: list[int]
) -> Iterator[tuple[ShardedParam, torch.Tensor]]:
    """Each weight's range for this rank. One tensor of the state dict is whole at a time."""
    team, first = sharded.topology.everyone, params[0]
    if first.is_split and _are_our_shards(params, sizes):
        yield first, mine.reshape(-1).to("cpu", first.shard.dtype)
        return
    joined = torch.empty(sum(sizes), dtype=mine.dtype, device=sharded.topology.device)
    for rank, part in enumerate(joined.split(sizes)):
        if rank == team.rank:
            part.copy_(mine.detach().reshape(-1))
        team.broadcast(part, rank, sharded.topology.device)
    offset = 0
    for param in params:
        yield param, joined[offset + param.start : offset + param.stop].to("cpu", param.shard.dtype, copy=True)
        offset += param.slot.numel
