"""Runs the tapes of one step, and turns the results that other code has into real tensors."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from anyshard.ranks.signals import SIGNALS
from anyshard.tensors import deferred, playing
from anyshard.tensors.deferred import Deferred
from anyshard.tensors.foresight import Buckets, Stepped, TotalsAhead
from anyshard.tensors.forms import Forms
from anyshard.tensors.recording import Recording
from anyshard.tensors.storage import GlobalStorage, Split
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tape import Tape, Value
from anyshard.tensors.tensor import Cell, GlobalTensor, GlobalView, make
from anyshard.versions.autograd import is_autocasting, outside_autograd

_CALL = "optimizer.step()"
#: Of the results that are whole at one time.
_MOST_WHOLE = 4
_Results = dict[Value, list[Deferred]]


class RunningStep(Stepped, Protocol):
    def is_state(self, split: Split, tensor: torch.Tensor) -> bool: ...

    def note_whole(self, split: Split, has_met: bool) -> None:
        """A result that was split in that way is whole now, and so is what is computed from it."""


@dataclasses.dataclass
class StepMemory:
    """What one step leaves for the next. It has no tensor's data."""

    forms: Forms = dataclasses.field(default_factory=Forms)
    tapes: dict[int, Tape] = dataclasses.field(default_factory=lambda: collections.defaultdict(Tape))
    #: How many of them this step has run.
    count: int = 0
    #: Forms and tapes hold only for this one.
    default_dtype: torch.dtype = dataclasses.field(default_factory=torch.get_default_dtype)


