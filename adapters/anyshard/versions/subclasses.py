"""What our tensor subclasses need of torch's inner workings."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from anyshard.versions.autograd import storage_of

#: Within it, torch treats our subclasses as plain tensors.
as_plain_tensors: Any = getattr(torch._C, "DisableTorchFunctionSubclass", torch._C.DisableTorchFunction)
_GRAD: Any = torch.Tensor.grad
read_grad, write_grad = _GRAD.__get__, _GRAD.__set__
_DATA: Any = torch.Tensor.data
read_data, write_data = _DATA.__get__, _DATA.__set__


def hollow(cls: Any, shape: Sequence[int], stride: Sequence[int] | None, dtype: torch.dtype, device: Any) -> Any:
    return torch.Tensor._make_wrapper_subclass(cls, shape, strides=stride, dtype=dtype, device=device)  # type: ignore[attr-defined]


def guard_memory(tensor: torch.Tensor, message: str) -> None:
    """Make C++ code that reaches for the memory raise. Before torch 2.6 only its typed accessors do."""
    if guard := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        with as_plain_tensors():
            guard(storage_of(tensor)._cdata, message)


def is_transforming() -> bool:
    """Whether we are inside `torch.func.grad`, `vmap` or the like."""
    active = getattr(torch._C, "_are_functorch_transforms_active", None)
    return active is not None and bool(active())
