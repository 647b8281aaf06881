"""The parts of a live model and its optimizers that a checkpoint holds, by name."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.module_code import behind_fronts, plain_modules
from anyshard.checkpoint.optimizer_state import by_name, groups_in
from anyshard.checkpoint.optimizer_values import exported
from anyshard.checkpoint.packed import packed_settings
from anyshard.errors import ShardingError
from anyshard.formats.foreign.records import as_versions
from anyshard.plan.ignored import is_ignored
from anyshard.plan.names import plain_name
from anyshard.plan.packed import is_packed, packed_in
from anyshard.state import Form, ShardedParam, ShardedState, packed_modules, parameters_by_name
from anyshard.versions.subclasses import local_of


def _prefixed(sharded: ShardedState) -> list[tuple[str, nn.Module]]:
    return [(f"{name}." if name else "", module) for name, module in sharded.root.named_modules(remove_duplicate=False)]


def params_of(sharded: ShardedState) -> list[ShardedParam]:
    """With those of the models within it, under the names that they have here."""
    prefixes = sharded.inner_prefixes().items()
    return [*sharded.params, *(param.with_prefix(prefix) for inner, prefix in prefixes for param in inner.params)]


def buffers_of(sharded: ShardedState) -> dict[str, torch.Tensor]:
    """The persistent buffers, under every name that they have."""
    return {
        prefix + name: local_of(buffer)
        for prefix, module in _prefixed(sharded)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }


def ignored_of(sharded: ShardedState) -> dict[str, torch.Tensor]:
    """The parameters that each rank holds for itself, under every name that they have. Not quantised ones."""
    ignored = {name: each for name, each in parameters_by_name(sharded.root).items() if is_ignored(each)}
    modules = packed_modules(sharded.root, with_ignored=True) if ignored else ()
    with_scales = {id(each) for _, module in modules for each in packed_in(module).values()}
    return {name: each for name, each in ignored.items() if id(each) not in with_scales}


def stateful_modules(sharded: ShardedState) -> dict[str, nn.Module]:
    return {
        f"{prefix}_extra_state": behind_fronts(module)
        for prefix, module in _prefixed(sharded)
        if type(behind_fronts(module)).get_extra_state is not nn.Module.get_extra_state
    }


def whole_tensors(sharded: ShardedState) -> dict[str, torch.Tensor]:
    """The buffers and ignored parameters, under their plain names and in the dtypes that they are saved in."""
    prefixes = {sharded: "", **sharded.inner_prefixes()}
    dtypes = {prefix + name: dtype for each, prefix in prefixes.items() for name, dtype in each.buffer_dtypes.items()}
    tensors = buffers_of(sharded) | ignored_of(sharded)
    cast = {id(each): each.detach().to(dtypes.get(path, each.dtype)) for path, each in tensors.items()}  # ties stay
    return {plain_name(path): cast[id(each)] for path, each in tensors.items()}


def module_state_of(sharded: ShardedState, trained_only: bool) -> dict[str, Any]:
    state = {plain_name(key): module.get_extra_state() for key, module in stateful_modules(sharded).items()}
    return state | ({} if trained_only else packed_settings(sharded.root))


def modules_entry(sharded: ShardedState) -> dict[str, Any]:
    """For the manifest. Of a wrapper and the module in it, which have one path, the module comes last."""
    versions = {prefix[:-1]: {"version": behind_fronts(each)._version} for prefix, each in plain_modules(sharded.root)}
    return {"versions": as_versions(versions), "raw": True}


def by_key(optimizer: Any) -> dict[str, Any]:
    optimizers = {} if optimizer is None else dict(optimizer) if isinstance(optimizer, Mapping) else {"": optimizer}
    for key, each in optimizers.items():
        if not isinstance(key, str) or not hasattr(each, "param_groups"):
            raise ShardingError(
                f"optimizer has a {type(each).__name__}. Pass the optimizer itself, or a dict of optimizers by name."
            )
    return optimizers


def names_of(sharded: ShardedState) -> dict[torch.Tensor, tuple[str, ...]]:
    names: dict[torch.Tensor, tuple[str, ...]] = {param.shown: param.slot.names for param in params_of(sharded)}
    for name, weight in parameters_by_name(sharded.root).items():
        if is_packed(weight) or is_ignored(weight):  # optimizers are often given the frozen weights too
            names[weight] = (*names.get(weight, ()), name)
    return names


def group_names(sharded: ShardedState, optimizer: Any) -> list[list[str]]:
    """It refuses other parameters than the model's."""
    names = names_of(sharded)
    for index, members in enumerate(groups_in(optimizer)):
        for parameter in (each for each in members if each not in names):
            raise ShardingError(
                f"Group {index} of the optimizer has a parameter of shape {tuple(parameter.shape)} that is not this "
                "model's. Put all that it trains in one module and wrap that, or use one optimizer per model."
            )
    return [[names[each][0] for each in members] for members in groups_in(optimizer)]


def whole_named_state(sharded: ShardedState, optimizer: Any, call: str) -> dict[str, Any] | None:
    """`optimizer.state_dict()` of the plain model with names, on the first rank's CPU. The others get None."""
    with sharded.topology.roll_call.sharing_errors(call):
        by_key(optimizer)
        group_names(sharded, optimizer)
        packed = optimizer.state_dict()  # all that an optimizer's wrapper, such as fairseq's, offers
    whole = exported(groups_in(optimizer), packed, Form.FIRST_RANK, on_cpu=True)
    return by_name(groups_in(optimizer), names_of(sharded), whole) if sharded.topology.everyone.rank == 0 else None
