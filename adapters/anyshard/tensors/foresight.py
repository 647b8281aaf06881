"""An optimizer that needs a value for one parameter will need one for the next. Two things save the meetings for that.

- Once it reads a sum or norm of one weight or gradient, that of all the others is computed too.
- Small parameters are gathered a bucket at a time, with their gradients and state. A rank can then compute a result
  that it needs by itself, from those copies. The tape still runs on the parts, later.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from anyshard.tensors import playing
from anyshard.tensors.deferred import Deferred, is_in_use
from anyshard.tensors.recording import Recording, usable_storage
from anyshard.tensors.reductions import Reduction, of_whole
from anyshard.tensors.storage import GlobalStorage, Split
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tape import TapeEntry, Value
from anyshard.tensors.tensor import GlobalTensor

#: Gathering a larger parameter costs more than meeting for it.
_LARGEST_PARAMETER = 256 << 10
#: A bucket has at most this share of the weights, and these bytes.
_SHARE_IN_BUCKET, _LARGEST_BUCKET = 1 / 4, 8 << 20
#: Any dtype can start at a multiple of these bytes.
_WORD = 16
#: A value that is needed is taken to come from these last entries of the tape.
_LAST_ENTRIES = 8


class Stepped(Protocol):
    """The optimizer's tensors."""

    #: Of the weights.
    nbytes: int

    def weights(self) -> list[Any]: ...

    def gradients(self) -> list[Any]: ...

    def following(self, split: Split) -> Iterator[list[Any]]:
        """For each parameter after the one with that split: itself, its gradient and its state."""


class TotalsAhead:
    def __init__(self, synchronizer: Synchronizer, stepped: Stepped) -> None:
        self._synchronizer, self._stepped = synchronizer, stepped
        #: Each with its storage's moment.
        self.known: dict[tuple[Reduction, GlobalStorage], tuple[torch.Tensor, object]] = {}
        self._tried: set[tuple[Reduction, bool]] = set()

    def add_to(self, recording: Recording) -> dict[tuple[Reduction, GlobalStorage], Value]:
        """Going by the tape's last calls, whose result is needed now."""
        asked, storages = {}, {value: storage for storage, value in recording.inputs.items()}
        for entry in recording.entries[-_LAST_ENTRIES:]:
            is_total = isinstance(entry.function, Reduction) and len(entry.read) == 1
            storage = storages.get(entry.read[0]) if is_total else None
            if storage is None or storage.label is None or storage in recording.written:
                continue
            if (entry.function, storage.is_gradient) not in self._tried:
                self._tried.add((entry.function, storage.is_gradient))
                tensors = self._stepped.gradients() if storage.is_gradient else self._stepped.weights()
                alike = [each for each in tensors if each._anyshard_view.cell.storage.dtype == storage.dtype]
                for other, value in recording.add_unasked(entry.function, alike).items():
                    asked[entry.function, other] = value
        return asked

    def take(self, asked: dict[tuple[Reduction, GlobalStorage], Value], slots: Sequence[Any]) -> None:
        for key, value in asked.items():
            self.known[key] = slots[value.slot], self._synchronizer.moment_of(key[1])

    def find(self, reduction: Reduction | None, tensor: GlobalTensor) -> torch.Tensor | None:
        view = tensor._anyshard_view
        storage = view.cell.storage
        total, moment = self.known.get((reduction, storage), (None, None))  # type: ignore[arg-type]
        if total is None or view.window is not None or view.plain is not None or storage.mirrors:
            return None
        return total.clone() if moment == self._synchronizer.moment_of(storage) else None


