"""`GlobalTensor`: a tensor with no memory of its own, which hands every torch function to `dispatch.py`.

Its elements are found in four steps, each of which several tensors may share:

    GlobalTensor -> GlobalView -> Cell -> GlobalStorage -> this rank's `part`

The view says which elements it shows, and what it is to autograd. It has one of these roles:

- A model's parameter has a `weight`. It and its gradient are `is_fixed`.
- An alias or a view of a parameter has that parameter as its `base`.
- A result that autograd has recorded has a `derivation`.
- Any other result has none of these.
- One that needed a place of its own in a graph has a `plain` tensor, and from then on only stands for that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Callable, NamedTuple, Protocol

import torch

from anyshard.patching import Function
from anyshard.tensors.storage import GlobalStorage
from anyshard.versions.subclasses import as_plain_tensors, hollow, write_data
from anyshard.versions.transforms import outside_compiler

VIEW = "_anyshard_view"
Args = Sequence[Any]
Kwargs = Mapping[str, Any]
Dispatch = Callable[[Function, Args, Kwargs], Any]


class Window(NamedTuple):
    """Where a view lies in its storage, as `as_strided` takes it."""

    size: Sequence[int]
    stride: Sequence[int]
    offset: int


class Cell:
    """What aliases share. `p.data = other` gives the earlier aliases of `p` a storage of their own."""

    __slots__ = ("__weakref__", "lend", "storage")

    def __init__(self, storage: GlobalStorage, lend: Callable[[], torch.Tensor | None] | None = None) -> None:
        self.storage = storage
        #: For a packed weight's payload: its flat value, while the model has that gathered (`lending.py`).
        self.lend = lend


class Weight(Protocol):
    """What a model's parameter adds to a global tensor."""

    compute_dtype: torch.dtype

    @property
    def has_hooks(self) -> bool: ...

    def leaf(self) -> torch.Tensor:
        """The tensor through which autograd gives the parameter a gradient of this rank's."""

    def whole_leaf(self) -> torch.Tensor:
        """The same, or for a parameter of which a rank computes with a slice, one that takes the whole gradient."""

    def as_own_gradient(self, gradient: torch.Tensor) -> torch.Tensor:
        """That of `leaf`, in the class that it would have unsharded."""

    def add_averaged(self, part: torch.Tensor) -> None:
        """Add to this rank's part of the gradient."""

    def start_backward(self) -> None: ...

    def note_detached(self, alias: torch.Tensor) -> None:
        """A plain alias, as a weight that every rank has whole gives to a state dict."""

    def count_write(self) -> None: ...

    def version(self) -> int: ...


@dataclasses.dataclass(frozen=True, eq=False)
class Derivation:
    """How a recorded tensor comes from parameters. Backward replays it, so nothing whole is saved."""

    function: Function
    args: Args
    kwargs: Kwargs
    #: For a function that picks one of several results.
    index: int | None = None
    #: It only reshapes, so on a flat part it does nothing.
    is_reshape: bool = False
    is_elementwise: bool = True


@dataclasses.dataclass(eq=False)
class GlobalView:
    cell: Cell
    shape: torch.Size
    #: None if it is all of the storage, in order.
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
    #: Its `.grad`, unless it has a `weight` or a `plain` tensor, which keep their own.
    gradient: torch.Tensor | None = None

    @property
    def grad(self) -> torch.Tensor | None:
        return self.gradient if self.plain is None else self.plain.grad

    def count_write(self) -> None:
        if self.base is not None:
            self.base.count_write()

    def of(self, flat: torch.Tensor) -> torch.Tensor:
        """This view of the storage's whole value."""
        if self.window is None:
            return flat.view(self.shape)
        size, stride, offset = self.window
        return flat.as_strided(size, stride, flat.storage_offset() + offset)


class Implementation(NamedTuple):
    """What `GlobalTensor` calls in the files that import it. The package's `__init__.py` supplies it."""

    run_function: Dispatch
    run_operator: Dispatch
    #: Its second argument says whether writes to the alias count against the tensor's version.
    alias: Callable[[GlobalTensor, bool], torch.Tensor]
    assign_data: Callable[[GlobalTensor, torch.Tensor], None]
    assign_gradient: Callable[[GlobalTensor, torch.Tensor | None], None]
    pickled: Callable[[GlobalTensor, Any], Any]
    copied: Callable[[GlobalTensor, dict[int, Any]], torch.Tensor]
    shown: Callable[[GlobalTensor], str]


class Extension(Protocol):
    """Lets a drop-in make some global tensors pass for `DTensor`s. It sees every call first."""

    def run_function(self, function: Function, args: Args, kwargs: Kwargs) -> Any: ...

    def run_operator(self, operator: Function, args: Args, kwargs: Kwargs) -> Any: ...

    def class_of(self, tensor: GlobalTensor) -> type:
        """A class that `isinstance` accepts beside the real one."""

    def attribute(self, tensor: GlobalTensor, name: str) -> Any:
        """Raises `AttributeError` if this tensor has none."""


