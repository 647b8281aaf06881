"""Warns once if a training step gathers far more, tensor by tensor, than its units do."""

from __future__ import annotations

import warnings
import weakref

from anyshard.errors import users_line

# The units gather each weight twice in a step. A save of weights and Adam's state reads three times their bytes.
_TIMES_THE_MODEL = 6


class SlowPath:
    def __init__(self) -> None:
        self.model_bytes = 0
        self._gathered, self._steps, self._has_warned = 0, 0, False
        #: During an optimizer's step, which has a warning of its own, what that has gathered.
        self.by_optimizer: int | None = None

    def add_model(self, model: object, nbytes: int) -> None:
        self._count(nbytes)
        weakref.finalize(model, self._count, -nbytes)

    def _count(self, nbytes: int) -> None:
        self.model_bytes += nbytes

    def start_step(self) -> None:
        self._gathered, self._steps, self.by_optimizer = 0, self._steps + 1, None

    def is_much(self, gathered: int) -> bool:
        return gathered > _TIMES_THE_MODEL * self.model_bytes

    def note(self, nbytes: int, call: str) -> None:
        if self.by_optimizer is not None:
            self.by_optimizer += nbytes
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
