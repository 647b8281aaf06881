"""Functions that treat each element alike run on the parts, and their results are global too."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, Callable

import torch

from anyshard.patching import Function
from anyshard.tensors import expressions, whole
from anyshard.tensors.expressions import Expression, Literal, Step
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import Args, Cell, GlobalTensor, GlobalView, Kwargs, make, storage_behind
from anyshard.versions.autograd import outside_autograd

_OPERATORS = "add sub mul div truediv floordiv mod pow and or xor"
#: Each also in place, with an underscore after it.
_NAMES = frozenset(
    """abs absolute acos add addcdiv addcmul asin atan atan2 bitwise_and bitwise_not bitwise_or bitwise_xor ceil
    clamp clamp_max clamp_min clip copysign cos cosh div divide eq erf exp exp2 expm1 floor floor_divide fmax
    fmin fmod frac ge gt hypot isclose isfinite isinf isnan le lerp log log10 log1p log2 logical_and logical_not
    logical_or logical_xor lt masked_fill maximum minimum mul multiply nan_to_num ne neg negative pow reciprocal
    remainder round rsqrt rsub sgn sigmoid sign signbit sin sinh sqrt square sub subtract tan tanh true_divide
    trunc where __abs__ __neg__ __invert__ __eq__ __ne__ __lt__ __le__ __gt__ __ge__ clone to cpu cuda float
    double half bfloat16 bool int long copy fill zero zeros_like ones_like empty_like full_like""".split()  # noqa: SIM905
) | {f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")}
IN_PLACE_OPERATORS = frozenset(f"__i{name}__" for name in _OPERATORS.split())
_KEEP_THE_VALUE = frozenset(("clone", "to", "cpu", "cuda"))
_CONSTANTS = {"zeros_like": 0, "empty_like": 0, "ones_like": 1, "zero_": 0}
_FLAT_FORMATS = (None, torch.preserve_format, torch.contiguous_format)
SCALARS = (bool, int, float, complex, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format)


@dataclasses.dataclass
class Operation:
    """One call whose tensors all line up with `first`."""

    function: Function
    name: str
    args: Args
    kwargs: Kwargs
    first: GlobalTensor
    in_place: bool

    @property
    def storage(self) -> GlobalStorage:
        return self.first._anyshard_view.cell.storage

    @property
    def values(self) -> tuple[Any, ...]:
        return (*self.args, *self.kwargs.values())

    def mapped(self, change: Callable[[Any], Any]) -> tuple[list[Any], dict[str, Any]]:
        return [change(value) for value in self.args], {key: change(value) for key, value in self.kwargs.items()}

    def lines_up(self, value: Any) -> bool:
        """Whether it is split as `first` is, so that their parts hold the same elements."""
        storage = storage_behind(value)
        if storage is None or storage.synchronizer is not self.storage.synchronizer:
            return False
        return storage.split == self.storage.split and value._anyshard_view.shape == self.first._anyshard_view.shape

    def comparable(self, value: Any) -> Any:
        """Clipping must not wait for the device, and gradients that differ between the ranks are an error anyway."""
        if self.in_place and self.storage.is_gradient:
            return self.storage.synchronizer.assume_equal(value, f"{self.name}() on gradients")
        return value

    def part_of(self, value: Any) -> Any:
        if isinstance(value, GlobalTensor):
            return value._anyshard_view.cell.storage.part
        return self.storage.split.cut(value) if is_dense(value) else value


def is_elementwise(name: str) -> bool:
    """Also for a function's form in place, and its form for lists."""
    name = name.removeprefix("_foreach_")
    return name in _NAMES or name.removesuffix("_") in _NAMES


def takes_parts(kwargs: Kwargs) -> bool:
    return "out" not in kwargs and kwargs.get("memory_format") in _FLAT_FORMATS


