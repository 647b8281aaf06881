"""Lets a script save `optimizer.state_dict()` on the first rank alone, and load that on all.

The first rank's state dict has its own pieces, as each rank's has, and the whole state under one more key. The other
ranks make no call for that: they answer over the side channel, from the state that their last step has left.
`training/local_state.py` takes each rank's pieces from it again.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import itertools
import threading
import time
import warnings
import weakref
import zlib
from typing import Any

import torch

from anyshard.patching import Function, Patches
from anyshard.ranks.channel import Channel
from anyshard.ranks.ending import watch_exit_status
from anyshard.state import WHOLE_STATE, ShardedParam, ShardedState
from anyshard.training.local_state import OWN_LABELS, split_piece
from anyshard.training.optimizers import members_of
from anyshard.versions.optim import around_every_step

_SECONDS_BETWEEN_REQUESTS = 0.02
#: That the first rank waits for the others to edit their state, if it has edited its own.
_SECONDS_FOR_EDITS = 30
#: Of an optimizer on all ranks: a digest of what it trains, and how many such came before it.
_Key = tuple[int, int]


@dataclasses.dataclass
class _Tracked:
    """One optimizer on one rank. It outlives the optimizer there, since the first rank may have yet to save."""

    key: _Key
    exchange: _Exchange
    optimizer: weakref.ref[Any]
    #: The computation may be waiting, in a collective, for the very rank that asks.
    stream: Any
    #: Steps and loads so far.
    changes: int = 0
    is_changing: bool = False
    #: A step with a closure writes nothing before its backward, for which it needs the first rank.
    has_closure: bool = False
    last_states: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    #: The state's tensors after the last change, and their versions.
    marks: list[tuple[weakref.ref[torch.Tensor], int]] = dataclasses.field(default_factory=list)

    def is_edited(self) -> bool:
        """By the script, since the last step or load."""
        return not self._are_marked(_tensors_of(self.states()))

    def has_same_values(self) -> bool:
        """A trainer that has finished moves its state to the CPU, while the first rank may still be saving."""
        now, last = _tensors_of(self.states()), _tensors_of(self.last_states)
        return (
            self._are_marked(last)
            and len(now) == len(last)
            and all(new.dtype == old.dtype and torch.equal(new.cpu(), old.cpu()) for new, old in zip(now, last))
        )

    def _are_marked(self, tensors: list[torch.Tensor]) -> bool:
        return len(tensors) == len(self.marks) and all(
            mark() is each and version == each._version for (mark, version), each in zip(self.marks, tensors)
        )

    def states(self) -> list[dict[str, Any]]:
        """By index. A parameter that is whole on each rank has none here."""
        if (optimizer := self.optimizer()) is None:
            return self.last_states
        return [optimizer.state.get(each, {}) if split_piece(each) else {} for each in members_of(optimizer)]

    def is_at(self, changes: int) -> bool:
        return (not self.is_changing or self.has_closure) and self.changes == changes


class _Exchange:
    """One for all optimizers on a process group."""

    def __init__(self, channel: Channel) -> None:
        self._channel, self._requests = weakref.proxy(channel), itertools.count()
        self._records: dict[_Key, _Tracked] = {}
        self._counts: collections.Counter[int] = collections.Counter()
        self._request, self._answered, self._outcome = -1, threading.Event(), ""
        self._received: dict[int, dict[str, Any]] = {}
        channel.handlers.update(
            state_wanted=lambda _, request: self._channel.in_background(functools.partial(self._answer, *request)),
            state_unwanted=lambda _, key: self._records.pop(key, None),  # type: ignore[arg-type]
            state_part=self._on_part,
            state_sent=self._on_sent,
        )

    def add(self, optimizer: Any, params: list[ShardedParam]) -> _Tracked:
        digest = zlib.crc32(repr((type(optimizer).__name__, [param.name for param in params])).encode())
        key, device = (digest, self._counts[digest]), params[0].topology.device
        self._counts[digest] += 1
        if self._channel.rank == 0:
            goodbye = functools.partial(self._channel.tell_each, "state_unwanted", key)
            weakref.finalize(optimizer, self._channel.in_background, goodbye).atexit = False
            return _Tracked(key, self, weakref.ref(optimizer), None)
        stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._records[key] = _Tracked(key, self, weakref.ref(optimizer), stream)
        return self._records[key]

    def fetch(self, rank: int, record: _Tracked, timeout: float) -> dict[int, dict[str, Any]] | None:
        """That rank's states by index, after as many changes as here. None if it cannot give them."""
        channel, is_edited = self._channel, record.is_edited()
        deadline = time.monotonic() + (min(timeout, _SECONDS_FOR_EDITS) if is_edited else timeout)
        while time.monotonic() < deadline and channel.is_listening:
            self._request, self._received, self._outcome = next(self._requests), {}, "behind"
            self._answered.clear()
            channel.send(
                channel.ranks.index(rank), "state_wanted", (self._request, record.key, record.changes, is_edited)
            )
            channel.wait(self._answered, timeout, lambda: not channel.is_listening)
            if self._outcome != "behind":
                received, self._received = self._received, {}
                return received if self._outcome == "complete" else None
            time.sleep(_SECONDS_BETWEEN_REQUESTS)
        return None

    def _answer(self, request: int, key: _Key, changes: int, is_edited: bool) -> None:
        record, outcome = self._records.get(key), "behind"
        is_unedited = record is not None and record.is_at(changes) and record.marks and not record.is_edited()
        if record is not None and record.changes >= changes and not (is_edited and is_unedited):
            with contextlib.nullcontext() if record.stream is None else torch.cuda.stream(record.stream):
                for index, state in enumerate(record.states() if record.is_at(changes) else ()):
                    self._channel.send(0, "state_part", (request, index, _on_host(state)))
                # A step or an edit may have begun meanwhile.
                is_alike = is_edited or not record.is_edited() or record.has_same_values()
            outcome = "complete" if is_alike and record.is_at(changes) else "ahead"
        self._channel.send(0, "state_sent", (request, outcome))

    def _on_part(self, peer: int, part: tuple[int, int, dict[str, Any]]) -> None:
        if part[0] == self._request:
            self._received[part[1]] = part[2]

    def _on_sent(self, peer: int, answer: tuple[int, str]) -> None:
        if answer[0] == self._request:
            self._outcome = answer[1]
            self._answered.set()


