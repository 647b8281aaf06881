"""Puts calls on a tape, and their data in its slots. A method that takes a call gives its result, or `UNRECORDED`.

A call's *key* has its function, its keywords, and for each operand one of these:

- a `Value`, for a tensor
- a slot, for a float that may differ from step to step, as a learning rate does
- a slot, a type and a value, for any other constant
- a list of those

If the tape has that key next, all else is known from the last step.
"""

from __future__ import annotations

import array
import numbers
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from anyshard.patching import Function
from anyshard.plan.layout import item_size
from anyshard.tensors import elementwise, foreach, reductions
from anyshard.tensors.deferred import Awaited, Deferred, drop_those_in_use
from anyshard.tensors.expressions import checksum, sums_of_bytes
from anyshard.tensors.forms import LARGEST_FREE_FLOAT, Forms
from anyshard.tensors.reductions import Reduction
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tape import OperandKind, PartLayout, Reshape, Tape, TapeEntry, Value
from anyshard.tensors.tensor import Args, GlobalTensor, Kwargs, storage_behind
from anyshard.versions.subclasses import foreach_result_type, hollow

UNRECORDED: Any = object()
_CONSTANTS = frozenset(elementwise.SCALARS)


def usable_storage(tensor: Any, synchronizer: Synchronizer) -> GlobalStorage | None:
    """Its storage, if the parts of that can be read and written with no more ado."""
    storage = storage_behind(tensor)
    if storage is None or storage.synchronizer is not synchronizer or storage.part is None or storage.mirrors:
        return None
    view = tensor._anyshard_view
    return storage if view.cell.lend is None and view.shape and storage.split.numel else None


