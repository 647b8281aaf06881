"""What an elementwise call gives for operands of given kinds, found by making it on tensors of one element."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from anyshard.patching import Function
from anyshard.tensors import elementwise, foreach
from anyshard.tensors.expressions import name_of, spell
from anyshard.tensors.storage import Split
from anyshard.tensors.tape import OperandKind, PartLayout, call

#: A float within these bounds fits float16 and all wider dtypes, so its value makes no difference to a form.
LARGEST_FREE_FLOAT = 6e4
#: Integers, such as a step's number, could make ever more forms.
_MOST_FORMS = 4096


class CallForm(NamedTuple):
    description: str
    #: Of the result. None if that is the first operand itself, unchanged.
    kind: OperandKind | None


class Forms:
    def __init__(self) -> None:
        self._forms: dict[tuple[Any, ...], CallForm | None] = {}
        self._kinds: dict[tuple[torch.dtype, torch.device, bool], OperandKind] = {}
        self._layouts: dict[tuple[int, torch.Size], PartLayout] = {}

    def kind(self, dtype: torch.dtype, device: torch.device, is_dense: bool) -> OperandKind:
        key = dtype, device, is_dense
        return self._kinds.get(key) or self._kinds.setdefault(key, OperandKind(*key))

    def layout(self, split: Split, shape: torch.Size) -> PartLayout:
        """Each parameter has its own, which what is derived from it shares."""
        key = id(split), shape
        return self._layouts.get(key) or self._layouts.setdefault(key, PartLayout(split, shape))

    def find(
        self, function: Function, lists: Sequence[bool], given: list[Any], keywords: Sequence[str], in_place: bool
    ) -> CallForm | None:
        """None if it cannot be recorded. If torch refuses the arguments, the real call will say so.

        `given` has the kinds of the tensors, and the other operands. For a function on lists it has one of each list.
        """
        free = ["float" if _is_free(each) else each for each in given]
        key = (function, *lists, keywords, *free, *map(type, given))
        if key not in self._forms:
            if len(self._forms) > _MOST_FORMS:
                self._forms.clear()
            function = foreach.OnOneTensor(function, lists) if any(lists) else function
            description = repr((name_of(function), spell(free), keywords))
            self._forms[key] = self._try(function, given, keywords, in_place, description)
        return self._forms[key]

    def _try(
        self, function: Function, given: list[Any], keywords: Sequence[str], in_place: bool, description: str
    ) -> CallForm | None:
        if not elementwise.takes_parts(dict(zip(keywords[::-1], given[::-1]))):
            return None
        kinds = [each for each in given if type(each) is OperandKind]
        examples = [each.example if type(each) is OperandKind else each for each in given]
        if in_place:
            examples[0] = examples[0].clone()
        try:
            # The form serves any free float. If torch refuses some, as for a tensor of bytes, each call must find out.
            for bound in -LARGEST_FREE_FLOAT, LARGEST_FREE_FLOAT:
                result = call(function, [bound if _is_free(each) else each for each in examples], keywords)
        except Exception:
            return None
        dense = next((kind for kind in kinds if kind.is_dense), None)
        if type(result) is not torch.Tensor or result.requires_grad or result.layout != torch.strided:
            return None
        if result.dim() != (dense is not None) or result._is_view():
            return None
        if dense is not None and result.device != dense.device and not name_of(function).endswith("_like"):
            return None
        if not in_place and any(result is kind.example for kind in kinds):
            return CallForm(description, None) if result is examples[0] else None
        return CallForm(description, self.kind(result.dtype, result.device, dense is not None))


def _is_free(operand: object) -> bool:
    return type(operand) is float and abs(operand) < LARGEST_FREE_FLOAT
