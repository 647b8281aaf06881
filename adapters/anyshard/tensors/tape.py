"""Calls on global tensors, written down to be made later.

A tape has no data. Its entries name *slots* in a list, which has tensors and constants. So it serves every step that
makes the same calls, and such a step has only to check that they are the same.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anyshard.patching import Function
from anyshard.tensors.storage import Split


class OperandKind:
    """All that the dtype and device of an elementwise result depend on. Equal kinds are one object."""

    def __init__(self, dtype: torch.dtype, device: torch.device, is_dense: bool) -> None:
        self.dtype, self.device, self.is_dense = dtype, device, is_dense
        self.example = torch.ones((1,) if is_dense else (), dtype=dtype, device=device)

    def __repr__(self) -> str:
        """The same on all ranks."""
        return f"{self.dtype} {self.device.type} {self.is_dense}"


@dataclasses.dataclass(eq=False)
class PartLayout:
    """Tensors with one layout can be combined part by part. Equal layouts are one object."""

    split: Split
    shape: torch.Size


@dataclasses.dataclass(eq=False)
class Value:
    """One tensor's memory."""

    slot: int
    kind: OperandKind
    #: A scalar has none, since every rank has all of it.
    layout: PartLayout | None
    #: Of a plain tensor, which may change before the tape runs, or of an input that is read in another shape.
    is_copy: bool = False

    @property
    def is_empty(self) -> bool:
        """On this rank."""
        return self.layout is not None and self.layout.split.start == self.layout.split.stop

    @property
    def shape(self) -> torch.Size:
        return torch.Size() if self.layout is None else self.layout.shape

    @property
    def split(self) -> Split:
        assert self.layout is not None
        return self.layout.split


class Reshape(NamedTuple):
    """A function that copies a tensor. A part stays flat."""

    shape: torch.Size

    def __call__(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.clone().view(self.shape)


class TapeEntry(NamedTuple):
    #: By which a call is found to be the same again.
    key: list[Any]
    #: With the slots, this tells it from any other, in the same way on all ranks.
    description: str
    outputs: Sequence[Value]
    #: An elementwise function, a `Reshape` or a `Reduction`. None if the output comes from outside.
    function: Any = None
    #: Slots, or for a function on lists also lists of slots. The last ones go with the keywords.
    operands: Sequence[Any] = ()
    keywords: Sequence[str] = ()
    read: Sequence[Value] = ()
    #: The outputs are among the operands.
    in_place: bool = False
    #: Of the outputs that are new, whole.
    nbytes: int = 0

    @property
    def is_on_lists(self) -> bool:
        return type(self.operands[0]) is list


@dataclasses.dataclass
class Tape:
    entries: list[TapeEntry] = dataclasses.field(default_factory=list)
    #: The tensors that show results. One that no other code has kept serves the next step too.
    shown: dict[Value, Any] = dataclasses.field(default_factory=dict)
    #: How it was last run.
    plan: Any = None

    def cut(self, length: int) -> None:
        """This step goes on in another way than the last."""
        for entry in self.entries[length:]:
            for value in () if entry.in_place else entry.outputs:
                self.shown.pop(value, None)
        del self.entries[length:]
        self.plan = None

    def digest(self) -> bytes:
        spelled = [(entry.description, entry.operands, [each.slot for each in entry.outputs]) for entry in self.entries]
        return hashlib.blake2b(repr(spelled).encode(), digest_size=16).digest()


def call(function: Function, operands: Sequence[Any], keywords: Sequence[str]) -> Any:
    if not keywords:
        return function(*operands)
    return function(*operands[: -len(keywords)], **dict(zip(keywords, operands[-len(keywords) :])))
