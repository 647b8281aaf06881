"""Turns a plain module into a sharded one. `prepare` checks and changes nothing; `shard` then cannot be refused."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Collection, Mapping
from typing import Any, Callable

import torch
from torch import nn

from anyshard.backends import features, registry
from anyshard.backends.direct import DirectHolder
from anyshard.backends.hooked import HookedHolder
from anyshard.backends.protocol import Backend, Holder, HolderSpec
from anyshard.backends.rehearsal import rehearse
from anyshard.backends.whole import WholeHolder
from anyshard.config import ShardConfig, dtype_name
from anyshard.errors import ShardingError
from anyshard.plan.budget import spend_budget
from anyshard.plan.build import buffer_bytes, cast_buffer_dtype, is_castable, make_plan
from anyshard.plan.cost import reduce_dtype_of
from anyshard.plan.ignored import (
    FOLLOWS_FSDP,
    is_owned,
    kept_buffers,
    managed_buffers,
    managed_parameters,
)
from anyshard.plan.layout import BucketPlan, Plan, Slot, UnitPlan
from anyshard.plan.outer import outer_of
from anyshard.plan.packed import GATHER_HOOKS, has_gather_hooks
from anyshard.ranks import axes
from anyshard.ranks.agreement import CALL, LOCAL_OPTIONS, describe_model, describe_options, describe_plan, require_same
from anyshard.ranks.launch import find_device
from anyshard.ranks.rollcall import RollCall
from anyshard.ranks.topology import Team, Topology, arrange, find_shard_size, find_team, roll_call_of
from anyshard.state import gather_hooks, packed
from anyshard.state.inner import check_ranks
from anyshard.state.normalised import guard_normalised_weights
from anyshard.state.param import ShardedParam, find_param, refuse_hook
from anyshard.state.sharded import STAND_IN, FlatGroup, Former, ShardedState, parameters_of
from anyshard.state.tables import give_tables
from anyshard.state.uninitialised import mark_uninitialised
from anyshard.tensors.expressions import checksum
from anyshard.tensors.shared_memory import Watch, mirrors_in, watch_memory
from anyshard.tracing import LOG
from anyshard.versions import gloo
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.storages import storage_of, watch_storage
from anyshard.versions.subclasses import is_dtensor, local_of, read_data
from anyshard.versions.wrappers import wrapper_name

#: Each hears of every model that is sharded.
LISTENERS: list[Callable[[ShardedState], None]] = []


@dataclasses.dataclass(frozen=True)
class Prepared:
    root: nn.Module
    config: ShardConfig
    backend: Backend
    plan: Plan
    topology: Topology
    #: Those of the flat parameters that have outer slices, by their slice indices and shard size.
    sliced: Mapping[tuple[tuple[int, ...], int], Topology]
    #: The parameters and buffers that the first rank has on the meta device, and those that any rank owns there.
    blank: Collection[str]
    #: The models within it, by their paths.
    inner: Mapping[str, ShardedState]
    has_own: bool

    def topology_of(self, layout: BucketPlan) -> Topology:
        return self.sliced[layout.slice_indices, layout.shard_size] if layout.slice_indices else self.topology


def prepare(
    root: nn.Module, options: Mapping[str, Any], is_short_of_memory: bool, inner: Mapping[str, ShardedState]
) -> Prepared:
    # These come first, so that a mistake in any other is raised on every rank.
    where = ShardConfig(**{name: options[name] for name in LOCAL_OPTIONS if name in options})
    team = data = find_team(where, root)
    roll_call = roll_call_of(team, where)
    with roll_call.sharing_errors(CALL):
        config = ShardConfig(**options)
    require_same(roll_call, describe_options(config))
    with roll_call.sharing_errors(CALL):
        _check_module(root)
        backend = registry.find(config.backend)()
        notes = features.check(type(backend), config)
        backend.check_options(config.backend_options)
        device = find_device(config, team.group, root)
        outers = {name: outer for name, each in managed_parameters(root).items() if (outer := outer_of(each))}
        if outers:
            axes.require_data_axis(config, outers)
        packed.move_to(root, device)
    if outers:
        require_same(roll_call, describe_model(root))
        team = axes.find_everyone(data, roll_call, outers.values(), device)
        roll_call = roll_call_of(team, where)
        require_same(roll_call, itertools.chain(describe_options(config), describe_model(root)))
    shard_size = find_shard_size(config, team, data, roll_call) if backend.shards else 1
    partitions = axes.find_partitions(roll_call, outers, shard_size)
    may_group = not any(roll_call.exchange(CALL, is_short_of_memory))
    with roll_call.sharing_errors(CALL):
        check_ranks(inner, team)
        plan = make_plan(root, config, backend.name, team.size, shard_size, notes, may_group, partitions)
        plan = spend_budget(plan, config, buffer_bytes(root, config))
    require_same(roll_call, itertools.chain(describe_model(root), describe_plan(plan)))
    if data.size < team.size:
        _require_same_frozen(root, roll_call, data)
    managed = managed_parameters(root) | managed_buffers(root)
    owned = {name: each for name, each in parameters_of(root).items() if is_owned(each)}
    own = {name: each for name, each in root.named_buffers() if name not in managed} | (owned if config.init else {})
    named = managed | own if team.rank == 0 else own
    blanks, have_own = zip(
        *roll_call.exchange(CALL, ([name for name, each in named.items() if each.is_meta], bool(owned or inner)))
    )
    topology = arrange(team, data, shard_size, device, roll_call)
    kinds = dict.fromkeys((each.slice_indices, each.shard_size) for each in plan.buckets() if each.slice_indices)
    sliced = {(indices, size): arrange(team, data, size, device, roll_call, indices) for indices, size in kinds}
    if device.type == "cpu" and team.size > 1:
        gloo.stop_spinning()
    blank = dict.fromkeys(itertools.chain(*blanks))
    prepared = Prepared(root, config, backend, plan, topology, sliced, blank, inner, any(have_own))
    _try_backend(prepared)
    return prepared


def _check_module(root: nn.Module) -> None:
    if not isinstance(root, nn.Module):
        raise ShardingError(f"ShardedModel wraps an nn.Module, and got {root!r}. Pass the model itself.")
    for name, module in root.named_modules():
        wrapper = STAND_IN not in vars(module) and wrapper_name(module)
        if wrapper or any(map(find_param, dict.values(module._parameters))):
            raise ShardingError(
                f"{repr(name) if name else 'This model'} is already wrapped by {wrapper or 'ShardedModel'}, and a "
                "model can be wrapped only once. Wrap the outermost plain module, and choose its parts with units. "
                "For a part with ranks of its own, put the ShardedModel of that process_group in its place."
            )
    for name, parameter in managed_parameters(root).items():
        has_hooks = parameter._backward_hooks or getattr(parameter, "_post_accumulate_grad_hooks", None)
        if has_hooks and parameter.is_meta:
            raise refuse_hook(name)
    for name, buffer in managed_buffers(root).items():
        if is_dtensor(buffer) and not all(each.is_replicate() for each in buffer.placements):  # type: ignore[attr-defined]
            raise ShardingError(f"The buffer {name!r} is a DTensor that is cut. Make it a frozen parameter.")


def _require_same_frozen(root: nn.Module, roll_call: RollCall, data: Team) -> None:
    """No gradient would show that ranks have cut one by hand, and the first rank's would replace the others'."""
    named = managed_parameters(root).items()
    plain = {name: each for name, each in named if type(each) is nn.Parameter and outer_of(each) is None}
    own = {name: checksum(each) for name, each in plain.items() if not (each.requires_grad or each.is_meta)}
    for first, firsts, rank, others in axes.values_of_peers(roll_call, data, CALL, own):
        for name in (name for name, value in others.items() if firsts.get(name, value) != value):
            raise ShardingError(
                f"Ranks {first} and {rank} work on one batch, and have different values of the frozen {name!r}. Seed "
                "them alike, or make it a DTensor if each has a slice."
            )


def _try_backend(prepared: Prepared) -> None:
    """One round on a few elements. A torch that we do not know fails here, with the model still whole."""
    with outside_autograd():
        rehearse(prepared.backend, prepared.topology, prepared.config)


def shard(prepared: Prepared) -> ShardedState:
    root, plan = prepared.root, prepared.plan
    sharded = ShardedState(root, prepared.config, plan, prepared.topology)
    sharded.on_new_tree, sharded.has_own = give_tables, prepared.has_own
    weights, owners, postponed = managed_parameters(root), packed.weights_to_pack(root), []
    with outside_autograd():
        for unit in plan.units:
            for layout in unit.buckets:
                originals = {slot.name: _plain(root, slot.name, weights[slot.name], owners) for slot in layout.slots}
                holder = _hold(prepared, unit, layout, originals)
                is_split = layout.slice_indices or (sharded.splits_in_one and not layout.whole_because)
                if is_split and isinstance(holder, WholeHolder):
                    holder.gather_into_copy()  # no call computes on the memory of a split parameter
                flat_shard = holder.shard.view(layout.dtype)
                take_over = functools.partial(_take_over, sharded, prepared.topology_of(layout), layout, flat_shard)
                params = [take_over(slot, originals[slot.name]) for slot in layout.slots]
                label = f"unit {unit.label!r}" if unit.name else "the root unit"
                sharded.groups.append(FlatGroup(label, layout, holder, flat_shard, params, unit.name))
                if not prepared.config.offload and all(slot.name in prepared.blank for slot in layout.slots):
                    # A backend needs up to three whole units to take one over, so empty shards wait until it is done.
                    postponed.append((flat_shard, storage_of(holder.shard).nbytes()))
                    storage_of(holder.shard).resize_(0)
        for part, size in postponed:
            storage_of(part).resize_(size)
            mark_uninitialised(part)
        _place_buffers(prepared)
        _place_owned(prepared)
    by_name = {param.name: param for group in sharded.groups for param in group.params}
    for name, weight in weights.items():
        if name in by_name:
            (sharded.payloads if weight in owners else sharded.params).append(by_name[name])
    packed.mark(sharded, owners)
    sharded.take_stock()
    guard_normalised_weights(root)
    for listener in LISTENERS:
        listener(sharded)
    _warn_of_low_precision(plan)
    LOG.info(
        "Sharded %s on %s. Rank %d has:\n%s",
        type(root).__name__,
        prepared.topology.device,
        prepared.topology.everyone.rank,
        plan,
    )
    return sharded


def _plain(root: nn.Module, name: str, weight: nn.Parameter, owners: packed.Owners) -> nn.Parameter:
    """What is sharded of it."""
    if weight in owners:
        return packed.take_payload(weight, owners[weight])
    if has_gather_hooks(weight):
        gather_hooks.unwrap(weight, name, root.get_submodule(name.rpartition(".")[0]))
    return weight


def _take_over(
    sharded: ShardedState,
    topology: Topology,
    layout: BucketPlan,
    flat_shard: torch.Tensor,
    slot: Slot,
    original: nn.Parameter,
) -> ShardedParam:
    if sharded.config.exposes_shards or FOLLOWS_FSDP in vars(sharded.root) or original.is_meta:
        return ShardedParam(sharded, topology, layout, slot, flat_shard, original)
    former = Former(_watch(read_data(original), flat_shard.device, sharded.topology.device), original.grad)
    param = ShardedParam(sharded, topology, layout, slot, flat_shard, original)
    sharded.former[param] = former
    return param


def _watch(data: torch.Tensor, stored_on: torch.device, computed_on: torch.device) -> Watch:
    """A move to another device ends all sharing of memory anyway."""
    if data.device != stored_on:
        return lambda: None
    if mirrors_in(data):  # another model's, which would let go of it
        return lambda: data
    return watch_memory(data) if data.device == computed_on else watch_storage(data)


def _hold(prepared: Prepared, unit: UnitPlan, layout: BucketPlan, originals: Mapping[str, nn.Parameter]) -> Holder:
    topology, config, backend = prepared.topology_of(layout), prepared.config, prepared.backend
    flat = torch.zeros(layout.length, dtype=layout.dtype, device=topology.device)
    for slot in layout.slots:
        place = flat.narrow(0, slot.offset, slot.numel)
        if slot.name in prepared.blank:
            mark_uninitialised(place)
        elif topology.holders.rank == 0:
            place.view(slot.shape).copy_(originals[slot.name])
    if any(slot.name not in prepared.blank for slot in layout.slots):
        topology.holders.broadcast(flat, 0, topology.device)
    spec = HolderSpec(
        topology, layout.compute_dtype, reduce_dtype_of(layout, config), config.offload, config.backend_options
    )
    if layout.has_hooks:
        return HookedHolder(flat, spec, vars(originals[layout.slots[0].name])[GATHER_HOOKS])
    if layout.shard_size > 1 and not is_castable(layout.dtype):
        as_floats = dataclasses.replace(spec, compute_dtype=torch.float32, reduce_dtype=torch.float32)
        return backend.hold(flat.view(torch.float32), as_floats)
    if layout.shard_size > 1 and (senders := _direct_senders(prepared, unit, layout)) is not None:
        return DirectHolder(flat, spec, senders)
    replicates = not backend.shards and topology.holders.size > 1 and is_castable(layout.dtype)
    return backend.hold(flat, spec) if layout.shard_size > 1 or replicates else WholeHolder(flat, spec)


def _direct_senders(prepared: Prepared, unit: UnitPlan, layout: BucketPlan) -> Team | None:
    """The ranks that reduce a flat parameter with each other, if no backend can do that as cheaply."""
    topology = prepared.topology_of(layout)
    if topology.data.size < topology.shard.size == topology.everyone.size:
        return topology.data  # the ranks of one batch have equal gradients, so each sends only some ranges
    return topology.shard if unit.is_lookup else None


def _place_buffers(prepared: Prepared) -> None:
    topology, placed, kept = prepared.topology, {}, kept_buffers(prepared.root)
    for name, buffer in prepared.root.named_buffers():
        if buffer.is_meta or name in prepared.blank:
            placed[buffer] = mark_uninitialised(torch.empty(buffer.shape, dtype=buffer.dtype, device=topology.device))
        elif buffer not in kept:
            placed[buffer] = buffer.to(topology.device)
    _swap_buffers(prepared.root, placed)
    broadcast_buffers(prepared.root, topology)
    if prepared.config.broadcast_buffers and topology.data.size < topology.everyone.size:
        _require_same_buffers(prepared.root, topology)


def _require_same_buffers(root: nn.Module, topology: Topology) -> None:
    """Ranks with one batch may have drawn them from other seeds, or hold their own parts on purpose."""
    sums = {name: checksum(local_of(each)) for name, each in managed_buffers(root).items() if not each.is_sparse}
    for first, firsts, rank, others in axes.values_of_peers(topology.roll_call, topology.data, CALL, sums):
        for name in (name for name in firsts if firsts[name] != others.get(name)):
            raise ShardingError(
                f"Ranks {first} and {rank} have different values of the buffer {name!r}, though by the mesh they work "
                "on one batch. Seed them alike or, if each needs its own, list it in `ignore`."
            )


def _place_owned(prepared: Prepared) -> None:
    owned, device = [each for each in parameters_of(prepared.root).values() if is_owned(each)], prepared.topology.device
    if owned and prepared.config.param_dtype is not None:
        warnings.warn(
            "anyshard: param_dtype does not cast the parameters in ignore or _ddp_params_and_buffers_to_ignore. If "
            "their modules fail on inputs of that dtype, cast them yourself, or use autocast.",
            stacklevel=6,
        )
    placed = {}
    for parameter in owned:
        if not parameter.is_meta:
            parameter.data = parameter.data.to(device)
        elif prepared.config.init is not None:
            blank = mark_uninitialised(torch.empty_like(parameter, device=device))
            placed[parameter] = nn.Parameter(blank, parameter.requires_grad)
            vars(placed[parameter]).update(vars(parameter))
    for table in (module._parameters for module in prepared.root.modules()) if placed else ():
        table.update({name: placed[each] for name, each in table.items() if each in placed})


def _swap_buffers(root: nn.Module, replacements: Mapping[torch.Tensor, torch.Tensor]) -> None:
    for module in root.modules():
        for name, buffer in module._buffers.items():
            if buffer is not None and buffer in replacements:
                module._buffers[name] = replacements[buffer]


def broadcast_buffers(root: nn.Module, topology: Topology) -> None:
    for buffer in managed_buffers(root).values():
        if buffer.layout == torch.strided:
            topology.data.broadcast(local_of(buffer), 0, topology.device)


def cast_buffers(sharded: ShardedState) -> None:
    cast = {}
    for prefix, module in sharded.root.named_modules(remove_duplicate=False):
        for name, buffer in module._buffers.items():
            if buffer is not None and (dtype := cast_buffer_dtype(module, buffer, sharded.config)) != buffer.dtype:
                sharded.buffer_dtypes[f"{prefix}.{name}".lstrip(".")] = buffer.dtype
                cast[buffer] = buffer.to(dtype)
    _swap_buffers(sharded.root, cast)


def _warn_of_low_precision(plan: Plan) -> None:
    low = next((b for b in plan.buckets() if b.trainable and b.dtype in (torch.float16, torch.bfloat16)), None)
    if low is not None:
        warnings.warn(
            f"anyshard: {low.slots[0].name!r} is trained in {dtype_name(low.dtype)} with no fp32 copy, so small "
            f"updates are lost. Wrap module.float() with param_dtype={dtype_name(low.dtype)!r}.",
            stacklevel=5,
        )
