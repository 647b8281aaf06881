"""An OpenMMLab checkpoint dict in our sharded format. Weights and optimizers are stored under the model's names."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint.lone_save import LoneSave
from anyshard.dropin.openmmlab.saving import Save
from anyshard.formats.foreign.records import as_versions
from anyshard.formats.reader import read_native

# mmengine's second state dict. Its tensors are stored beside the model's, under this prefix.
_AVERAGED = "ema_state_dict"
_VERSIONS = "state_dict_metadata"


def write_folder(save: Save, checkpoint: dict[str, Any], folder: Path) -> None:
    """One rank calls this. Each writes its own ranges of the global tensors, on the side channel's thread."""
    rest, draft = dict(checkpoint), LoneSave()
    state, module_state = rest.pop("state_dict"), {}
    rest[_VERSIONS] = getattr(state, "_metadata", {})
    draft.describe_modules({"versions": as_versions(rest[_VERSIONS]), "raw": False})
    averaged = {f"{_AVERAGED}.{name}": value for name, value in rest.pop(_AVERAGED, {}).items()}
    for name, value in {**state, **averaged}.items():
        if isinstance(value, torch.Tensor):
            draft.add_tensor(name, value)
        else:
            module_state[name] = value
    if "optimizer" in rest:
        saved = rest.pop("optimizer")
        by_key = {"": saved} if "param_groups" in saved else saved
        rest["optimizer"] = {key: _add_optimizer(save, draft, key, dict(each)) for key, each in by_key.items()}
    draft.write(folder, module_state, rest)


def _add_optimizer(save: Save, draft: LoneSave, key: str, saved: dict[str, Any]) -> dict[str, Any]:
    """Returns what else its dict has, such as a loss scale."""
    draft.add_optimizer(key, save.model, save.optimizers[key], saved.pop("param_groups"), saved.pop("state"))
    return saved


def read_folder(folder: Path) -> dict[str, Any]:
    """The dict that a stock file would hold. Its tensors are still on disk."""
    contents = read_native(folder)
    extra = contents.extras[0]
    checkpoint = dict(extra) if isinstance(extra, dict) and _VERSIONS in extra else {"meta": {}}
    state = checkpoint["state_dict"] = collections.OrderedDict()
    vars(state)["_metadata"] = checkpoint.pop(_VERSIONS, {})
    for name, value in {**contents.tensors, **contents.module_state}.items():
        if name.startswith(f"{_AVERAGED}."):
            checkpoint.setdefault(_AVERAGED, {})[name.removeprefix(f"{_AVERAGED}.")] = value
        else:
            state[name] = value
    if "optimizer" in checkpoint:
        by_key = {}
        for key, rest in checkpoint["optimizer"].items():  # with names, which the optimizer matches as it loads
            by_key[key] = {
                **rest,
                "state": contents.optimizers[key].state,
                "param_groups": contents.optimizers[key].groups,
            }
        checkpoint["optimizer"] = by_key.get("", by_key)
    return checkpoint
