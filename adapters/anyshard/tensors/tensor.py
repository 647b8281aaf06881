"""`GlobalTensor`: a tensor with no memory of its own, which hands every torch function to `dispatch.py`."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Callable, ClassVar, Protocol

import torch

from anyshard.tensors.storage import GlobalStorage
from anyshard.versions.subclasses import as_plain_tensors, hollow

VIEW = "_anyshard_view"
Window = tuple[Sequence[int], Sequence[int], int]


class Cell:
    """What aliases share. `p.data = other` gives the earlier aliases of `p` a storage of their own."""

    __slots__ = ("__weakref__", "storage")

    def __init__(self, storage: GlobalStorage) -> None:
        self.storage = storage


class Weight(Protocol):
    """What a model's parameter adds to a global tensor."""

    compute_dtype: torch.dtype

    @property
    def has_hooks(self) -> bool: ...

    def leaf(self) -> torch.Tensor:
        """The tensor through which autograd gives the parameter a whole gradient of this rank's."""

    def add_averaged(self, part: torch.Tensor) -> None:
        """Add to this rank's part of the gradient."""

    def start_backward(self) -> None: ...

    def count_write(self) -> None: ...

    def version(self) -> int: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Derivation:
    """How a tensor that autograd follows comes from parameters. Backward replays it, so nothing whole is saved."""

    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]
    #: For a function that picks one of several results.
    index: int | None = None
    #: It only reshapes, so on a flat part it does nothing.
    is_reshape: bool = False
    is_elementwise: bool = True


@dataclasses.dataclass(eq=False)
class GlobalView:
    cell: Cell
    shape: torch.Size
    #: Its size, stride and offset in the storage. None if it is all of it, in order.
    window: Window | None = None
    #: The parameter whose version a write counts against. `.data` has none, as unsharded.
    base: Weight | None = None
    #: Set on the parameter itself.
    weight: Weight | None = None
    #: It is a model's parameter or gradient itself, which must stay in its storage.
    is_fixed: bool = False
    derivation: Derivation | None = None
    #: A later derivation goes straight to the parameters, so no gradient passes through this tensor.
    is_bypassed: bool = False
    #: Once it needs a place of its own in a graph, it stands for this plain tensor.
    plain: torch.Tensor | None = None
    gradient: torch.Tensor | None = None

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """This view of the storage's whole value."""
        if self.window is None:
            return flat.view(self.shape)
        size, stride, offset = self.window
        return flat.as_strided(size, stride, flat.storage_offset() + offset)


class GlobalTensor(torch.Tensor):
    _anyshard_view: GlobalView
    dispatch: ClassVar[Callable[..., Any]]
    #: Gives a class that `isinstance` accepts beside the real one.
    passes_for: ClassVar[Callable[[Any], type]] = type
    __class__ = property(lambda self: GlobalTensor.passes_for(self), vars(object)["__class__"].__set__)  # type: ignore[assignment]

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return GlobalTensor.dispatch(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """For C++ code that calls operators."""
        return GlobalTensor.dispatch(func, args, kwargs or {}, is_operator=True)

    def __hash__(self) -> int:
        return id(self)


def make(view: GlobalView, cls: type = GlobalTensor) -> Any:
    storage = view.cell.storage
    with as_plain_tensors():
        tensor = hollow(cls, view.shape, view.window and view.window[1], storage.dtype, storage.device)
    tensor._anyshard_view = view
    return tensor


def storage_behind(value: object) -> GlobalStorage | None:
    """The shared storage of which `value` is all, in order."""
    if not isinstance(value, GlobalTensor):
        return None
    view = value._anyshard_view
    return view.cell.storage if view.window is None and view.plain is None and view.cell.storage.whole is None else None


def requires_grad(tensor: torch.Tensor) -> bool:
    with as_plain_tensors():
        return tensor.requires_grad


def tensors_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[torch.Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value, {})
    return found


def replaced(value: Any, change: Callable[[Any], Any], kind: Any = GlobalTensor) -> Any:
    """A copy of arguments or results, with `change` applied to each item of that kind."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: replaced(item, change, kind) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replaced(item, change, kind) for item in value)
    return value
