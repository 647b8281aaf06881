"""What a checkpoint holds, whatever its format, under the plain model's names."""

from __future__ import annotations

import abc
import dataclasses
import math
from typing import Any

import torch


class StoredTensor(abc.ABC):
    """A tensor that is read on demand, in ranges of its flattened elements."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @abc.abstractmethod
    def read(self, start: int, stop: int) -> torch.Tensor:
        """Those elements, as a 1-D CPU tensor that the caller owns."""

    def whole(self) -> torch.Tensor:
        return self.read(0, self.numel).view(self.shape)


@dataclasses.dataclass
class OptimizerRecord:
    #: As in `optimizer.param_groups`, with names under "params".
    groups: list[dict[str, Any]]
    #: By parameter name. State with a value per element is a `StoredTensor`; a step count and the like is not.
    state: dict[str, dict[str, Any]]
    class_path: str | None = None


@dataclasses.dataclass
class Contents:
    #: Weights and buffers. Tied names share one object.
    tensors: dict[str, StoredTensor]
    #: An optimizer that was saved alone has the key "".
    optimizers: dict[str, OptimizerRecord] = dataclasses.field(default_factory=dict)
    #: One value for all ranks, or one per rank.
    extras: list[Any] = dataclasses.field(default_factory=lambda: [None])
    #: What modules return from `get_extra_state`, by state-dict key.
    module_state: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: Frozen parameters that the save left out on purpose.
    omitted: list[str] = dataclasses.field(default_factory=list)
