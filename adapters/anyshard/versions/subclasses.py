"""What our tensor subclasses need of torch's inner workings."""

from __future__ import annotations

import contextlib
import functools
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any, Callable, TypeVar

import torch

from anyshard.versions.fsdp2 import DTENSORS
from anyshard.versions.release import TORCH

_Function = TypeVar("_Function", bound=Callable[..., Any])
#: Within it, torch treats our subclasses as plain tensors.
as_plain_tensors: Any = getattr(torch._C, "DisableTorchFunctionSubclass", torch._C.DisableTorchFunction)
_FORBID_POINTERS = getattr(torch._C, "_set_throw_on_mutable_data_ptr", None)
#: Whether all C++ code that takes a hollow tensor's pointer gets an error, and not a null pointer.
REFUSES_POINTERS = TORCH >= (2, 4)
_ARE_TRANSFORMS_ACTIVE: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", bool)
_ARE_SAVED_TENSOR_HOOKS_ALLOWED: Callable[[], bool] = getattr(
    torch._C._autograd, "_saved_tensors_hooks_is_enabled", lambda: True
)
_STANDS_FOR = "_anyshard_stands_for"
_GRAD: Any = torch.Tensor.grad
read_grad, write_grad = _GRAD.__get__, _GRAD.__set__
_DATA: Any = torch.Tensor.data
read_data, write_data = _DATA.__get__, _DATA.__set__


def hollow(cls: Any, shape: Sequence[int], stride: Sequence[int] | None, dtype: torch.dtype, device: Any) -> Any:
    tensor = torch.Tensor._make_wrapper_subclass(cls, shape, strides=stride, dtype=dtype, device=device)  # type: ignore[attr-defined]
    if _FORBID_POINTERS is not None:  # before, only C++'s typed accessors raise
        _FORBID_POINTERS(tensor)
    return tensor


def can_refuse_memory() -> bool:
    """Only builds for GPUs can, and not the oldest releases."""
    return hasattr(torch._C, "_set_storage_access_error_msg")


def refuse_memory(tensor: torch.Tensor, message: str) -> None:
    """Any access to its storage then raises, also from C++, and from a tensor that gets it as its `.data`."""
    torch._C._set_storage_access_error_msg(tensor, message)


def can_swap() -> bool:
    return hasattr(torch._C, "_swap_tensor_impl")


def as_builtin(function: Any, operator: str) -> Any:
    """TorchScript knows torch's functions by their identity."""
    importlib.import_module("torch.jit._builtins")._register_builtin(function, operator)
    return function


def try_swapping(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Exchange the innards of two tensor objects. Unlike assigning `.data`, that includes `__torch_dispatch__`."""
    try:
        torch._C._swap_tensor_impl(first, second)
    except (AttributeError, RuntimeError):  # before torch 2.2, or while C++ holds a weak reference
        return False
    return True


def is_held_by_torch(tensor: torch.Tensor) -> bool:
    """Whether a view or a graph has it, beside its own object."""
    return not hasattr(tensor, "_use_count") or bool(tensor._use_count() > 1)


def means_missing_memory(error: RuntimeError) -> bool:
    """What C++ says when it finds a hollow tensor."""
    return "Cannot access data pointer" in str(error) or "its data is not allocated yet" in str(error)


def is_transforming() -> bool:
    """Whether we are inside `torch.func.grad`, `vmap` or the like."""
    return _ARE_TRANSFORMS_ACTIVE()


def is_below_transform() -> bool:
    """The same, for `__torch_dispatch__`.

    `torch.func.grad` and its relatives hide themselves before they pass an operator on to a tensor that they have
    wrapped. But they switch off the hooks for saved tensors while they run, and that still shows.
    """
    return is_transforming() or not _ARE_SAVED_TENSOR_HOOKS_ALLOWED()


@functools.cache
def foreach_returns_its_list() -> bool:
    """Whether `torch._foreach_add_` and the like do."""
    return torch._foreach_zero_([torch.zeros(1, device="cpu")]) is not None  # type: ignore[func-returns-value]


@functools.cache
def foreach_result_type() -> type:
    """Of `torch._foreach_add` and the like."""
    return type(torch._foreach_neg([torch.zeros(1, device="cpu")]))


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    layers = []
    while is_transforming():
        layers.append(torch._C._functorch.pop_dynamic_layer_stack())
    try:
        yield
    finally:
        while layers:
            torch._C._functorch.push_dynamic_layer_stack(layers.pop())


def outside_modes(function: _Function) -> _Function:
    """Hides its operators from dispatch modes. Selective checkpointing expects the same ones in a recomputation."""
    count_modes = getattr(torch._C, "_len_torch_dispatch_stack", None)
    lift_modes = getattr(importlib.import_module("torch.utils._python_dispatch"), "_disable_current_modes", None)
    if count_modes is None or lift_modes is None:
        return function

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        if not count_modes():
            return function(*args, **kwargs)
        with lift_modes():
            return function(*args, **kwargs)

    return run  # type: ignore[return-value]


def as_dtensor(rows: torch.Tensor, mesh: Any, shape: torch.Size) -> Any:
    """Of each rank's rows, which are split along the mesh's last axis."""
    package = importlib.import_module(DTENSORS)
    placements = [*[package.Replicate()] * (mesh.ndim - 1), package.Shard(0)]
    stride = torch.empty(shape, device="meta").stride()
    return package.DTensor.from_local(rows, mesh, placements, run_check=False, shape=shape, stride=stride)


def is_dtensor(value: object) -> bool:
    package = sys.modules.get(DTENSORS)
    return issubclass(type(value), getattr(package, "DTensor", ()))  # ours can pass `isinstance` too


def local_of(tensor: Any) -> torch.Tensor:
    """The memory of a `DTensor`, or else the tensor itself."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def once_arrived(tensor: Any) -> torch.Tensor:
    """The result of a functional collective may still be on its way."""
    package = sys.modules.get("torch.distributed._functional_collectives")
    is_awaited = isinstance(tensor, getattr(package, "AsyncCollectiveTensor", ()))
    return tensor.wait() if is_awaited else tensor  # type: ignore[no-any-return]


@functools.cache
def with_dtensors_slots(cls: type) -> type:
    """For an object that was made as a `DTensor`. Python lets it take only a class with the same slots."""
    return type(cls.__name__, (cls, _slotted()), {"__slots__": (), _STANDS_FOR: cls, "__module__": cls.__module__})


@functools.cache
def _slotted() -> type:
    return type("Slotted", (torch.Tensor,), {"__slots__": sys.modules[DTENSORS].DTensor.__slots__})


def class_of(tensor: object) -> type:
    """Its type, whether or not it was once a `DTensor`."""
    return vars(type(tensor)).get(_STANDS_FOR, type(tensor))  # type: ignore[no-any-return]


def set_class(tensor: object, cls: type) -> None:
    tensor.__class__ = with_dtensors_slots(cls) if _STANDS_FOR in vars(type(tensor)) else cls


def hook_leaf(tensor: torch.Tensor, hook: Callable[[Any], Any]) -> torch.utils.hooks.RemovableHandle:
    """Also one that is frozen for now, which torch would refuse."""
    with as_plain_tensors():
        trains = tensor.requires_grad
        handle = torch.Tensor.register_hook(tensor.requires_grad_(), hook)  # type: ignore[no-untyped-call]
        tensor.requires_grad_(trains)
    return handle  # type: ignore[no-any-return]
