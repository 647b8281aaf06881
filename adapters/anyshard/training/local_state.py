"""An optimizer's own state dict covers one rank's pieces. This keeps it from being taken for another's."""

from __future__ import annotations

import weakref
import zlib
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.state import STAMP, find_param


def _stamp_of(group: dict[str, Any]) -> int | None:
    params = [param for param in map(find_param, group["params"]) if param is not None and param.is_split]
    return zlib.crc32(repr([(param.start, param.stop) for param in params]).encode()) if params else None


def _stamp_state_dicts(optimizer: Any) -> None:
    """The stamp goes in the groups, the only place that `load_state_dict` carries into a new optimizer."""
    reference = weakref.ref(optimizer)

    def state_dict(*args: Any, **kwargs: Any) -> Any:
        owner: Any = reference()
        state = type(owner).state_dict(owner, *args, **kwargs)
        for saved, group in zip(state.get("param_groups", ()), owner.param_groups):
            if (stamp := _stamp_of(group)) is not None and saved is not group:
                saved[STAMP] = stamp
        return state

    if hasattr(type(optimizer), "state_dict"):
        vars(optimizer).setdefault("state_dict", state_dict)


def check_state(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        if group.get(STAMP, _stamp_of(group)) != _stamp_of(group):
            raise ShardingError(
                "This optimizer has loaded the state of another rank's pieces: optimizer.state_dict() covers only the "
                "rank that calls it. Use model.save(path, optimizer=optimizer) and model.load."
            )
        group.pop(STAMP, None)
    for param in filter(None, map(find_param, list(optimizer.state))):
        shapes = [
            each.shape
            for key, each in optimizer.state.get(param.local, {}).items()
            if key != "step" and torch.is_tensor(each)
        ]
        if param.shape != param.local.shape and param.shape in shapes:
            raise ShardingError(
                f"This optimizer has whole state for {param.name!r}, as from before the model was wrapped. "
                "Call model.adopt(optimizer)."
            )
    _stamp_state_dicts(optimizer)
