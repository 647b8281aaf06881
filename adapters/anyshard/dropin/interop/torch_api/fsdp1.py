"""FSDP1's static methods for optimizer state, on a sharded model."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any

from torch import nn

from anyshard.checkpoint.optimizer_state import by_name, names_in
from anyshard.dropin.interop.torch_api import optimizers
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import Form, find_param, parameters_of, sharded_states_in
from anyshard.versions.release import private


def form_for(kind: Any, config: Any) -> Form:
    """Of one of FSDP1's `StateDictType`s. Its local form is the sharded one here."""
    if kind is not None and kind.name != "FULL_STATE_DICT":
        return Form.SHARDED
    return Form.FIRST_RANK if getattr(config, "rank0_only", False) else Form.WHOLE


def _settings(model: nn.Module) -> tuple[Form, bool]:
    wrap = next((vars(module) for module in model.modules() if "_state_dict_type" in vars(module)), {})
    config = wrap.get("_optim_state_dict_config")
    return form_for(wrap.get("_state_dict_type"), config), getattr(config, "offload_to_cpu", True)


def _groups(given: Mapping[str, Any]) -> optimizers.Groups:
    if given.get("optim") is not None:
        return optimizers.groups_in(given["optim"])
    listed: Any = list(given.get("optim_input") or parameters_of(given["model"]).values())
    return [list(group["params"]) for group in listed] if isinstance(listed[0], dict) else [listed]


def _get(given: Mapping[str, Any], form: Form, on_cpu: bool) -> dict[str, Any]:
    saved = given.get("optim_state_dict") or given["optim"].state_dict()
    return optimizers.named_state(given["model"], _groups(given), saved, form, on_cpu)


def _drop_unsaved(model: nn.Module, groups: optimizers.Groups, named: Any, is_on_first_only: bool, result: Any) -> None:
    """As in torch, the script adds the entries for parameters that are outside all wrappers and were not saved."""
    saved = {name for group in (named or {}).get("param_groups", ()) for name in group["params"]}
    if is_on_first_only:
        saved = optimizers.from_first(optimizers.team_of(model), saved)
    names = names_in(model)
    for group, members in zip(result.get("param_groups", ()), groups):
        group["params"] = [
            position
            for position, each in zip(group["params"], members)
            if find_param(each) is not None or position in saved or not saved.isdisjoint(names[each])
        ]


def _to_load(argument: str, is_on_first_only: bool, given: Mapping[str, Any]) -> dict[str, Any]:
    groups = _groups(given)  # once, since `optim_input` may be a generator
    result = optimizers.state_to_load(given["model"], groups, given[argument], is_on_first_only)
    if not (given.get("is_named_optimizer") or given.get("load_directly")):
        _drop_unsaved(given["model"], groups, given[argument], is_on_first_only, result)
    if given.get("is_named_optimizer"):
        keys = {parameter: [key] for key, parameter in given["optim"].named_parameters.items()}
        result = by_name(groups, keys, result)
        own_groups = given["optim"].state_dict()["param_groups"]  # it insists on the same keys
        result["param_groups"] = [{**own, **group} for own, group in zip(own_groups, result["param_groups"])]
    if given.get("load_directly"):
        given["optim"].load_state_dict(result)
    return result


OPTIMIZER_METHODS: dict[str, Function] = {
    "optim_state_dict": lambda given: _get(given, *_settings(given["model"])),
    "full_optim_state_dict": lambda given: _get(
        given, Form.FIRST_RANK if given.get("rank0_only", True) else Form.WHOLE, on_cpu=True
    ),
    "sharded_optim_state_dict": lambda given: _get(given, Form.SHARDED, on_cpu=True),
    "optim_state_dict_to_load": lambda given: _to_load(
        "optim_state_dict", _settings(given["model"])[0] is Form.FIRST_RANK, given
    ),
    "shard_full_optim_state_dict": functools.partial(_to_load, "full_optim_state_dict", False),
    "scatter_full_optim_state_dict": functools.partial(_to_load, "full_optim_state_dict", True),
    "flatten_sharded_optim_state_dict": functools.partial(_to_load, "sharded_optim_state_dict", False),
}


def _route(ours: Function, stock: Function, *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(stock).bind(*args, **kwargs).arguments
    return ours(given) if sharded_states_in(given["model"]) else stock(*args, **kwargs)


def _choose_type(stock: Function, module: nn.Module, state_dict_type: Any, *args: Any, **kwargs: Any) -> Any:
    is_wrapped = any("_state_dict_type" in vars(each) for each in module.modules())
    if not is_wrapped and sharded_states_in(module):
        patch_optimizer_methods()
        if state_dict_type is None:  # the end of a `with` block puts back what it found
            return None
        if form_for(state_dict_type, None) is Form.SHARDED:
            raise ShardingError(
                f"This model has no wrapper of FSDP1's, so {state_dict_type.name} does nothing to it: its state_dict() "
                "is whole. For a sharded form use its save(), or torch's get_state_dict()."
            )
    return stock(module, state_dict_type, *args, **kwargs)


@functools.cache
def patch_optimizer_methods() -> None:
    """torch's own need a wrapper of FSDP1's, so only a script that is written for one pays for these patches."""
    patches, cls = Patches(), private("torch.distributed.fsdp", "FullyShardedDataParallel")
    for name, ours in OPTIMIZER_METHODS.items():
        if hasattr(cls, name):
            patches.wrap(cls, name, functools.partial(_route, ours))


def patch(patches: Patches, package: Any) -> None:
    if hasattr(package.FullyShardedDataParallel, "set_state_dict_type"):
        patches.wrap(package.FullyShardedDataParallel, "set_state_dict_type", _choose_type)
    else:
        patch_optimizer_methods()