class Flusher:
    def __init__(self, like: GlobalStorage, step: RunningStep, memory: StepMemory) -> None:
        self._synchronizer: Synchronizer = like.synchronizer
        self._like, self._step, self._memory = like, step, memory
        self._device = like.split.topology.device
        self.stream = torch.cuda.current_stream(self._device) if self._device.type == "cuda" else None
        self.totals, self._buckets = TotalsAhead(self._synchronizer, step), Buckets(self._synchronizer, step)
        self.recording = Recording(self._synchronizer, memory.forms, memory.tapes[memory.count])
        self._whole: list[weakref.ref[torch.Tensor]] = []
        self._standing_for: list[weakref.ref[Any]] = []

    def flush(self, swaps: bool, needed: Sequence[Deferred] = (), are_needed_whole: bool = False) -> None:
        """With `swaps`, results that every rank has whole become plain tensors. Otherwise they stand for such.

        `needed` are the results for which it is called, and it may do no more than give those. If they are needed
        whole they stay so, or each later call would gather them again.
        """
        if not self.recording.length:
            return
        needed = [each for each in needed if type(each) is Deferred]  # another thread may have flushed
        whole = self._among_few(needed) if are_needed_whole else []
        with outside_autograd(), self._as_when_recorded():
            if not (needed and self._try_by_itself(needed, whole)):
                self._run_tape(swaps, bool(needed), whole)

    def swap_the_rest(self) -> bool:
        """Whether none is left that only stands for a plain tensor."""
        left = [tensor for each in self._standing_for if (tensor := each()) is not None and not tensor.requires_grad]
        return sum(deferred.try_becoming_plain(each, each._anyshard_view.plain) for each in left) == len(left)

    def _among_few(self, needed: Sequence[Deferred]) -> list[Value]:
        """The values that can become whole, so that neither the state nor much else is."""
        self._whole = [each for each in self._whole if each() is not None]
        dense = {each._anyshard_value: each for each in needed if each._anyshard_value.layout is not None}
        whole = [value for value, tensor in dense.items() if not self._step.is_state(value.split, tensor)]
        return whole if len(self._whole) + len(whole) <= _MOST_WHOLE else []

    def _try_by_itself(self, needed: Sequence[Deferred], whole: list[Value]) -> bool:
        """Without the other ranks, and with the tape left as it is."""
        recording, tensors = self.recording, {each._anyshard_value: each for each in needed}
        aliased = {alias._anyshard_value for each in recording.aliases if (alias := each()) is not None}
        if any(value in aliased or (value.layout is not None and value not in whole) for value in tensors):
            return False
        if (found := self._buckets.compute(recording, tensors)) is None:
            return False
        for (value, tensor), result in zip(tensors.items(), found):
            del recording.tape.shown[value]
            self._hand_over(tensor, result, swaps=True)
        for value in whole:
            self._note_whole(value, tensors[value], has_met=False)
        return True

    def _run_tape(self, swaps: bool, is_needed: bool, whole: list[Value]) -> None:
        recording, memory = self.recording, self._memory
        last = recording.entries
        asked = self.totals.add_to(recording) if is_needed else {}
        results = recording.close()
        memory.count += 1
        self.recording = Recording(self._synchronizer, memory.forms, memory.tapes[memory.count])
        self._buckets.clear()
        if not any(entry.function for entry in last):
            return
        whole = [value for value in whole if not any(self._step.is_state(value.split, each) for each in results[value])]
        try:
            bucket = self._buckets.choose(last) if is_needed else []
            if self._try_on_parts(recording, results, whole, list(asked.values()), bucket):
                self.totals.take(asked, recording.slots)
            else:
                whole = []
                self._play_as_usual(recording, len(last), results)
        except BaseException:
            for tensor in (tensor for tensors in results.values() for tensor in tensors):
                deferred.fail(tensor)
            raise
        for value, tensors in results.items():
            for tensor in tensors:
                self._hand_over(tensor, recording.slots[value.slot], swaps)
        for value in whole:
            self._note_whole(value, results[value][0], has_met=True)

    def _try_on_parts(
        self,
        recording: Recording,
        results: _Results,
        whole: list[Value],
        asked: list[Value],
        bucket: list[GlobalStorage],
    ) -> bool:
        """If all ranks have the same tape."""
        synchronizer, tape, slots, kept = self._synchronizer, recording.tape, recording.slots, [*results, *asked]
        if tape.plan is None or tape.plan.kept != kept:
            tape.plan = playing.Playback(tape, kept)
        storages = [*recording.inputs, *bucket]
        # A name says how a storage is split, so a meeting needs to look only at those without.
        names = [each.name if each.name == each.expression.id else (each.name, each.expression.id) for each in storages]
        details = (
            tape.plan.digest,
            recording.constants(),
            names,
            [[each.slot for each in some] for some in (kept, whole)],
        )
        SIGNALS.note_joint()  # a handler could not read the results while this rank waits
        if not synchronizer.try_writing(_CALL, [each for each in storages if each.name is None], details):
            return False
        try:
            if recording.on_gpu:
                synchronizer.assumed_equal.note(torch.cat(recording.on_gpu), synchronizer.round, _CALL)
            tape.plan.run(slots)
            for value in results:
                slots[value.slot] = self._result(value, slots[value.slot], value in whole)
            if bucket:
                self._buckets.gather(bucket)
        finally:
            synchronizer.publish()
        for storage in recording.written:
            if storage.after_write is not None:
                storage.after_write()
        return True

    def _result(self, value: Value, data: torch.Tensor, is_whole: bool) -> torch.Tensor | Cell:
        if value.layout is None:
            return data.clone()  # it may be a view of all totals
        part = value.kind.example.new_empty(0) if value.is_empty else data
        if is_whole:
            return value.split.gather(part).view(value.shape)
        return Cell(self._synchronizer.create_agreed(value.split, part))

    def _play_as_usual(self, recording: Recording, length: int, results: _Results) -> None:
        for storage, value in recording.inputs.items():
            recording.slots[value.slot] = make(GlobalView(Cell(storage), value.shape))
        for value, copy in recording.copies.items():
            recording.slots[value.slot] = copy
        playing.play_all(recording.tape.entries[:length], results, recording.slots)

    def _hand_over(self, tensor: Deferred, result: torch.Tensor | Cell, swaps: bool) -> None:
        if isinstance(result, GlobalTensor):
            result = result._anyshard_view.cell
        if isinstance(result, Cell):
            deferred.become_global(tensor, GlobalView(result, tensor._anyshard_value.shape))
        elif not (swaps and deferred.try_becoming_plain(tensor, result)):
            deferred.stand_for(tensor, result.detach(), self._like)
            self._standing_for.append(weakref.ref(tensor))

    def _note_whole(self, value: Value, tensor: torch.Tensor, has_met: bool) -> None:
        self._whole.append(weakref.ref(tensor))
        self._step.note_whole(value.split, has_met)

    @contextlib.contextmanager
    def _as_when_recorded(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if (dtype := torch.get_default_dtype()) != self._memory.default_dtype:
                stack.callback(torch.set_default_dtype, dtype)
                torch.set_default_dtype(self._memory.default_dtype)
            if is_autocasting():
                for device in {"cpu", self._device.type}:
                    stack.enter_context(torch.autocast(device, enabled=False))
            if self.stream is not None and (current := torch.cuda.current_stream(self._device)) != self.stream:
                stack.callback(current.wait_stream, self.stream)
                stack.enter_context(torch.cuda.stream(self.stream))
            yield
