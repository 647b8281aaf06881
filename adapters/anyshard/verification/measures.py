"""How large a tensor or an error is, and how much error a dtype explains."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch

_CHUNK = 1 << 17
# For losses, gradients and buffers, and for an optimizer's update, whose kernels differ in their constants.
_RELATIVE = {
    torch.bfloat16: (3e-2, 3e-2),
    torch.float16: (4e-3, 1e-2),
    torch.float32: (1e-4, 1e-3),
    torch.float64: (1e-9, 1e-6),
}


class Tolerance(NamedTuple):
    dtype: torch.dtype
    relative: float
    of_update: float

    @classmethod
    def of(cls, dtypes: Iterable[torch.dtype]) -> Tolerance:
        """That of the coarsest dtype."""
        present = {torch.float32 if dtype == torch.complex64 else dtype for dtype in dtypes}
        coarsest = next((dtype for dtype in _RELATIVE if dtype in present), torch.float64)
        return cls(coarsest, *_RELATIVE[coarsest])

    def allowed(self, size: float) -> float:
        """The second term is the spacing of the dtype's smallest numbers, which fp16 gradients do reach."""
        limits = torch.finfo(self.dtype)
        return self.relative * size + limits.tiny * limits.eps

    def allowed_in_weight(self, size: float, update: float) -> float:
        """By the update: beside the weight itself, a wrong or missing step would look like nothing."""
        return self.of_update * update + 2 * torch.finfo(self.dtype).eps * size


def noise_floors(sizes: dict[str, float]) -> dict[str, float]:
    """Some gradients are zero but for rounding, as a bias's before a norm. Their neighbours set their scale."""
    by_module: dict[str, float] = {}
    for name, size in sizes.items():
        module = name.rpartition(".")[0]
        by_module[module] = max(by_module.get(module, 0.0), size)
    overall = max(sizes.values(), default=0.0)
    return {name: max(size, by_module[name.rpartition(".")[0]] / 10, overall / 1000) for name, size in sizes.items()}


def widened(tensor: torch.Tensor) -> torch.Tensor:
    """Dense, and in a dtype that gloo can add on every release."""
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    return dense.to(torch.promote_types(tensor.dtype, torch.float32))


def size_of(tensor: torch.Tensor) -> float:
    """The root mean square of its finite elements."""
    total = 0.0
    for part in _chunks(tensor):
        squares = _squares(part)
        total += squares if math.isfinite(squares) else _squares(part[part.isfinite()].abs().double())
    return math.sqrt(total / max(tensor.numel(), 1))


def squared_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Infinite where only one of them is no number. Masks hold infinities, and equal ones are no error."""
    total = 0.0
    for ours, theirs in zip(_chunks(actual), _chunks(expected)):
        ours = ours.to(theirs.device)
        squares = _squares(ours - theirs)
        if not math.isfinite(squares):
            is_same = (ours == theirs) | (ours.isnan() & theirs.isnan())
            squares = _squares((ours - theirs)[~is_same].abs().double())
        total += squares
    return math.inf if math.isnan(total) else total


def _squares(flat: torch.Tensor) -> float:
    return float(torch.vdot(flat, flat).real)


def _chunks(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    """So that copies stay small, and sums in fp32 precise."""
    dense = tensor.detach() if tensor.layout == torch.strided else tensor.detach().to_dense()
    return map(widened, dense.reshape(-1).split(_CHUNK))