class Buckets:
    def __init__(self, synchronizer: Synchronizer, stepped: Stepped) -> None:
        self._synchronizer, self._stepped = synchronizer, stepped
        self._room = min(_SHARE_IN_BUCKET * stepped.nbytes, _LARGEST_BUCKET)
        #: Flat, each with its storage's moment.
        self._wholes: dict[GlobalStorage, tuple[torch.Tensor, tuple[int, int]]] = {}
        #: One need is no pattern. After two buckets in a row that have served none, there is none either.
        self._was_needed, self._unused = False, 0
        self.clear()

    def clear(self) -> None:
        """A bucket serves one tape."""
        self._wholes.clear()
        self._slots: list[Any] = []
        self._played = self._inputs = 0
        self._results: list[Value] = []

    def choose(self, entries: Sequence[TapeEntry]) -> list[GlobalStorage]:
        """The next bucket, when a value is needed after these entries that the last bucket cannot give."""
        was_needed, self._was_needed = self._was_needed, True
        values = (value for entry in reversed(entries) for value in entry.read if value.layout is not None)
        if not was_needed or self._unused > 1 or (last := next(values, None)) is None:
            return []
        chosen, room = dict[GlobalStorage, None](), self._room
        for tensors in self._stepped.following(last.split):
            found = [usable_storage(each, self._synchronizer) for each in tensors if type(each) is not Deferred]
            storages = [each for each in found if each is not None and each.split.group_id == last.split.group_id]
            room -= sum(each.nbytes for each in storages)
            if not storages or storages[0].nbytes > _LARGEST_PARAMETER or room < 0:
                break
            chosen.update(dict.fromkeys(storages))
        self._unused += bool(chosen)
        return list(chosen)

    def gather(self, storages: Sequence[GlobalStorage]) -> None:
        """On all ranks, with one collective. Each puts its bytes where the others have zeros."""
        split = storages[0].split
        offsets = [0, *itertools.accumulate(-(-each.nbytes // _WORD) * _WORD for each in storages)]
        memory = torch.zeros(offsets[-1], dtype=torch.uint8, device=split.topology.device)
        flats = [memory[offset : offset + each.nbytes].view(each.dtype) for each, offset in zip(storages, offsets)]
        for storage, flat in zip(storages, flats):
            if storage.split.stop > storage.split.start:
                flat[storage.split.start : storage.split.stop] = storage.part
        split.team.all_reduce(memory.view(torch.int64))
        for storage, flat in zip(storages, flats):
            whole = storage.split.from_span_order(flat).to(storage.device)
            self._wholes[storage] = whole, self._synchronizer.moment_of(storage)

    def compute(self, recording: Recording, wanted: Iterable[Value]) -> list[torch.Tensor] | None:
        """Their whole values, if the bucket has all that they depend on."""
        if not self._wholes and not self._slots:
            return None
        slots, known = self._slots, len(self._slots)
        slots += recording.slots[known:]
        for storage, value in itertools.islice(recording.inputs.items(), self._inputs, None):
            whole, (writes, others) = self._wholes.pop(storage, (None, (0, 0)))
            is_current = self._synchronizer.moment_of(storage) == (writes + (storage in recording.written), others)
            slots[value.slot] = whole.view(value.shape) if whole is not None and is_current else None
        for entry in recording.tape.entries[self._played : recording.length]:
            if entry.function is None:
                if entry.outputs[0] in recording.copies:
                    slots[entry.outputs[0].slot] = recording.copies[entry.outputs[0]]
            elif any(slots[value.slot] is None for value in entry.read):
                for value in entry.outputs:
                    slots[value.slot] = None
            elif isinstance(entry.function, Reduction):  # other ranks may get it from the parts
                for operand, output in zip(entry.read, entry.outputs):
                    slots[output.slot] = of_whole(entry.function, slots[operand.slot], operand.split)
                self._results += entry.outputs
            else:
                playing.play(entry, slots)
                self._results += () if entry.in_place else entry.outputs
        self._played, self._inputs = recording.length, len(recording.inputs)
        found = [slots[value.slot] for value in wanted]
        for value in self._results:
            if not is_in_use(recording.tape.shown, value):
                slots[value.slot] = None
        self._results = [value for value in self._results if slots[value.slot] is not None]
        if any(each is None for each in found):
            return None
        self._unused = 0
        return found
