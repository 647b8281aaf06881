"""Nothing can see that recorded operations have not run yet, since a look at their tensors runs them.

That holds for their results, which are `Deferred`, and for the storages that they read or write, which are `Awaited`.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.tensors import whole
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.synchronizer import Synchronizer
from anyshard.tensors.tape import Value
from anyshard.tensors.tensor import VIEW, Cell, GlobalTensor, GlobalView
from anyshard.versions.subclasses import as_plain_tensors, is_held_by_torch, try_swapping

_ATTRIBUTES = ("_anyshard_value", "_anyshard_synchronizer")
_ONE_UNUSED = {None: object()}
#: Releases of Python count in different ways.
_REFERENCES_TO_UNUSED = sys.getrefcount(_ONE_UNUSED.get(None))


class _ViewOnceRun:
    """A tensor's own attribute goes ahead of this one."""

    def __get__(self, tensor: Deferred | None, owner: type) -> Any:
        if tensor is None:
            return self
        tensor._anyshard_synchronizer.flush_tape()
        if VIEW not in vars(tensor):
            raise ShardingError("This tensor is from an optimizer's step that failed before it was computed.")
        return vars(tensor)[VIEW]


class Deferred(GlobalTensor):
    """Once it is computed, the same object is a global or a plain tensor."""

    _anyshard_value: Value
    _anyshard_synchronizer: Synchronizer
    _anyshard_view = _ViewOnceRun()  # type: ignore[assignment]

    data = property(torch.Tensor.detach, GlobalTensor.data.fset)  # type: ignore[assignment, attr-defined]
    __class__ = property(type, vars(object)["__class__"].__set__)  # type: ignore[assignment]


class _Failed(GlobalTensor):
    _anyshard_view = _ViewOnceRun()  # type: ignore[assignment]


def fail(tensor: Deferred) -> None:
    """No later tape must take its value for one of its own."""
    tensor.__class__ = _Failed


def is_in_use(shown: dict[Value, Deferred], value: Value) -> bool:
    """Whether Python code has that tensor, beside the dict."""
    return sys.getrefcount(shown.get(value)) > _REFERENCES_TO_UNUSED


def drop_those_in_use(shown: dict[Value, Deferred]) -> list[weakref.ref[Deferred]]:
    """Takes out all that other code may have, or has added attributes to. The others can show a result again."""
    with as_plain_tensors():
        used = [
            value
            for value in shown
            if sys.getrefcount(shown.get(value)) > _REFERENCES_TO_UNUSED
            or is_held_by_torch(shown[value])
            or len(vars(shown[value])) > len(_ATTRIBUTES)
        ]
    return [weakref.ref(shown.pop(value)) for value in used]


def become_global(tensor: Deferred, view: GlobalView) -> None:
    tensor._anyshard_view, tensor.__class__ = view, GlobalTensor
    del tensor._anyshard_value, tensor._anyshard_synchronizer


def stand_for(tensor: Deferred, plain: torch.Tensor, like: GlobalStorage) -> None:
    """It stays a global tensor, as code expects that has already found it to be one."""
    become_global(tensor, GlobalView(Cell(whole.unshared_storage(plain.view(-1), like)), plain.shape, plain=plain))


def try_becoming_plain(tensor: Any, plain: torch.Tensor) -> bool:
    with as_plain_tensors():
        if not try_swapping(tensor, plain.detach()):
            return False
    tensor.__class__ = torch.Tensor
    tensor.__dict__ = {name: value for name, value in vars(tensor).items() if not name.startswith("_anyshard")}
    return True


def _after_flush(name: str) -> property:
    slot = vars(GlobalStorage)[name]

    def flushed(storage: GlobalStorage) -> GlobalStorage:
        storage.synchronizer.flush_tape()
        return storage

    return property(
        lambda storage: slot.__get__(flushed(storage)), lambda storage, new: slot.__set__(flushed(storage), new)
    )


class Awaited(GlobalStorage):
    """A storage's class for as long as a tape has it."""

    __slots__ = ()
    part, whole, expression = map(_after_flush, ("part", "whole", "expression"))  # type: ignore[assignment]
