"""Runs the step of an optimizer of which nothing is known, with its operations recorded."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Callable

import torch

from anyshard import nested
from anyshard.state import ShardedParam, state_of_param, weight_of
from anyshard.tensors.deferred import Deferred
from anyshard.tensors.flushing import StepMemory
from anyshard.tensors.recorder import Recorder
from anyshard.tensors.storage import Split
from anyshard.tensors.tensor import GlobalTensor
from anyshard.training.on_shards import split_plain_state
from anyshard.training.slow_steps import finish_counting, start_counting
from anyshard.versions.optim import allow_foreach

_MEMORIES: weakref.WeakKeyDictionary[Any, StepMemory] = weakref.WeakKeyDictionary()
_LOCK = threading.Lock()
_running: RecordedStep | None = None


def start_step(optimizer: Any, params: Sequence[ShardedParam]) -> RecordedStep | None:
    """With its global parameters. It ends the recording of this thread's last step, such as an outer optimizer's."""
    global _running
    if (last := _running) is not None:
        stop_recording(last.optimizer)
    split = [param for param in params if param.is_split]
    with _LOCK:
        if _running is not None or not split:  # only one thread at a time records
            return None
        start_counting(optimizer, split)
        _running = RecordedStep(optimizer, split)
        return _running


def finish_step(optimizer: Any) -> None:
    """Once for each `start_step`, unless the step has failed."""
    if _running is not None:
        stop_recording(optimizer)
    finish_counting(optimizer)


def stop_recording(optimizer: Any) -> None:
    global _running
    step = _running
    if step is None or step.optimizer is not optimizer:
        return
    if step.thread is threading.current_thread() or not step.thread.is_alive():
        try:
            step.finish()
        finally:
            _running = None


class RecordedStep:
    def __init__(self, optimizer: Any, params: Sequence[ShardedParam]) -> None:
        self.optimizer, self._params, self.thread = optimizer, params, threading.current_thread()
        self._weight = weight_of(params[0]).storage
        self._synchronizer = self._weight.synchronizer
        self.nbytes = sum(weight_of(param).storage.nbytes for param in params)
        self._places = {id(param.split): place for place, param in enumerate(params)}
        self._memory = _MEMORIES.get(optimizer) or _MEMORIES.setdefault(optimizer, StepMemory())
        self._memory.count = 0
        self._recorder: Recorder | None = None
        #: Its state may have come to be whole.
        self._last_whole: ShardedParam | None = None
        self._has_stand_ins = False
        allow_foreach(Deferred)
        self._resume()

    def around_closure(self, closure: Callable[..., Any]) -> Callable[..., Any]:
        """The model runs in it, and is no part of the step."""

        @functools.wraps(closure)
        def run(*args: Any, **kwargs: Any) -> Any:
            if _running is not self:
                return closure(*args, **kwargs)
            self._pause()
            try:
                with self._synchronizer.slow_path.outside_optimizer():
                    return closure(*args, **kwargs)
            finally:
                if _running is self:
                    self._resume()

        return run

    def finish(self) -> None:
        self._pause()
        self.note_whole(None)
        if self._has_stand_ins:
            nested.replace_in_place(self.optimizer.state, _as_plain, enters_objects=False)

    def _resume(self) -> None:
        synchronizer = self._synchronizer
        states = [state_of_param(param) for param in {param.owner: param for param in self._params}.values()]
        # The model would then run with no meeting, and so before the tape.
        if synchronizer.is_reducing or any(each.summoned is not None or each.scheduler.is_busy for each in states):
            return
        if any(each.__class__ is not type(each) for each in self.weights()):
            return  # it passes for a DTensor, whose reductions are of another kind
        for sharded in states:
            sharded.scheduler.before_step()
        self._recorder = Recorder(self._weight, self, self._memory)

    def _pause(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            self._has_stand_ins |= not recorder.finish()

    # For the recorder

    def weights(self) -> list[Any]:
        return [param.parameter for param in self._params]

    def gradients(self) -> list[Any]:
        return [each for weight in self.weights() if (each := weight.grad) is not None]

    def following(self, split: Split) -> Iterator[list[Any]]:
        for param in self._params[self._places.get(id(split), len(self._params)) + 1 :]:
            if (gradient := param.parameter.grad) is not None:
                yield [param.parameter, gradient, *self._state_of(param).values()]

    def is_state(self, split: Split, tensor: torch.Tensor) -> bool:
        return any(each is tensor for each in self._state_of(self._param_with(split)).values())

    def note_whole(self, split: Split | None, has_met: bool = False) -> None:
        """The optimizer has gone on to another parameter, so what it has kept of the last one is split again."""
        last, self._last_whole = self._last_whole, self._param_with(split)
        if (cost := self._synchronizer.slow_path.optimizer_step) is not None:
            cost.made_whole += has_met
        if last is not None and last is not self._last_whole:
            split_plain_state(last.parameter, self._state_of(last))

    def _param_with(self, split: Split | None) -> ShardedParam | None:
        return self._params[self._places[id(split)]] if id(split) in self._places else None

    def _state_of(self, param: ShardedParam | None) -> dict[str, Any]:
        entries = None if param is None else self.optimizer.state.get(param.parameter)
        return entries if isinstance(entries, dict) else {}


def _as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """Before torch 2.2 a result cannot become plain in place."""
    plain = tensor._anyshard_view.plain if isinstance(tensor, GlobalTensor) else None
    return tensor if plain is None else plain