def is_dense(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0


def plan(function: Function, name: str, args: Args, kwargs: Kwargs, in_place: bool) -> Operation | None:
    """None if it needs whole tensors. Beside a plain tensor the result is plain too, since ranks may differ in that."""
    values = (*args, *kwargs.values())
    first = args[0] if in_place else next(value for value in values if isinstance(value, GlobalTensor))
    if storage_behind(first) is None or not first._anyshard_view.shape:
        return None
    if not takes_parts(kwargs) or (name == "where" and len(values) < 3):
        return None
    operation = Operation(function, name, args, kwargs, first, in_place)
    for value in values:
        if isinstance(value, GlobalTensor):
            _refuse_while_reducing(value, in_place and value is first)
        if isinstance(value, torch.Tensor):
            is_scalar = not isinstance(value, GlobalTensor) and not value.dim()
            if not (is_scalar or operation.lines_up(value) or (in_place and value.layout == torch.strided)):
                return None
        elif not isinstance(value, SCALARS):
            return None
    return operation


def _refuse_while_reducing(tensor: GlobalTensor, is_written: bool) -> None:
    storage = tensor._anyshard_view.cell.storage
    if storage.is_gradient:
        storage.synchronizer.refuse_while_reducing(storage, "edited" if is_written else "computed with")


def compute(operation: Operation) -> Any:
    """Out of place."""
    args, kwargs = operation.mapped(operation.part_of)
    with outside_autograd():
        part = operation.function(*args, **kwargs)
        if part is operation.storage.part:
            return operation.first
        if part is NotImplemented:
            return part
        is_moved = part.device != operation.storage.device and not operation.name.endswith("_like")
        if is_moved and not (operation.storage.is_state or operation.storage.synchronizer.keeps_moves_sharded):
            return None  # a copy on another device is plain, as those expect who hand it to NumPy or another process
        if operation.name == "empty_like":
            part.zero_()
        storage = operation.storage.synchronizer.create(operation.storage.split, part, _expression(operation, part))
        if is_moved and operation.storage.is_state:
            storage.is_state = True
            if not part.is_cuda:
                storage.synchronizer.expect_drop(operation.storage)
        return make(GlobalView(Cell(storage), operation.first._anyshard_view.shape))


def edit(operations: Sequence[Operation], at_once: Callable[[], None] | None = None) -> None:
    """In place. `at_once` does them all in one call, for when no expressions are needed.

    A small edit is noted, so that other ranks can still read the old value. For a large one the ranks try to meet, and
    then write *directly*, with nothing kept.
    """
    synchronizer, name = operations[0].storage.synchronizer, operations[0].name
    cost = sum(synchronizer.cost_of_writing(each.storage) for each in operations)
    if len(operations) == 1:
        cost += _line_up(operations[0])
    for operation in operations:
        operation.storage.announce_write()
        operation.first._anyshard_view.count_write()
    is_direct = False
    if not synchronizer.can_afford(cost):
        operands = [storage for each in operations for storage in map(storage_behind, each.values) if storage]
        is_direct = synchronizer.try_writing(f"{name}()", operands, _plain_arguments(operations))
    try:
        with outside_autograd():
            if is_direct and at_once is not None:
                at_once()
            else:
                for operation in operations:
                    _edit_part(operation, is_direct)
    finally:
        if is_direct:
            synchronizer.publish()


def _plain_arguments(operations: Sequence[Operation]) -> list[object]:
    """In a form that the ranks can compare."""
    return [
        expressions.spell([each.comparable(value) for value in each.values if not isinstance(value, GlobalTensor)])
        for each in operations
    ]


def _line_up(operation: Operation) -> int:
    """Makes plain tensors of the operands that are split otherwise. Returns their bytes."""
    shape, total = operation.first._anyshard_view.shape, 0

    def lined_up(value: Any) -> Any:
        nonlocal total
        if not isinstance(value, torch.Tensor) or operation.lines_up(value):
            return value
        value = whole.value_of(value, f"{operation.name}()")
        if not value.dim():
            return value
        total += shape.numel() * value.element_size()
        return value.expand(shape)

    operation.args, operation.kwargs = operation.mapped(lined_up)
    return total


def _edit_part(operation: Operation, is_direct: bool) -> None:
    storage = operation.storage
    if not all(operation.lines_up(value) for value in operation.values if isinstance(value, GlobalTensor)):
        # A meeting has made one of them whole in the meantime.
        whole.run(operation.function, operation.name, operation.args, operation.kwargs, [operation.first])
        return
    args, kwargs = operation.mapped(operation.part_of)
    if not is_direct:
        # torch checks the arguments first, so that an expression never holds a step that failed.
        empty, empty_keywords = operation.mapped(lambda value: _emptied(operation.part_of(value)))
        operation.function(*empty, **empty_keywords)
        kept = sum(
            storage.nbytes for value in operation.values if not isinstance(value, GlobalTensor) and is_dense(value)
        )
        storage.synchronizer.note_write(storage, _expression(operation, storage.part), kept)
    operation.function(*args, **kwargs)


def _emptied(value: Any) -> Any:
    return value.new_empty(0) if is_dense(value) else value


def _expression(operation: Operation, result: torch.Tensor) -> Expression:
    def operand(value: Any) -> Any:
        if isinstance(value, GlobalTensor):
            return value._anyshard_view.cell.storage.expression
        if not isinstance(value, torch.Tensor):
            return value
        copy = value.detach().clone(memory_format=torch.contiguous_format)
        if value.dim():
            return Literal.of(copy.view(-1))
        return Literal(expressions.spell(operation.comparable(value)), copy)

    name = operation.name.removeprefix("_foreach_")
    place = {"dtype": result.dtype, "device": result.device}
    args, kwargs = operation.mapped(operand)
    if name in _CONSTANTS:
        return Step.of(expressions.filled, [_CONSTANTS[name]], place)
    if name in ("fill_", "full_like"):
        given = [*args[1:], *(kwargs[key] for key in ("value", "fill_value") if key in kwargs)]
        return Step.of(expressions.filled, given[:1], place)
    if name == "copy_" and len(args) > 1 and is_dense(operation.args[1]):
        return _moved(args[1], operation.args[1].dtype, place)
    if name in _KEEP_THE_VALUE:
        return _moved(operation.storage.expression, operation.storage.dtype, place)
    return Step.of(operation.function, args, kwargs, operation.in_place)


def _moved(source: Expression, dtype: torch.dtype, place: Kwargs) -> Expression:
    moved = Step.of(torch.Tensor.to, [source], place)
    if dtype != place["dtype"]:
        return moved
    return dataclasses.replace(moved, id=source.id)  # so that a backup that is put back counts as no change
