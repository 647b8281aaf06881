"""With global parameters any rank can save alone. Where all ranks call a save, only the first writes and links."""

from __future__ import annotations

from typing import Any, Callable

from anyshard.state import ShardedState, sharded_states_in

_CALL = "save_checkpoint()"


def has_global_parameters(model: object) -> bool:
    states = sharded_states_in(model)
    return bool(states) and all(sharded.config.parameters == "global" for sharded in states)


class Saver:
    """Takes the place of `Standby`, for which there is no need."""

    is_running = writes_folder = False

    def __init__(self, sharded: ShardedState) -> None:
        self._ledger, self._roll_call = sharded.ledger, sharded.topology.roll_call

    def solo(self, work: Callable[[], Any], is_saving: bool = False) -> Any:
        if Saver.is_running:
            return work()
        Saver.is_running = True
        try:
            if self._ledger is None or not self._ledger.try_together(_CALL, []):
                return work()
            with self._roll_call.together(_CALL):
                return work() if self._roll_call.rank == 0 else None
        finally:
            Saver.is_running = False
