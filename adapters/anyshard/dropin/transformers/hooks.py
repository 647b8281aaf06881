"""Runs as much of the modules' own code for loading as the installed transformers does.

transformers 5 runs none. The last releases of 4 give each tensor alone to the `load_state_dict` of its module. Earlier
ones take the whole state dict through each module's `_load_from_state_dict`, and run no post-hooks.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys
from transformers import modeling_utils

from anyshard.checkpoint import module_code
from anyshard.checkpoint.fit import own_buffers
from anyshard.checkpoint.unread import Unread
from anyshard.errors import ShardingError
from anyshard.formats.contents import StoredTensor, as_stored
from anyshard.state import ShardedState

_Stored = dict[str, StoredTensor]


def _loads_one_by_one() -> bool:
    is_before_5 = importlib.util.find_spec("transformers.conversion_mapping") is None
    return is_before_5 and not hasattr(modeling_utils, "_load_state_dict_into_model")


def refuse_overrides(model: nn.Module, library: str) -> None:
    """The library's own `from_pretrained` passes over the root's `load_state_dict`, so there are two right results."""
    owners = [each for each in model.modules() if each._parameters or each._buffers] if _loads_one_by_one() else []
    for module in (model, *owners):
        # The library's own overrides repeat what its `from_pretrained` does.
        packages = {getattr(code, "__module__", "").partition(".")[0] for code in module_code.entry_overrides(module)}
        if packages - {library}:
            raise ShardingError(
                f"{type(module).__name__} overrides load_state_dict, which from_pretrained() would not run. To run it, "
                "build the model on the meta device, and pass the folder to ShardedModel as init. Or load the model "
                "with its own from_pretrained, and pass the result to ShardedModel."
            )


def through_modules(model: nn.Module, stored: _Stored, versions: Mapping[str, dict[str, Any]]) -> _Stored:
    """Before transformers 5. The parameters are still on the meta device."""
    stored, one_by_one = dict(stored), _loads_one_by_one()
    for prefix, module in module_code.plain_modules(model):
        if not module_code.edits_keys(module, prefix, stored):
            continue
        if one_by_one:
            for name in (*module._parameters, *own_buffers(module)):
                if prefix + name in stored:
                    loaded = _load(module, {name: stored.pop(prefix + name)}, "", {})
                    stored.update({prefix + key: each for key, each in loaded.items()})
        elif own := {key: stored.pop(key) for key in list(stored) if key.startswith(prefix)}:
            stored.update(_load(module, own, prefix, dict(versions.get(prefix[:-1], {}))))
    return stored


def _load(module: nn.Module, stored: _Stored, prefix: str, metadata: dict[str, Any]) -> _Stored:
    """Returns the tensors as the module's code leaves them."""
    buffers = {prefix + name for name in module._buffers}
    state: dict[str, Any] = {key: each.whole() if key in buffers else Unread.of(each) for key, each in stored.items()}
    weights: dict[str, Any] = {}
    errors: list[str] = []
    with module_code.after_pre_hooks(module, functools.partial(_take_weights, module, weights)):
        module._load_from_state_dict(state, prefix, metadata, True, [], [], errors)
    if errors:
        raise ShardingError(f"The checkpoint does not fit {type(module).__name__}: {errors[0]}")
    state.update({prefix + name: each for name, each in own_buffers(module).items() if prefix + name in state})
    if any(isinstance(each, torch.Tensor) and each.is_meta for each in (state | weights).values()) or any(
        isinstance(each, torch.Tensor) and each.is_meta for each in module._buffers.values()
    ):
        raise ShardingError(
            f"While it loads, {type(module).__name__} computes with its weights, which have no values yet. Load the "
            "model with its own from_pretrained, and pass the result to ShardedModel."
        )
    tensors = {key: each for key, each in (state | weights).items() if isinstance(each, torch.Tensor)}
    return {key: as_stored(each.source() if isinstance(each, Unread) else each) for key, each in tensors.items()}


def _take_weights(module: nn.Module, weights: dict[str, Any], state: dict[str, Any], prefix: str, *rest: Any) -> None:
    weights.update({prefix + name: state.pop(prefix + name) for name in module._parameters if prefix + name in state})


def with_post_hooks(model: nn.Module, stored: _Stored) -> list[nn.Module]:
    """Those whose post-hooks transformers would run."""
    if not _loads_one_by_one():
        return []
    owners = [model.get_submodule(key.rpartition(".")[0]) for key in model.state_dict(keep_vars=True) if key in stored]
    modules = dict.fromkeys(module for owner in dict.fromkeys(owners) for module in owner.modules())
    return [module for module in modules if module_code.post_hooks(module)]


def run_post_hooks(sharded: ShardedState, modules: list[nn.Module], call: str) -> None:
    """Once the weights have their values."""
    for module in modules:
        with sharded.topology.roll_call.sharing_errors(call), sharded.view.showing_plain_shapes():
            for hook in module_code.post_hooks(module):
                hook(module, _IncompatibleKeys([], []))