_implementation: Implementation
_extension: Extension | None = None
_interceptor: Dispatch | None = None


def implement(implementation: Implementation) -> None:
    global _implementation
    _implementation = implementation


def extend(extension: Extension) -> None:
    """For the rest of the process."""
    global _extension
    _extension = extension


def intercept(interceptor: Dispatch | None) -> None:
    """It gets every torch function in place of `run_function`."""
    global _interceptor
    _interceptor = interceptor


def run_function(function: Function, args: Args, kwargs: Kwargs) -> Any:
    return (_extension or _implementation).run_function(function, args, kwargs)


@outside_compiler
def _run_intercepted(function: Function, args: Args, kwargs: Kwargs) -> Any:
    return (_interceptor or run_function)(function, args, kwargs)


class _FromExtension:
    """An attribute that a tensor has only if the extension gives it, or if it is assigned."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, tensor: GlobalTensor | None, owner: type) -> Any:
        if tensor is None or _extension is None:
            raise AttributeError(f"{owner.__name__!r} object has no attribute {self._name!r}")
        return _extension.attribute(tensor, self._name)


class GlobalTensor(torch.Tensor):
    _anyshard_view: GlobalView

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        return _run_intercepted(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:  # type: ignore[override]
        """For C++ code that calls operators."""
        if _extension is not None:
            return _extension.run_operator(func, args, kwargs or {})
        return _implementation.run_operator(func, args, kwargs or {})

    @property
    def data(self) -> torch.Tensor:
        return _implementation.alias(self, False)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _implementation.assign_data(self, value)

    @property
    def grad(self) -> torch.Tensor | None:
        return self._anyshard_view.grad

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        _implementation.assign_gradient(self, gradient)

    _grad = grad

    # These three also go ahead of those of `nn.Parameter`, which do not ask `__torch_function__`.

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _implementation.pickled(self, protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return _implementation.copied(self, memo)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return _implementation.shown(self)

    def __hash__(self) -> int:
        return id(self)

    def _as_own_class(self, value: torch.Tensor) -> torch.Tensor:
        """Its plain value, in the class that it would have unsharded."""
        return value

    # What an extension may add.

    def _apparent_class(self) -> type:
        return type(self) if _extension is None else _extension.class_of(self)

    __class__ = property(_apparent_class, vars(object)["__class__"].__set__)  # type: ignore[assignment]
    device_mesh = _FromExtension()
    placements = _FromExtension()
    full_tensor = _FromExtension()
    to_local = _FromExtension()
    redistribute = _FromExtension()
    _local_tensor = _FromExtension()
    _spec = _FromExtension()


def make(view: GlobalView, cls: type[GlobalTensor] = GlobalTensor) -> GlobalTensor:
    storage = view.cell.storage
    stride = None if view.window is None else view.window.stride
    with as_plain_tensors():
        tensor: GlobalTensor = hollow(cls, view.shape, stride, storage.dtype, storage.device)
    tensor._anyshard_view = view
    return tensor


def show_device(tensor: Any) -> None:
    """Its storage has moved."""
    with as_plain_tensors():
        write_data(tensor, make(tensor._anyshard_view))


def storage_behind(value: object) -> GlobalStorage | None:
    """Its storage, if `value` shows all of that in order, and each rank has a part."""
    if type(value) is not GlobalTensor and not isinstance(value, GlobalTensor):  # the first is quicker
        return None
    view = value._anyshard_view
    storage = view.cell.storage
    if view.window is None and view.plain is None and storage.whole is None:
        return storage
    return None


def storages_behind(values: Sequence[Any]) -> list[GlobalStorage | None]:
    """The same for many, with no call for each."""
    ours = {cls for cls in set(map(type, values)) if issubclass(cls, GlobalTensor)}
    views = [value._anyshard_view if type(value) in ours else None for value in values]
    return [
        None
        if view is None or view.window is not None or view.plain is not None or view.cell.storage.whole is not None
        else view.cell.storage
        for view in views
    ]


def requires_grad(tensor: torch.Tensor) -> bool:
    with as_plain_tensors():
        return tensor.requires_grad


def tensors_in(args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    found = []
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value, {})
    return found


def global_tensors_in(args: Args, kwargs: Kwargs) -> list[GlobalTensor]:
    return [tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, GlobalTensor)]


def replaced(value: Any, change: Callable[[Any], Any], kind: type | tuple[type, ...] = GlobalTensor) -> Any:
    """A copy of arguments or results, with `change` applied to each item of that kind."""
    if isinstance(value, kind):
        return change(value)
    if type(value) is dict:
        return {key: replaced(item, change, kind) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(replaced(item, change, kind) for item in value)
    return value
