"""Turns a plain module into a sharded one. `prepare` checks and changes nothing; `shard` then cannot be refused."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import nn

from anyshard.backends import features, registry
from anyshard.backends.protocol import Backend, Holder, HolderSpec
from anyshard.backends.rehearsal import rehearse
from anyshard.backends.whole import WholeHolder
from anyshard.config import ShardConfig, dtype_name
from anyshard.errors import ShardingError
from anyshard.plan.build import cast_buffer_dtype, is_castable, make_plan
from anyshard.plan.cost import reduce_dtype_of
from anyshard.plan.layout import BucketPlan, Plan
from anyshard.runtime.agreement import CALL, LOCAL_OPTIONS, describe_model, describe_options, require_same
from anyshard.runtime.blanks import mark_blank
from anyshard.runtime.bucket import Bucket
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import find_weight, refuse_hook
from anyshard.runtime.tables import Table
from anyshard.runtime.traffic import outside_autograd
from anyshard.topology import Topology, arrange, find_device, find_shard_size, find_team, roll_call_of
from anyshard.versions import gloo
from anyshard.versions.autograd import storage_of
from anyshard.versions.one_thread import keep_backward_on_one_thread

_OTHER_WRAPPERS = ("FullyShardedDataParallel", "FSDPModule", "DistributedDataParallel", "DataParallel", "ShardedModel")


@dataclasses.dataclass(frozen=True)
class Prepared:
    root: nn.Module
    config: ShardConfig
    backend: Backend
    plan: Plan
    topology: Topology
    #: The parameters and buffers that the first rank has on the meta device.
    blank: Collection[str]


def prepare(root: nn.Module, options: Mapping[str, Any]) -> Prepared:
    # These come first, so that a mistake in any other is raised on every rank.
    where = ShardConfig(**{name: options[name] for name in LOCAL_OPTIONS if name in options})
    team = find_team(where)
    roll_call = roll_call_of(team, where)
    with roll_call.together(CALL):
        config = ShardConfig(**options)
    require_same(roll_call, describe_options(config))
    with roll_call.together(CALL):
        _check_module(root)
        backend = registry.find(config.backend)()
        notes = features.check(type(backend), config)
        backend.check_options(config.backend_options)
        device = find_device(config, team, root)
    shard_size = find_shard_size(config, team, roll_call) if backend.shards else 1
    with roll_call.together(CALL):
        plan = make_plan(root, config, backend.name, team.size, shard_size, notes)
    require_same(roll_call, describe_model(root, plan))
    named = [*root.named_parameters(), *root.named_buffers()]
    blank = roll_call.from_first(CALL, [index for index, (_, tensor) in enumerate(named) if tensor.is_meta])
    topology = arrange(team, shard_size, device, roll_call)
    if device.type == "cpu" and team.size > 1:
        gloo.stop_spinning()
    prepared = Prepared(root, config, backend, plan, topology, dict.fromkeys(named[index][0] for index in blank))
    _try_backend(prepared)
    return prepared


def _check_module(root: nn.Module) -> None:
    if not isinstance(root, nn.Module):
        raise ShardingError(f"ShardedModel wraps an nn.Module, and got {root!r}. Pass the model itself.")
    for name, module in root.named_modules():
        wrapper = next((cls.__name__ for cls in type(module).__mro__ if cls.__name__ in _OTHER_WRAPPERS), None)
        if wrapper or any(map(find_weight, module.parameters(recurse=False))):
            raise ShardingError(
                f"{repr(name) if name else 'This model'} is already wrapped by {wrapper or 'ShardedModel'}, and a "
                "model can be wrapped only once. Wrap the outermost plain module, and choose its parts with units."
            )
    for name, parameter in root.named_parameters():
        if parameter._backward_hooks or getattr(parameter, "_post_accumulate_grad_hooks", None):
            raise refuse_hook(name)


def _try_backend(prepared: Prepared) -> None:
    """One round on a few elements. A torch that we do not know fails here, with the model still whole."""
    topology = prepared.topology
    if topology.shard.size == 1:
        return
    spec = HolderSpec(topology, torch.float32, torch.float32, prepared.config.offload, prepared.config.backend_options)
    with outside_autograd():
        rehearse(prepared.backend, spec)


def shard(prepared: Prepared) -> Engine:
    root, plan = prepared.root, prepared.plan
    keep_backward_on_one_thread(prepared.topology.device)
    engine = Engine(root, prepared.config, plan, prepared.topology)
    originals, postponed = dict(root.named_parameters()), []
    with outside_autograd():
        for unit in plan.units:
            for layout in unit.buckets:
                reduce_dtype = reduce_dtype_of(layout, prepared.config)
                holder = _hold(prepared, layout, reduce_dtype, originals)
                label = f"unit {unit.name!r}" if unit.name else "the root unit"
                engine.buckets.append(Bucket(engine, label, layout, holder, reduce_dtype, originals))
                if not prepared.config.offload and all(slot.name in prepared.blank for slot in layout.slots):
                    # A backend needs up to three whole units to take one over, so empty shards wait until it is done.
                    postponed.append((engine.buckets[-1].shard, storage_of(holder.shard).nbytes()))
                    storage_of(holder.shard).resize_(0)
        for part, size in postponed:
            storage_of(part).resize_(size)
            mark_blank(part)
        _place_buffers(prepared)
    by_name = {weight.name: weight for bucket in engine.buckets for weight in bucket.weights}
    engine.weights.extend(by_name[name] for name in originals)
    for module in root.modules():
        if any(parameter is not None for parameter in module._parameters.values()):
            weights = {name: find_weight(parameter) for name, parameter in module._parameters.items()}
            vars(module)["_parameters"] = Table(engine, weights)
    for weight in engine.weights:
        engine.backward.watch(weight)
    engine.take_stock()
    _warn_of_low_precision(plan)
    return engine


def _hold(
    prepared: Prepared, layout: BucketPlan, reduce_dtype: torch.dtype, originals: Mapping[str, nn.Parameter]
) -> Holder:
    topology, config, backend = prepared.topology, prepared.config, prepared.backend
    flat = torch.zeros(layout.length, dtype=layout.dtype, device=topology.device)
    for slot in layout.slots:
        place = flat.narrow(0, slot.offset, slot.numel)
        if slot.name in prepared.blank:
            mark_blank(place)
        elif topology.everyone.rank == 0:
            place.view(slot.shape).copy_(originals[slot.name])
    if any(slot.name not in prepared.blank for slot in layout.slots):
        topology.everyone.broadcast(flat, 0, topology.device)
    spec = HolderSpec(topology, layout.compute_dtype, reduce_dtype, config.offload, config.backend_options)
    if layout.shard_size > 1 and not is_castable(layout.dtype):
        as_floats = dataclasses.replace(spec, compute_dtype=torch.float32, reduce_dtype=torch.float32)
        return backend.hold(flat.view(torch.float32), as_floats)
    replicates = not backend.shards and topology.everyone.size > 1 and is_castable(layout.dtype)
    return backend.hold(flat, spec) if layout.shard_size > 1 or replicates else WholeHolder(flat, spec)


def _place_buffers(prepared: Prepared) -> None:
    topology, placed = prepared.topology, {}
    for name, buffer in prepared.root.named_buffers():
        if buffer.is_meta or name in prepared.blank:
            placed[buffer] = mark_blank(torch.empty(buffer.shape, dtype=buffer.dtype, device=topology.device))
        else:
            placed[buffer] = buffer.to(topology.device)
    _swap_buffers(prepared.root, placed)
    broadcast_buffers(prepared.root, topology)


def _swap_buffers(root: nn.Module, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
    for module in root.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer in replacements:
                module._buffers[name] = replacements[buffer]


def broadcast_buffers(root: nn.Module, topology: Topology) -> None:
    for buffer in root.buffers():
        if buffer.layout == torch.strided:
            topology.everyone.broadcast(buffer, 0, topology.device)


def cast_buffers(engine: Engine) -> None:
    cast = {}
    for prefix, module in engine.root.named_modules(remove_duplicate=False):
        for name, buffer in module._buffers.items():
            if buffer is not None and (dtype := cast_buffer_dtype(module, buffer, engine.config)) != buffer.dtype:
                engine.buffer_dtypes[f"{prefix}.{name}".lstrip(".")] = buffer.dtype
                cast[buffer] = buffer.to(dtype)
    _swap_buffers(engine.root, cast)


def _warn_of_low_precision(plan: Plan) -> None:
    low = next((b for b in plan.buckets() if b.trainable and b.dtype in (torch.float16, torch.bfloat16)), None)
    if low is not None:
        warnings.warn(
            f"anyshard: {low.slots[0].name!r} is trained in {dtype_name(low.dtype)} with no fp32 copy, so small "
            f"updates are lost. Wrap module.float() with param_dtype={dtype_name(low.dtype)!r}.",
            stacklevel=4,
        )
