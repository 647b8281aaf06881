"""Warns once if a training step gathers far more, tensor by tensor, than its units do."""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
import weakref
from collections.abc import Iterator

from anyshard.errors import users_line

# The units gather each weight twice in a step. A save of weights and Adam's state reads three times their bytes.
_TIMES_THE_MODEL = 6


@dataclasses.dataclass
class StepCost:
    """Of an optimizer's step, on this rank."""

    #: For the other ranks, to get a value. They may not have come.
    waits: int = 0
    #: Those of the waits that have made a result whole.
    made_whole: int = 0
    #: In bytes.
    gathered: int = 0
    #: A backward has begun since. The step may have failed, so gathers are no longer put down to it.
    is_past_backward: bool = False


class SlowPath:
    def __init__(self) -> None:
        self.model_bytes = 0
        self._gathered, self._steps, self._has_warned = 0, 0, False
        #: Set during an unknown optimizer's step, which has a warning of its own.
        self.optimizer_step: StepCost | None = None

    def add_model(self, model: object, nbytes: int) -> None:
        self._count(nbytes)
        weakref.finalize(model, self._count, -nbytes)

    def _count(self, nbytes: int) -> None:
        self.model_bytes += nbytes

    def start_step(self) -> None:
        self._gathered, self._steps = 0, self._steps + 1
        if self.optimizer_step is not None:
            self.optimizer_step.is_past_backward = True

    @contextlib.contextmanager
    def outside_optimizer(self) -> Iterator[None]:
        cost, self.optimizer_step = self.optimizer_step, None
        try:
            yield
        finally:
            self.optimizer_step = cost

    def is_much(self, gathered: int) -> bool:
        return gathered > _TIMES_THE_MODEL * self.model_bytes

    def note(self, nbytes: int, call: str) -> None:
        if self.optimizer_step is not None and not self.optimizer_step.is_past_backward:
            self.optimizer_step.gathered += nbytes
            return
        self._gathered += nbytes
        if self._steps and not self._has_warned and self.is_much(self._gathered):
            self._has_warned = True
            file, line = users_line()
            warnings.warn_explicit(
                f"anyshard: this step has gathered over {_TIMES_THE_MODEL} times the model, one tensor at a time, most "
                f"recently for {call} at {file}:{line}. That is right, but slow. Use weights inside a forward, keep to "
                "elementwise operations and whole-tensor sums and norms, or put the code in `with model.gathered():`.",
                UserWarning,
                file,
                line,
            )