class Recording:
    def __init__(self, synchronizer: Synchronizer, forms: Forms, tape: Tape) -> None:
        self._synchronizer, self._forms, self.tape = synchronizer, forms, tape
        #: How many of the tape's entries this step has come to.
        self.length = 0
        #: For a tensor with dimensions, a slot has this rank's part.
        self.slots: list[Any] = []
        self.inputs: dict[GlobalStorage, Value] = {}
        #: Those of the inputs that the tape writes, each with the parameter whose version has counted that.
        self.written: dict[GlobalStorage, object] = {}
        #: Of the plain tensors that have dimensions.
        self.copies: dict[Value, torch.Tensor] = {}
        #: Bytes that stand for the plain tensors on a GPU, for whose values the host must not wait.
        self.on_gpu: list[torch.Tensor] = []
        self.result_bytes = self.copied_bytes = 0
        self.aliases: list[weakref.ref[Deferred]] = []
        self._floats: list[float] = []
        self._plain_values: list[object] = []
        self._last_scalar: tuple[torch.Tensor, str, Value] | None = None

    @property
    def entries(self) -> list[TapeEntry]:
        return self.tape.entries[: self.length]

    # Calls

    def add_call(self, function: Function, args: Args, kwargs: Kwargs, in_place: bool) -> Any:
        """Of an elementwise function. Most of a step's time is spent here, so the usual operands take no other call."""
        key: list[Any] = [function, tuple(kwargs)]
        slots = self.slots
        for each in (*args, *kwargs.values()) if kwargs else args:
            cls = type(each)
            if cls is Deferred:
                key.append(each._anyshard_value)
            elif cls is float and -LARGEST_FREE_FLOAT < each < LARGEST_FREE_FLOAT:
                key.append(len(slots))
                slots.append(each)
                self._floats.append(each)
            else:
                key.append(self._operand(each, key[2] if in_place and len(key) > 2 else None))
        key.append(len(slots))
        entries = self.tape.entries
        if self.length < len(entries) and (entry := entries[self.length]).key == key:
            self.length += 1
        elif (new := self._new_call(key, in_place)) is None:
            return UNRECORDED
        elif not new.outputs:
            return args[0]
        else:
            entry = self._add(new)
        if in_place:
            if type(args[0]) is not Deferred:
                self._note_write(args[0])
            return args[0]
        slots.append(None)
        self.result_bytes += entry.nbytes
        shown = self.tape.shown.get(entry.outputs[0])
        return self._show(entry.outputs[0]) if shown is None else shown

    def add_list_call(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        key: list[Any] = [function, tuple(kwargs)]
        for each in (*args, *kwargs.values()):
            key.append(list(map(self._operand, each)) if isinstance(each, (list, tuple)) else self._operand(each))
        key.append(len(self.slots))
        in_place, entry = function.__name__.endswith("_"), self._expected(key)
        if entry is None:
            new = self._new_call(key, in_place) if type(key[2]) is list else None
            if new is None or not new.outputs:
                return UNRECORDED
            entry = self._add(new)
        if not in_place:
            return foreach_result_type()(map(self._show, self._make_room(entry)))
        for tensor in args[0]:
            if type(tensor) is not Deferred:
                self._note_write(tensor)
        return foreach.edited(args[0])

    def add_reductions(self, function: Function, args: Args, kwargs: Kwargs) -> Any:
        is_list = isinstance(args[0], (list, tuple))
        tensors, rest = args[0] if is_list else args[:1], [*args[1:], *kwargs.values()]
        if not _CONSTANTS.issuperset(map(type, rest)):
            return UNRECORDED
        values: list[Any] = [each._anyshard_value if type(each) is Deferred else self._input(each) for each in tensors]
        key = [function, tuple(kwargs), values, *map(type, rest), *rest, len(self.slots)]
        if (entry := self._expected(key)) is None:
            if any(value is None or value.layout is None for value in values):
                return UNRECORDED
            found = {reductions.parse(function.__name__, args[1:], kwargs, value.kind.dtype) for value in values}
            if len(found) != 1 or (reduction := found.pop()) is None:
                return UNRECORDED
            entry = self._add(self._new_reductions(key, reduction, values))
        outputs = self._make_room(entry)
        return foreach_result_type()(map(self._show, outputs)) if is_list else self._show(outputs[0])

    def add_unasked(self, reduction: Reduction, tensors: Iterable[GlobalTensor]) -> dict[GlobalStorage, Value]:
        """Reductions of those of the tensors that the tape has not written. No tensor shows them."""
        found = {tensor._anyshard_view.cell.storage: self._input(tensor) for tensor in tensors}
        values = {storage: value for storage, value in found.items() if value and storage not in self.written}
        if not values:
            return {}
        key = [reduction, list(values.values()), len(self.slots)]
        entry = self._expected(key) or self._add(self._new_reductions(key, reduction, list(values.values())))
        return dict(zip(values, self._make_room(entry)))

    def add_alias(self, tensor: Deferred) -> Deferred:
        alias = self._new_tensor(tensor._anyshard_value)
        self.aliases.append(weakref.ref(alias))
        return alias

    # The end

    def close(self) -> dict[Value, list[Deferred]]:
        """Returns the results that other code still has."""
        for storage in self.inputs:
            storage.__class__ = GlobalStorage
        if self.length < len(self.tape.entries):
            self.tape.cut(self.length)
        results: dict[Value, list[Deferred]] = {}
        for reference in (*drop_those_in_use(self.tape.shown), *self.aliases):
            if (tensor := reference()) is not None:
                results.setdefault(tensor._anyshard_value, []).append(tensor)
        return dict(sorted(results.items(), key=lambda item: item[0].slot))

    def constants(self) -> object:
        """For the ranks to compare, but for those `on_gpu`."""
        return array.array("d", self._floats).tobytes().hex(), self._plain_values

    # Operands

    def _operand(self, given: Any, target: object = None) -> Any:
        """For a key. None if it cannot be recorded. `target` is what a function in place writes."""
        cls = type(given)
        if cls is Deferred:
            return given._anyshard_value
        if isinstance(given, torch.Tensor):
            return self._input(given) or self._copy(given, target)
        if cls not in _CONSTANTS:  # a schedule may give one of NumPy's numbers
            if isinstance(given, numbers.Integral):
                return self._operand(int(given))
            return self._operand(float(given)) if isinstance(given, numbers.Real) else None
        self.slots.append(given)
        if cls is float and abs(given) < LARGEST_FREE_FLOAT:
            self._floats.append(given)
            return len(self.slots) - 1
        return len(self.slots) - 1, cls, given

    def _input(self, tensor: object) -> Value | None:
        if not isinstance(tensor, GlobalTensor):
            return None
        view = tensor._anyshard_view
        value: Any = self.inputs.get(view.cell.storage)
        if value is not None:
            if view.window is not None or view.plain is not None:
                return None
            return value if view.shape == value.layout.shape else self._reshaped(value, view.shape)  # type: ignore[no-any-return]
        if (storage := usable_storage(tensor, self._synchronizer)) is None:
            return None
        kind, layout = (
            self._forms.kind(storage.dtype, storage.device, True),
            self._forms.layout(storage.split, view.shape),
        )
        value = self.inputs[storage] = self._from_outside(storage.part, kind, layout, False)
        storage.__class__ = Awaited
        return value  # type: ignore[no-any-return]

    def _reshaped(self, value: Value, shape: torch.Size) -> Value | None:
        if not shape:
            return None
        key = [value, shape, len(self.slots)]
        if (entry := self._expected(key)) is None:
            copy = Value(len(self.slots), value.kind, self._forms.layout(value.split, shape), is_copy=True)
            entry = self._add(TapeEntry(key, repr(shape), [copy], Reshape(shape), [value.slot], read=[value]))
        return self._make_room(entry)[0]

    def _copy(self, tensor: Any, target: object) -> Value | None:
        """Of a plain tensor. Beside one with dimensions a result is plain too, so that is recorded only in place."""
        if isinstance(tensor, GlobalTensor):
            tensor = tensor._anyshard_view.plain
        if type(tensor) not in (torch.Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_meta:
            return None
        if not tensor.dim():
            return self._copy_scalar(tensor)
        if not isinstance(target, Value) or target.layout is None:
            return None
        copy = tensor.detach().clone(memory_format=torch.contiguous_format)
        try:
            part = target.split.cut(copy.expand(target.shape))
        except RuntimeError:
            return None
        value = self._from_outside(part, self._forms.kind(copy.dtype, copy.device, True), target.layout, True)
        self.copies[value] = copy
        self.copied_bytes += target.split.numel * copy.element_size()
        self._plain_values.append((copy.shape, None if copy.is_cuda else checksum(copy)))
        self.on_gpu += sums_of_bytes(copy) if copy.is_cuda else []
        return value

    def _copy_scalar(self, tensor: torch.Tensor) -> Value:
        """One often serves all parameters, as a clipping factor does."""
        number = None if tensor.is_cuda else f"{tensor.dtype} {tensor.item()!r}"
        if number and self._last_scalar and self._last_scalar[0] is tensor and self._last_scalar[1] == number:
            return self._last_scalar[2]
        copy = tensor.detach().clone()
        value = self._from_outside(copy, self._forms.kind(copy.dtype, copy.device, False), None, True)
        if number is None:
            self.on_gpu.append(copy.view(1).view(torch.uint8))
        else:
            self._plain_values.append(number)
            self._last_scalar = tensor, number, value
        return value

    def _from_outside(self, data: torch.Tensor, kind: OperandKind, layout: PartLayout | None, is_copy: bool) -> Value:
        key = [kind, layout, is_copy, len(self.slots)]
        if (entry := self._expected(key)) is None:
            value = Value(len(self.slots), kind, layout, is_copy)
            entry = self._add(TapeEntry(key, repr((kind, value.shape, is_copy)), [value]))
        self.slots.append(data)
        return entry.outputs[0]

    def _note_write(self, tensor: GlobalTensor) -> None:
        view = tensor._anyshard_view
        storage = view.cell.storage
        if storage not in self.written:
            self.written[storage] = None
            storage.announce_write()
        if view.base is not None and self.written[storage] is not view.base:
            self.written[storage] = view.base
            view.count_write()

    # Entries

    def _expected(self, key: list[Any]) -> TapeEntry | None:
        entries = self.tape.entries
        if self.length == len(entries) or entries[self.length].key != key:
            return None
        self.length += 1
        return entries[self.length - 1]

    def _add(self, entry: TapeEntry) -> TapeEntry:
        self.tape.cut(self.length)
        self.tape.entries.append(entry)
        self.length += 1
        return entry

    def _new_call(self, key: list[Any], in_place: bool) -> TapeEntry | None:
        """It has no outputs if the function gives back its first operand."""
        function, keywords, *operands, first_slot = key
        lists = [type(each) is list for each in operands]
        lengths = {len(each) for each, is_list in zip(operands, lists) if is_list} or {1}
        if len(lengths) > 1 or any(lists[len(lists) - len(keywords) :]):
            return None
        read, outputs, descriptions = list[Value](), list[Value](), list[str]()
        for index in range(lengths.pop()):
            row = [each[index] if is_list else each for each, is_list in zip(operands, lists)]
            values = [each for each in row if type(each) is Value]
            layouts = {value.layout for value in values if value.layout is not None}
            if not values or len(layouts) > 1 or any(each is None for each in row):
                return None
            layout = layouts.pop() if layouts else None
            # A write to a copy would be lost.
            if in_place and (row[0] is not values[0] or row[0].is_copy or row[0].layout is not layout):
                return None
            # And a copy in another shape would miss what an earlier row writes.
            if in_place and any(lists) and any(each.is_copy and each.layout is not None for each in values):
                return None
            given = [each.kind if type(each) is Value else self.slots[_slot_of(each)] for each in row]
            if (form := self._forms.find(function, lists, given, keywords, in_place)) is None:
                return None
            if form.kind is None:
                return TapeEntry(key, "", [])
            read += values
            outputs.append(row[0] if in_place else Value(first_slot + index, form.kind, layout))
            descriptions.append(form.description)
        nbytes = 0 if in_place else sum(each.shape.numel() * item_size(each.kind.dtype) for each in outputs)
        slots = list(map(_slot_of, operands))
        return TapeEntry(key, "".join(descriptions), outputs, function, slots, keywords, read, in_place, nbytes)

    def _new_reductions(self, key: list[Any], reduction: Reduction, values: Sequence[Value]) -> TapeEntry:
        kinds = [
            self._forms.kind(reductions.dtype_of(reduction, each.kind.dtype), each.kind.device, False)
            for each in values
        ]
        outputs = [Value(len(self.slots) + index, kind, None) for index, kind in enumerate(kinds)]
        return TapeEntry(key, repr(reduction), outputs, reduction, [value.slot for value in values], read=values)

    def _make_room(self, entry: TapeEntry) -> Sequence[Value]:
        self.slots += [None] * len(entry.outputs)
        self.result_bytes += entry.nbytes
        return entry.outputs

    def _show(self, value: Value) -> Deferred:
        if value not in self.tape.shown:
            self.tape.shown[value] = self._new_tensor(value)
        return self.tape.shown[value]  # type: ignore[no-any-return]

    def _new_tensor(self, value: Value) -> Deferred:
        tensor: Deferred = hollow(Deferred, value.shape, None, value.kind.dtype, value.kind.device)
        tensor._anyshard_value, tensor._anyshard_synchronizer = value, self._synchronizer
        return tensor


def _slot_of(operand: Any) -> Any:
    """From what a key has for it."""
    if type(operand) is list:
        return list(map(_slot_of, operand))
    return operand.slot if type(operand) is Value else operand if type(operand) is int else operand[0]
