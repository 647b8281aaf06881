"""Memory for tensors from the meta device, marked so that we can tell whether anything filled it."""

from __future__ import annotations

import torch

# Every byte 0xFF is NaN in each float format. For integers, a pattern that no initialiser would write.
_FLOAT_BYTE, _OTHER_BYTE = 0xFF, 0xA5


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().reshape(-1).view(torch.uint8)


def _is_float(tensor: torch.Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def mark_uninitialised(tensor: torch.Tensor) -> torch.Tensor:
    if tensor.numel():
        _bytes_of(tensor).fill_(_FLOAT_BYTE if _is_float(tensor) else _OTHER_BYTE)
    return tensor


def is_uninitialised(tensor: torch.Tensor) -> bool | None:
    """None if this part cannot tell: it is empty, or holds integers that may be the pattern by chance."""
    if tensor.is_meta:
        return True
    if tensor.numel() == 0:
        return None
    if _is_float(tensor):
        return bool((tensor != tensor).any())
    if bool((_bytes_of(tensor) != _OTHER_BYTE).any()):
        return False
    return True if tensor.numel() * tensor.element_size() >= 4 or tensor.dtype == torch.bool else None
