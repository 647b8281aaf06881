"""Parameters that have their shape but no memory, for models whose values go straight into the shards."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch


def hollow(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str) -> torch.Tensor:
    """Unlike a meta tensor it can become a shard in place. It reads as NaN, so that an early reader shows."""
    return torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(tuple(shape))
