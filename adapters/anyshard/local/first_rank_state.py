"""Lets a script save `optimizer.state_dict()` on the first rank alone, and load that on all, as fairscale's clients do.

Each step and each load ends with a meeting, at which every rank notes its state. The first rank's state dict then has
its own pieces, as each rank's has, and the whole state under one more key. It reads the others' as any rank reads
alone, so they make no call for that.
"""

from __future__ import annotations

import dataclasses
import itertools
import warnings
import weakref
from typing import Any

import torch

from anyshard.local.optimizer_state import on_host
from anyshard.local.pieces import split_piece
from anyshard.state import WHOLE_STATE, ShardedParam, ShardedState, State, state_of_param
from anyshard.tensors.expressions import digest
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.training.optimizers import members_of

#: Beside the whole state, the labels of which the first rank had pieces.
OWN_LABELS = "anyshard_own_labels"
_RESPONDER = "optimizer states"
#: By the position of the parameter in the optimizer.
_States = dict[int, State]


@dataclasses.dataclass
class _Noted:
    """An optimizer's state at a meeting. It outlives the optimizer, since the first rank may have yet to save."""

    optimizer: weakref.ref[Any]
    states: _States
    versions: list[int]
    is_changing: bool = False
    #: The round in which the optimizer was found dead.
    dead_since: int | None = None

    def states_now(self) -> _States:
        optimizer = self.optimizer()
        return self.states if optimizer is None else _states_of(optimizer)

    def is_edited(self) -> bool:
        """A trainer that has finished moves its state to the CPU, which is no edit."""
        then, now = _tensors_in(self.states), _tensors_in(self.states_now())
        if len(now) != len(then) or [each._version for each in then] != self.versions:
            return True
        return not all(new is old or _are_equal(new, old) for new, old in zip(now, then))


class _Notes:
    """Of all optimizers on a process group, each under a number that is the same on all ranks."""

    def __init__(self) -> None:
        self.noted: dict[int, _Noted] = {}
        self.numbers = itertools.count()

    def answer(self, number: int) -> tuple[_States, bool] | None:
        """With whether the script has edited them since. None if they cannot be had."""
        noted = self.noted.get(number)
        if noted is None:
            return None
        was_edited = noted.is_edited()
        states = {position: on_host(state) for position, state in noted.states_now().items()}
        # A step or an edit may have begun meanwhile.
        return None if noted.is_changing or noted.is_edited() != was_edited else (states, was_edited)


_NOTES: weakref.WeakKeyDictionary[Synchronizer, _Notes] = weakref.WeakKeyDictionary()
_NUMBERS: weakref.WeakKeyDictionary[Any, tuple[Synchronizer, int]] = weakref.WeakKeyDictionary()
#: With whether the first rank's state dict is to have the whole state.
_MODELS: weakref.WeakKeyDictionary[ShardedState, bool] = weakref.WeakKeyDictionary()


def offer(sharded: ShardedState) -> None:
    """For the optimizers of this model. Call it on all ranks."""
    _MODELS[sharded] = True


def withdraw(sharded: ShardedState) -> None:
    """The script saves in another way, perhaps because no rank has room for the whole state."""
    if sharded in _MODELS:
        _MODELS[sharded] = False


def note_change(optimizer: Any) -> None:
    """A step or a load is about to write to its state."""
    if optimizer in _NUMBERS:
        synchronizer, number = _NUMBERS[optimizer]
        _NOTES[synchronizer].noted[number].is_changing = True


def publish(optimizer: Any, call: str) -> None:
    """On all ranks, after a step or a load."""
    if not _MODELS:
        return
    params = _split_members(optimizer)
    models = {state_of_param(param) for param in {param.owner: param for param in params.values()}.values()}
    synchronizers = {sharded.synchronizer for sharded in models}
    if len(synchronizers) != 1 or not all(sharded in _MODELS for sharded in models):
        return
    (synchronizer,) = synchronizers
    assert synchronizer is not None
    notes = synchronizer.responders[_RESPONDER] = _NOTES.setdefault(synchronizer, _Notes())
    known = _NUMBERS.pop(optimizer, None)
    key = known and known[1], digest([(position, param.name) for position, param in params.items()])
    with synchronizer.writing_shards(call, [each.number for each in models], key, needs_gradients=False) as are_alike:
        if known is not None:
            del notes.noted[known[1]]
        if are_alike:
            number, states = next(notes.numbers), _states_of(optimizer)
            notes.noted[number] = _Noted(
                weakref.ref(optimizer), states, [each._version for each in _tensors_in(states)]
            )
            _NUMBERS[optimizer] = synchronizer, number


