"""Moving averages of shards stay shards in memory, and are whole tensors in a state dict."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from anyshard.dropin.openmmlab.extras import extras_of
from anyshard.dropin.openmmlab.standby import Standby
from anyshard.state import Averages, ShardedState


def keep_whole_in_state_dict(
    sharded: ShardedState, saver: nn.Module, loader: nn.Module, averages: Averages, path: str
) -> None:
    """`averages` has the keys of `loader`, which `saver` contains under the prefix `path`."""

    def make_whole(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        names = [name for name in averages() if prefix + path + name in state]
        if names and Standby.acting:
            state.update({prefix + path + name: Standby.acting.loan[averages, name] for name in names})
        elif names:
            sharded.topology.roll_call.barrier("state_dict()")
            parts = averages()
            state.update({prefix + path + name: parts[name][0].gather(parts[name][1]).cpu() for name in names})

    def cut(state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, (param, part) in averages().items():
            value = state.get(prefix + name)
            if isinstance(value, torch.Tensor) and value.shape == param.shape and part.shape == param.local.shape:
                state[prefix + name] = param.shaped(param.cut(value))

    extras_of(sharded).averages.append(averages)
    saver._register_state_dict_hook(make_whole)
    loader._register_load_state_dict_pre_hook(cut)


def split_tensors(sharded: ShardedState) -> set[int]:
    """The ids of the averages whose values differ between ranks on purpose."""
    return {id(part) for averages in extras_of(sharded).averages for _, part in averages().values()}
