"""An optimizer's own state dict covers one rank's pieces. A stamp keeps it from being taken for another's.

Whole state, such as the plain model's optimizer gives, is cut to this rank's pieces as it is loaded.
"""

from __future__ import annotations

import functools
import weakref
import zlib
from collections.abc import Sequence
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.local import first_rank_state, optimizer_state
from anyshard.local.first_rank_state import OWN_LABELS
from anyshard.local.pieces import piece_of, split_piece
from anyshard.state import STAMP, WHOLE_STATE, ShardedParam, has_shape


def _stamp_of(group: dict[str, Any]) -> int | None:
    params = [param for param in map(split_piece, group["params"]) if param is not None]
    return zlib.crc32(repr([(param.start, param.stop) for param in params]).encode()) if params else None


def stamped(groups: Sequence[Sequence[torch.Tensor]], state: dict[str, Any]) -> dict[str, Any]:
    """A state dict that has been cut for this rank's optimizer, with those groups, is this rank's own too."""
    for saved, members in zip(state.get("param_groups", ()), groups):
        if (stamp := _stamp_of({"params": members})) is not None:
            saved[STAMP] = stamp
    return state


def _stamp_state_dicts(optimizer: Any) -> None:
    if hasattr(type(optimizer), "state_dict"):
        vars(optimizer).setdefault("state_dict", functools.partial(_state_dict, weakref.ref(optimizer)))


def _state_dict(reference: weakref.ref[Any], *args: Any, **kwargs: Any) -> Any:
    """The stamp goes in the groups, the only place that `load_state_dict` carries into a new optimizer."""
    optimizer: Any = reference()
    state = type(optimizer).state_dict(optimizer, *args, **kwargs)
    for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups):
        if (stamp := _stamp_of(group)) is not None and saved is not group:
            saved[STAMP] = stamp
    return first_rank_state.with_whole_state(optimizer, state)


def check(optimizer: Any) -> None:
    for group in optimizer.param_groups:
        if STAMP in group and group[STAMP] != _stamp_of(group):
            raise ShardingError(
                "This optimizer has loaded the state of another rank's pieces: optimizer.state_dict() covers only the "
                "rank that calls it. Use model.save(path, optimizer=optimizer) and model.load."
            )
        group.pop(STAMP, None)
    for piece, state in list(optimizer.state.items()):
        param = piece_of(piece)
        if param is not None and param.shape != piece.shape and _is_whole(param, state):
            raise ShardingError(
                f"This optimizer has whole state for {param.name!r}, as from before the model was wrapped. "
                "Call model.adopt(optimizer)."
            )
    _stamp_state_dicts(optimizer)


def _is_whole(param: ShardedParam, state: dict[str, Any]) -> bool:
    return any(has_shape(key, value, param.shape) for key, value in state.items())


def for_this_rank(optimizer: Any, state_dict: Any) -> Any:
    """What torch's `load_state_dict` is to get."""
    saved_groups, groups = state_dict.get("param_groups", ()), optimizer.param_groups
    if [len(group["params"]) for group in saved_groups] != [len(group["params"]) for group in groups]:
        return state_dict  # which it refuses
    pairs = (pair for saved, group in zip(saved_groups, groups) for pair in zip(saved["params"], group["params"]))
    params = {label: param for label, parameter in pairs if (param := split_piece(parameter))}
    if params:
        _stamp_state_dicts(optimizer)
    if OWN_LABELS in state_dict:
        state_dict = _unless_edited(state_dict)
    stamps, own_stamps = [group.get(STAMP) for group in saved_groups], [_stamp_of(group) for group in groups]
    if not any(stamps):
        return {**state_dict, "state": _own_part(state_dict["state"], params)}
    if WHOLE_STATE in state_dict and stamps != own_stamps:
        # In place, since a subclass may read the dict again. The whole state stays, so it still fits any rank.
        state_dict["state"] = _own_part(state_dict[WHOLE_STATE], params)
        state_dict.pop(OWN_LABELS, None)
        for group, stamp in zip(saved_groups, own_stamps):
            group.pop(STAMP, None)
            if stamp is not None:
                group[STAMP] = stamp
    return state_dict


def _own_part(states: dict[Any, Any], params: dict[Any, ShardedParam]) -> dict[Any, Any]:
    own = dict(states)
    for label, param in params.items():
        if _is_whole(param, own.get(label, {})):
            own[label] = optimizer_state.cut(param, own[label])
    return own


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

    def is_unchanged(state: dict[str, Any], other: dict[str, Any]) -> bool:
        if any(torch.is_tensor(each) and not each.numel() for each in state.values()):
            return True  # the piece is empty, so the whole state has nothing of it
        return state.keys() == other.keys() and all(is_start_of(state[key], other[key]) for key in state)

    has_same_labels = list(own) == state_dict[OWN_LABELS]
    if not has_same_labels or not all(is_unchanged(state, whole.get(label, {})) for label, state in own.items()):
        raise ShardingError(
            f"This optimizer state dict's 'state' was edited, and has only rank 0's pieces. Edit {WHOLE_STATE!r}, and "
            "load it as the 'state' beside the optimizer's own 'param_groups'. Or edit the state after loading."
        )
    return state_dict
