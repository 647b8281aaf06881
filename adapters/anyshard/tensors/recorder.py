"""Records the elementwise operations and reductions of an optimizer's step, and runs them when a value is needed.

One by one, each would need a meeting or an expression, since the other ranks may not make it. Here nothing is written
until the ranks have met once, and compared their tapes. If those differ, each rank makes its calls in the usual way.
"""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import torch

from anyshard.patching import Function
from anyshard.ranks.signals import SIGNALS
from anyshard.tensors import dispatch, elementwise, protocols, reductions
from anyshard.tensors.deferred import Deferred
from anyshard.tensors.expressions import name_of
from anyshard.tensors.flushing import Flusher, RunningStep, StepMemory
from anyshard.tensors.recording import UNRECORDED
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tensor import (
    Args,
    GlobalTensor,
    Kwargs,
    global_tensors_in,
    intercept,
    requires_grad,
    run_function,
    tensors_in,
)
from anyshard.versions.autograd import is_autocasting
from anyshard.versions.subclasses import as_plain_tensors

#: A tape's results may take a rank as many bytes as its weights do, within these bounds. Few are alive at one time.
_LEAST_RESULTS, _MOST_RESULTS = 16 << 20, 256 << 20
#: Its copies of plain tensors may take this share of the weights, or these bytes if that is more.
_SHARE_OF_COPIES, _LEAST_COPIES = 1 / 8, 1 << 18
# The ways in which a function runs. The last two are not recorded, and the first of those needs whole tensors.
_DESCRIBE, _ALIAS, _COMPUTE, _EDIT, _CONVERT, _LISTS, _REDUCE, _GATHER, _OTHER = range(1, 10)


def _way_of(name: str) -> int:
    if name in dispatch.DESCRIBING:
        return _OTHER if name == "requires_grad_" else _DESCRIBE
    if name == "detach":
        return _ALIAS
    if name in ("to", "type_as", "conj", "contiguous"):  # each may give back its operand
        return _CONVERT
    if name in reductions.NAMES:
        return _REDUCE
    if name.startswith("_foreach_"):
        return _LISTS if elementwise.is_elementwise(name) else _OTHER
    if elementwise.is_elementwise(name):
        return _EDIT if dispatch.is_in_place(name) else _COMPUTE
    if name in protocols.HANDLERS or name in dispatch.TEMPLATE_POSITIONS or name == "__set__":
        return _OTHER
    return _GATHER