def forget_dead(sharded: ShardedState) -> None:
    """Once all ranks have met since an optimizer's end, the first can no longer be saving it."""
    if sharded.synchronizer is None or sharded.synchronizer not in _NOTES:
        return
    noted, now = _NOTES[sharded.synchronizer].noted, sharded.synchronizer.round
    for number, each in list(noted.items()):
        if each.dead_since is None and each.optimizer() is None:
            each.dead_since = now
        elif each.dead_since is not None and each.dead_since < now:
            del noted[number]


def with_whole_state(optimizer: Any, saved: dict[str, Any]) -> dict[str, Any]:
    """`saved` is this rank's own state dict."""
    params = _split_members(optimizer)
    is_wanted = all(_MODELS.get(state_of_param(each)) and each.topology.everyone.rank == 0 for each in params.values())
    if not params or not is_wanted or "state" not in saved:
        return saved
    if not saved["state"] and optimizer not in _NUMBERS:  # before the first step or load
        return {**saved, WHOLE_STATE: {}}
    if (whole := _assemble(optimizer, params)) is None:
        warnings.warn(
            "anyshard: this optimizer.state_dict() has rank 0's pieces alone, since the other ranks are not at the "
            "same step, or have edited their state since. To load it on all ranks, take it after optimizer.step(), and "
            "before the next backward or edit, which a barrier ensures.",
            stacklevel=3,
        )
        return saved
    whole.update({label: state for label, state in saved["state"].items() if label not in params})
    return {**saved, WHOLE_STATE: whole, OWN_LABELS: [label for label, state in saved["state"].items() if state]}


def _assemble(optimizer: Any, params: dict[int, ShardedParam]) -> _States | None:
    if optimizer not in _NUMBERS:
        return None
    (synchronizer, number), whole, were_edited = _NUMBERS[optimizer], _States(), set[bool]()
    for rank in sorted({rank for param in params.values() for rank in param.topology.shard.ranks}):
        (answer,) = synchronizer.ask([rank], _RESPONDER, number)  # one at a time, for memory
        if answer is None:
            return None
        states, was_edited = answer
        were_edited.add(was_edited)
        for position, param in params.items():
            holders = param.topology.shard.ranks
            start, stop = param.layout.span(param.slot, holders.index(rank)) if rank in holders else (0, 0)
            if states.get(position) and stop > start:
                _fill(whole.setdefault(position, {}), states[position], param.shape, start, stop)
    return whole if len(were_edited) == 1 else None


def _fill(whole: State, state: State, shape: torch.Size, start: int, stop: int) -> None:
    for key, value in state.items():
        if key != "step" and torch.is_tensor(value) and value.shape == (stop - start, *[1] * (len(shape) - 1)):
            if key not in whole:
                whole[key] = value.new_zeros(shape)
            whole[key].view(-1)[start:stop] = value.view(-1)
        else:
            whole.setdefault(key, value)


def _split_members(optimizer: Any) -> dict[int, ShardedParam]:
    return {position: param for position, param in enumerate(map(split_piece, members_of(optimizer))) if param}


def _states_of(optimizer: Any) -> _States:
    members = enumerate(members_of(optimizer))
    return {position: dict(optimizer.state.get(each, {})) for position, each in members if split_piece(each)}


def _tensors_in(states: _States) -> list[torch.Tensor]:
    return [each for state in states.values() for each in state.values() if isinstance(each, torch.Tensor)]


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    return first.dtype == second.dtype and torch.equal(first.cpu(), second.cpu())
