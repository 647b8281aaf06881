"""An OpenMMLab checkpoint dict in our sharded format. Weights and optimizers are stored under the model's names."""

from __future__ import annotations

import collections
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint import values, writer
from anyshard.checkpoint.contents import OptimizerRecord
from anyshard.checkpoint.reader import read_native
from anyshard.config import class_path
from anyshard.dropin.openmmlab.extras import members_of
from anyshard.dropin.openmmlab.standby import Standby
from anyshard.errors import ShardingError
from anyshard.state import parameters_of

# mmengine's second state dict. Its tensors are stored beside the model's, under this prefix.
_AVERAGED = "ema_state_dict"
_VERSIONS = "state_dict_metadata"


def write_folder(standby: Standby, checkpoint: dict[str, Any], folder: Path) -> None:
    """Rank 0 has placeholders for all that is split. Each rank writes its own ranges of those."""
    save_id, rest = writer.new_save_id(), dict(checkpoint)
    share, layout = writer.Share(save_id, 0), list[Any]()
    state = rest.pop("state_dict")
    rest[_VERSIONS] = getattr(state, "_metadata", {})
    averaged = {f"{_AVERAGED}.{name}": value for name, value in rest.pop(_AVERAGED, {}).items()}
    names, first_names, module_state = {}, dict[str, str](), {}
    for name, value in {**state, **averaged}.items():
        if not isinstance(value, torch.Tensor):
            module_state[name] = value
        elif (source := standby.source_behind(value)) is None:
            names[name] = name
            share.index["tensors"][name] = share.add_range(name, value.shape, 0, _checked(value, name))
        else:
            names[name] = first_names.setdefault(repr(source), name)
            layout += [(None, name, None, source)] * (names[name] == name)
    if "optimizer" in rest:
        saved = rest.pop("optimizer")
        by_key = {"": saved} if "param_groups" in saved else saved
        rest["optimizer"] = {key: _add_optimizer(standby, share, layout, key, each) for key, each in by_key.items()}

    def store(tensor: torch.Tensor) -> Any:
        return share.add_range("extra", tensor.shape, 0, _checked(tensor, "an entry of the checkpoint"))

    share.index.update(names=names, omitted=[], module_state=share.encode(module_state, "state_dict"))
    share.index["extras"] = [values.encode(rest, "checkpoint", store)]
    writer.prepare(folder)
    standby.ask("write", str(folder.absolute()), save_id, layout, share=share)
    writer.commit(folder, save_id, len(standby.tensors.roll_call.ranks))


def _checked(tensor: torch.Tensor, name: str) -> torch.Tensor:
    if tensor.is_floating_point() and tensor.numel() > 1 and tensor.isnan().all():
        raise ShardingError(
            f"{name!r} is all NaN. If a hook moved it or computed it from weights while saving, it had no values, "
            "since checkpoint_format='sharded' gathers none. Use checkpoint_format='stock'."
        )
    return tensor


def _add_optimizer(standby: Standby, share: writer.Share, layout: list[Any], key: str, saved: Any) -> dict[str, Any]:
    """Returns what else its dict has, such as a loss scale."""
    optimizer, rest = standby.tensors.optimizers[key], dict(saved)
    name_of = {local: name for name, local in parameters_of(standby.model).items()}
    members = members_of(optimizer)
    names = [name_of.get(local, f"parameter {position}") for position, local in enumerate(members)]
    groups = [{**group, "params": [names[number] for number in group["params"]]} for group in rest.pop("param_groups")]
    states = {}
    for number, state in rest.pop("state").items():
        name, plain, tensors = names[number], {}, {}
        for field, value in state.items():
            if (source := standby.source_behind(value)) is not None:
                layout.append((key, name, field, source))
            elif isinstance(value, torch.Tensor) and field != "step" and value.shape == members[number].shape:
                tensors[field] = share.add_range(f"{key}/{name}/{field}", value.shape, 0, value)
            else:
                plain[field] = value
        states[name] = {"values": share.encode(plain, "optimizer"), "tensors": tensors}
    entry = {"class": class_path(type(optimizer)), "groups": share.encode(groups, "optimizer"), "state": states}
    share.index["optimizers"][key] = entry
    return rest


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
        by_key = {key: {**rest, **_numbered(contents.optimizers[key])} for key, rest in checkpoint["optimizer"].items()}
        checkpoint["optimizer"] = by_key.get("", by_key)
    return checkpoint


def _numbered(record: OptimizerRecord) -> dict[str, Any]:
    numbers = {name: number for number, name in enumerate(name for group in record.groups for name in group["params"])}
    return {
        "state": {numbers[name]: state for name, state in record.state.items()},
        "param_groups": [{**group, "params": [numbers[name] for name in group["params"]]} for group in record.groups],
    }