_EXCHANGES: weakref.WeakKeyDictionary[Channel, _Exchange] = weakref.WeakKeyDictionary()
_RECORDS: weakref.WeakKeyDictionary[Any, _Tracked] = weakref.WeakKeyDictionary()
#: With whether the first rank's state dict is to have the whole state.
_MODELS: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()


def offer(sharded: ShardedState) -> None:
    """For the optimizers of this model. Call it on all ranks."""
    _patch_optimizers()
    channel = sharded.topology.watchdog.channel
    if channel is not None and sharded.config.parameters == "local":
        _MODELS[sharded] = True
        if channel not in _EXCHANGES:
            _EXCHANGES[channel] = _Exchange(channel)
            sharded.topology.roll_call.barrier("Wrapping")  # all handlers are in place


def withdraw(sharded: ShardedState) -> None:
    """The script saves by a way of fairscale's, perhaps because no rank has room for the whole state."""
    if sharded in _MODELS:
        _MODELS[sharded] = False


@functools.cache
def _patch_optimizers() -> None:
    patches = Patches()
    patches.wrap(torch.optim.Optimizer, "state_dict", _state_dict)
    patches.wrap(torch.optim.Optimizer, "load_state_dict", _count_load)
    around_every_step(_begin_step, _end_change)


def _record_of(optimizer: Any) -> _Tracked | None:
    if optimizer not in _RECORDS:
        params = list(filter(None, map(split_piece, members_of(optimizer))))
        watchdogs = {param.topology.watchdog for param in params}
        if len(watchdogs) != 1 or not all(param.owner in _MODELS for param in params):
            return None
        if (watchdog := watchdogs.pop()).channel is None:
            return None
        watch_exit_status()  # a rank that has failed must not wait
        watchdog.outlasts_first = True
        _RECORDS[optimizer] = _EXCHANGES[watchdog.channel].add(optimizer, params)
    return _RECORDS[optimizer]


