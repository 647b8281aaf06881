"""Between torch's tensors and bytes. Importing torch takes longer than copying a gigabyte, so it waits until needed."""

from __future__ import annotations

import ctypes
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


def is_instance(value: object, package: str, *classes: str) -> bool:
    """No value is of a package that nobody has imported."""
    module: Any = sys.modules.get(package)
    return module is not None and isinstance(value, tuple(getattr(module, name) for name in classes))


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def plain(tensor: torch.Tensor) -> torch.Tensor:
    """The same values, laid out as a file has them."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def memory_of(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor, without a copy and without numpy."""
    memory = (ctypes.c_char * (tensor.numel() * tensor.element_size())).from_address(tensor.data_ptr())
    memory.owner = tensor  # type: ignore[attr-defined]
    return memoryview(memory).cast("B") if tensor.numel() else memoryview(bytearray())