class Recorder:
    """From its making until it stops, it sees every torch function on global tensors. There is one at a time."""

    def __init__(self, like: GlobalStorage, step: RunningStep, memory: StepMemory) -> None:
        """`like` is one of the weights."""
        self._synchronizer: Synchronizer = like.synchronizer
        self._flusher, self._default_dtype = Flusher(like, step, memory), memory.default_dtype
        ranks, nbytes = like.split.team.size, step.nbytes
        self._most_results = min(max(nbytes, ranks * _LEAST_RESULTS), ranks * _MOST_RESULTS)
        self._most_copies = max(_SHARE_OF_COPIES * nbytes, _LEAST_COPIES)
        self._thread, self._lock = threading.get_ident(), threading.RLock()
        #: Above 0 while a call is made in the usual way, which may make others, and once it has stopped.
        self._pauses = 0
        self._ways: dict[Function, int] = {}
        self._synchronizer.recorder = self
        intercept(self._run_function)

    def flush(self) -> None:
        """For any code that looks at the tape's tensors."""
        # Another thread that has the turn may be keeping the holder of the lock waiting.
        if threading.get_ident() == self._thread or not self._synchronizer.turns.is_taken_here:
            self._flush(swaps=False)

    def stop(self) -> None:
        with self._lock:
            if self._synchronizer.recorder is not self:
                return
            try:
                self._flush(swaps=False)
            finally:
                self._synchronizer.recorder, self._pauses = None, self._pauses + 1
                intercept(None)

    def finish(self) -> bool:
        """As `stop`, where none of our code has a result in hand. Gives whether all whole ones have become plain."""
        try:
            self._flush(swaps=True)
        finally:
            self.stop()
        return self._flusher.swap_the_rest()

    def _flush(self, swaps: bool, needed: Sequence[Deferred] = (), are_needed_whole: bool = False) -> None:
        with SIGNALS, self._lock:
            self._pauses += 1
            try:
                self._flusher.flush(swaps, needed, are_needed_whole)
            finally:
                self._pauses -= 1

    def _run_function(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        way = self._ways.get(function) or self._ways.setdefault(function, _way_of(name_of(function)))
        if way == _DESCRIBE:
            if args and type(args[0]) is Deferred:
                with as_plain_tensors():
                    return function(*args, **kwargs)
            return dispatch.run_function(function, args, kwargs)
        if threading.get_ident() != self._thread:
            self.flush()
            return run_function(function, args, kwargs)
        if self._pauses:
            return self._run_as_usual(function, args, kwargs)
        with SIGNALS:
            with self._lock:
                recording = self._flusher.recording
                if recording.result_bytes > self._most_results or recording.copied_bytes > self._most_copies:
                    self._flush(swaps=True)
                    return function(*args, **kwargs)
                if self._pauses or not args or not self._can_record(args, kwargs):
                    result = UNRECORDED
                elif "out" in kwargs:
                    result = self._record_with_out(way, function, args, kwargs)
                elif way in (_COMPUTE, _EDIT):
                    result = recording.add_call(function, args, kwargs, way == _EDIT)
                else:
                    result = self._record_other(way, function, args, kwargs)
            return self._run_unrecorded(way, function, args, kwargs) if result is UNRECORDED else result

    def _can_record(self, args: Args, kwargs: Kwargs) -> bool:
        """Not if the call depends on a setting that the tape would run without."""
        if is_autocasting() or torch.is_inference_mode_enabled() or torch.get_default_dtype() != self._default_dtype:
            return False
        if (stream := self._flusher.stream) is not None and torch.cuda.current_stream(stream.device) != stream:
            return False
        return not (torch.is_grad_enabled() and any(map(requires_grad, tensors_in(args, kwargs))))

    def _record_with_out(self, way: int, function: Function, args: Args, kwargs: Kwargs) -> Any:
        """As the same call without it, and a copy."""
        recording, out = self._flusher.recording, kwargs["out"]
        rest = {name: value for name, value in kwargs.items() if name != "out"}
        if out is not None and not isinstance(out, GlobalTensor):
            return UNRECORDED
        result = recording.add_call(function, args, rest, False) if way == _COMPUTE else UNRECORDED
        if way == _REDUCE:
            result = self._record_other(way, function, args, rest)
        if out is None or result is UNRECORDED:
            return result
        if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
            return UNRECORDED
        return recording.add_call(torch.Tensor.copy_, (out, result), {}, True)

    def _record_other(self, way: int, function: Function, args: Args, kwargs: Kwargs) -> Any:
        recording, totals = self._flusher.recording, self._flusher.totals
        has_two_tensors = len(args) > 1 and isinstance(args[1], torch.Tensor)
        if way == _REDUCE and not has_two_tensors:
            if totals.known and type(args[0]) is not Deferred and isinstance(args[0], GlobalTensor):
                reduction = reductions.parse(function.__name__, args[1:], kwargs, args[0].dtype)
                if (total := totals.find(reduction, args[0])) is not None:
                    return total
            return recording.add_reductions(function, args, kwargs)
        if way == _CONVERT and has_two_tensors:
            return args[0].to(args[1].device, args[1].dtype, *args[2:], **kwargs)
        if way == _CONVERT or (way == _REDUCE and function.__name__ in ("max", "min") and not kwargs):
            return recording.add_call(function, args, kwargs, False)
        if way == _LISTS:
            return recording.add_list_call(function, args, kwargs)
        if way == _ALIAS and type(args[0]) is Deferred:
            return recording.add_alias(args[0])
        return UNRECORDED

    def _run_unrecorded(self, way: int, function: Function, args: Args, kwargs: Kwargs) -> Any:
        tensors = tensors_in(args, kwargs)
        if results := [each for each in tensors if type(each) is Deferred]:
            is_beside_plain = any(not isinstance(each, GlobalTensor) and each.dim() for each in tensors)
            self._flush(True, results, way in (_GATHER, _REDUCE) or (way in (_COMPUTE, _EDIT) and is_beside_plain))
        return self._run_as_usual(function, args, kwargs)

    def _run_as_usual(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        if not global_tensors_in(args, kwargs):  # they have all become plain
            return function(*args, **kwargs)
        with self._lock:
            self._pauses += 1
        try:
            return run_function(function, args, kwargs)
        finally:
            with self._lock:
                self._pauses -= 1