def _begin_step(optimizer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    if record := _record_of(optimizer):
        record.has_closure = any(map(callable, (*args[1:2], kwargs.get("closure"))))
        record.is_changing = True


def _end_change(optimizer: Any, *_: Any) -> None:
    if record := _RECORDS.get(optimizer):
        record.last_states = record.states()
        record.marks = [(weakref.ref(each), each._version) for each in _tensors_of(record.last_states)]
        if record.stream is not None:
            record.stream.wait_stream(torch.cuda.current_stream(record.stream.device))
        record.changes += 1
        record.is_changing = False


def _tensors_of(states: list[dict[str, Any]]) -> list[torch.Tensor]:
    return [each for state in states for each in [*state.values()] if torch.is_tensor(each)]


def _on_host(state: dict[str, Any]) -> dict[str, Any]:
    return {
        key: each.detach().to("cpu", copy=True) if torch.is_tensor(each) else each for key, each in [*state.items()]
    }


def _state_dict(stock: Function, optimizer: Any) -> Any:
    saved = stock(optimizer)
    params = {index: param for index, param in enumerate(map(split_piece, members_of(optimizer))) if param}
    if not params or not all(_MODELS.get(each.owner) and each.topology.everyone.rank == 0 for each in params.values()):
        return saved
    if (record := _RECORDS.get(optimizer)) is None:  # before the first step or load
        return saved if saved["state"] else {**saved, WHOLE_STATE: {}}
    if record.is_changing or (whole := _assemble(record, params, saved["state"])) is None:
        warnings.warn(
            "anyshard: this optimizer.state_dict() has rank 0's pieces alone, since the other ranks are not at the "
            "same step, or have edited their state since. To load it on all ranks, take it after optimizer.step(), and "
            "before the next backward or edit, which a barrier ensures.",
            stacklevel=3,
        )
        return saved
    return {**saved, WHOLE_STATE: whole, OWN_LABELS: [label for label, state in saved["state"].items() if state]}


def _assemble(record: _Tracked, params: dict[int, ShardedParam], own: dict[int, Any]) -> dict[int, Any] | None:
    whole = {index: state for index, state in own.items() if index not in params}
    topology = next(iter(params.values())).topology
    for rank in sorted({rank for param in params.values() for rank in param.topology.shard.ranks}):
        is_here = rank == topology.everyone.ranks[0]
        if (states := own if is_here else record.exchange.fetch(rank, record, topology.roll_call.timeout)) is None:
            return None
        for index, param in params.items():
            ranks = param.topology.shard.ranks
            start, stop = param.layout.span(param.slot, ranks.index(rank)) if rank in ranks else (0, 0)
            if states.get(index) and stop > start:
                _fill(whole.setdefault(index, {}), _on_host(states[index]), param.shape, start, stop)
    return whole


def _fill(whole: dict[str, Any], state: dict[str, Any], shape: torch.Size, start: int, stop: int) -> None:
    for key, value in state.items():
        if key != "step" and torch.is_tensor(value) and value.shape == (stop - start, *[1] * (len(shape) - 1)):
            if key not in whole:
                whole[key] = value.new_zeros(shape)
            whole[key].view(-1)[start:stop] = value.view(-1)
        else:
            whole.setdefault(key, value)


def _count_load(stock: Function, optimizer: Any, state_dict: Any) -> Any:
    if record := _record_of(optimizer):
        record.has_closure, record.is_changing = False, True
    try:
        return stock(optimizer, state_dict)
    finally:
        _end_change(optimizer)
