"""An optimizer's own state dict covers one rank's pieces. This keeps it from being taken for another's.

Whole state, such as the plain model's optimizer gives, is cut to this rank's pieces as it is loaded.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import STAMP, WHOLE_STATE, ShardedParam, cut_state, find_param

#: Beside the whole state, the labels of which the first rank had pieces.
OWN_LABELS = "anyshard_own_labels"


def split_piece(parameter: object) -> ShardedParam | None:
    """None unless it is this rank's piece of a parameter that is split."""
    param = find_param(parameter)
    return param if param is not None and param.is_split and not param.is_global else None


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


@functools.cache
def cut_whole_state_on_loading() -> None:
    Patches().wrap(torch.optim.Optimizer, "load_state_dict", _load_state_dict)


def _load_state_dict(stock: Function, optimizer: Any, state_dict: Any) -> Any:
    saved_groups, groups = state_dict.get("param_groups", ()), optimizer.param_groups
    if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in groups]:
        return stock(optimizer, state_dict)  # which refuses it
    pairs = (pair for saved, group in zip(saved_groups, groups) for pair in zip(saved["params"], group["params"]))
    params = {label: param for label, parameter in pairs if (param := split_piece(parameter))}
    if params:
        _stamp_state_dicts(optimizer)
    if OWN_LABELS in state_dict:
        state_dict = _unless_edited(state_dict)
    stamps = [group.get(STAMP) for group in saved_groups]
    if not any(stamps):
        return stock(optimizer, {**state_dict, "state": _own_part(state_dict["state"], params)})
    own_stamps = [_stamp_of(group) if any(map(split_piece, group["params"])) else None for group in groups]
    if WHOLE_STATE in state_dict and stamps != own_stamps:
        # In place, since a subclass may read the dict again. The whole state stays, so it still fits any rank.
        state_dict["state"] = _own_part(state_dict[WHOLE_STATE], params)
        state_dict.pop(OWN_LABELS, None)
        for group, stamp in zip(saved_groups, own_stamps):
            group.pop(STAMP, None)
            group.update({} if stamp is None else {STAMP: stamp})
    return stock(optimizer, state_dict)


def _unless_edited(state_dict: Any) -> Any:
    """The other ranks load from the whole state, and would miss an edit of the first rank's pieces."""
    own, whole = {label: state for label, state in state_dict["state"].items() if state}, state_dict[WHOLE_STATE]
    if state_dict[OWN_LABELS] and not own:
        return {**state_dict, WHOLE_STATE: {}}

    def is_start_of(value: Any, other: Any) -> bool:
        if not (torch.is_tensor(value) and torch.is_tensor(other)):
            return type(value) is type(other) and (not isinstance(value, (int, float)) or value == other)
        start = other.reshape(-1)[: value.numel()].to(value)
        return len(start) == value.numel() and torch.allclose(value.reshape(-1), start, 0, 0, equal_nan=True)

    is_same = list(own) == state_dict[OWN_LABELS] and all(
        state.keys() == whole.get(label, {}).keys() and all(is_start_of(state[k], whole[label][k]) for k in state)
        for label, state in own.items()
    )
    if not is_same:
        raise ShardingError(
            f"This optimizer state dict's 'state' was edited, and has only rank 0's pieces. Edit {WHOLE_STATE!r}, and "
            "load it as the 'state' beside the optimizer's own 'param_groups'. Or edit the state after loading."
        )
    return state_dict


def _own_part(states: dict[Any, Any], params: dict[Any, ShardedParam]) -> dict[Any, Any]:
    """Any state that is not whole stays as it is."""
    own = dict(states)
    for label, param in params.items():
        values = (each for key, each in own.get(label, {}).items() if key != "step" and torch.is_tensor(each))
        if any(each.shape == param.shape for each in values):
            state = own.pop(label)
            own.update({label: cut_state(param, state)} if param.shard.numel() else {})
    return own
