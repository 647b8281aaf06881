"""Moving averages of pieces stay pieces in memory, and are whole tensors in a state dict."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from anyshard.dropin.openmmlab.extras import Shadows, extras_of
from anyshard.dropin.openmmlab.holdings import Holdings
from anyshard.dropin.openmmlab.standby import Standby
from anyshard.runtime.engine import Engine


def keep_whole_in_state_dict(engine: Engine, saver: nn.Module, loader: nn.Module, shadows: Shadows, path: str) -> None:
    """`shadows` has the keys of `loader`, which `saver` contains under the prefix `path`."""

    def make_whole(module: nn.Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
        names = [name for name in shadows() if prefix + path + name in state]
        if not names:
            return
        standby = Standby.acting()
        holdings = standby.holdings if standby else Holdings([engine], {})
        if standby is None:
            holdings.roll_call.meet("state_dict()")
        number = holdings.shadows_number(shadows)
        wholes = (standby.fetch if standby else holdings.gather)([["shadow", number, name] for name in names], "cpu")
        state.update({prefix + path + name: whole for name, whole in zip(names, wholes)})

    def cut(state: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, (weight, part) in shadows().items():
            value = state.get(prefix + name)
            if isinstance(value, torch.Tensor) and value.shape == weight.shape and part.shape == weight.piece.shape:
                state[prefix + name] = weight.shaped(value.reshape(-1)[weight.start : weight.stop])

    extras_of(engine).shadows.append(shadows)
    saver._register_state_dict_hook(make_whole)
    loader._register_load_state_dict_pre_hook(cut)


def split_tensors(engine: Engine) -> set[int]:
    """The ids of the shadows whose values differ between ranks on purpose."""
    return {id(part) for shadows in extras_of(engine).shadows for _, part in shadows().values()}
