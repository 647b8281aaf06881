"""Decides which rank saves. That one reads the others' parts as any code on one rank does, so they need not wait."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Mapping
from typing import Callable

from torch import nn
from torch.optim import Optimizer

from anyshard.dropin.openmmlab.options import checkpoint_format_of, refuse_local_parameters
from anyshard.ranks.referee import Urgency
from anyshard.ranks.rendezvous import Point
from anyshard.state import sharded_states_in

_CALL = "save_checkpoint()"


class Save:
    """One call of a stock function that saves a checkpoint."""

    def __init__(self, model: nn.Module, optimizers: Mapping[str, Optimizer]) -> None:
        self.model = model
        self.optimizers = optimizers
        self._states = sharded_states_in(model)
        for sharded in self._states:
            refuse_local_parameters(sharded.config.parameters)

    @property
    def writes_folder(self) -> bool:
        return any(checkpoint_format_of(sharded) == "sharded" for sharded in self._states)

    def run(self, write: Callable[[], object]) -> None:
        """Call it on the first rank or on all. The first writes, and a failure is raised on each that has called."""
        if not self._states:
            write()
            return
        if current_save() is not None:  # a runner's method calls the function that saves
            self._write(write)
            return
        synchronizer, topology = self._states[0].synchronizer, self._states[0].topology
        if synchronizer is None or not synchronizer.try_meeting(_CALL, []):
            topology.roll_call.first_does(_CALL, lambda: self._write(write))
            return
        with topology.roll_call.sharing_errors(_CALL):
            try:
                if topology.everyone.rank == 0:
                    self._write(write)
            finally:
                # While the others wait here, each read of the first finds out at once that it is alone.
                synchronizer.meet(Point(Urgency.REQUIRED, _CALL))

    def _write(self, write: Callable[[], object]) -> None:
        synchronizer = self._states[0].synchronizer
        with contextlib.ExitStack() as stack:
            stack.callback(_CURRENT.reset, _CURRENT.set(self))
            if self.writes_folder and synchronizer is not None:
                # Stock code moves each tensor to the CPU, which would gather it.
                stack.enter_context(synchronizer.keeping_moves_sharded())
            write()


_CURRENT: contextvars.ContextVar[Save | None] = contextvars.ContextVar("current_save", default=None)


def current_save() -> Save | None:
    """The save of a sharded model that this rank is writing."""
    return _CURRENT.get()
