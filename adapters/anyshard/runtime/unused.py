"""Takes back the gradients of parameters that no rank has used.

A reduction gives every trained parameter of a flat parameter its gradient, zeros included. Each host knows which ones
its own backward has reached, so one small exchange at the end of the pass finds the others. No device is waited for.
"""

from __future__ import annotations

from anyshard.ranks.rollcall import RollCall
from anyshard.runtime.handle import Handle
from anyshard.state.param import ShardedParam
from anyshard.versions.subclasses import read_grad

_CALL = "the end of backward()"


class Usage:
    """Covers the reductions since the ranks last compared."""

    def __init__(self) -> None:
        self._reduced: list[Handle] = []
        self._used: set[ShardedParam] = set()
        self._has_missed_some = False
        #: Those that had no gradient before, and got one that this rank added nothing to.
        self._in_doubt: list[ShardedParam] = []

    @property
    def has_reductions(self) -> bool:
        return bool(self._reduced)

    @property
    def reduced_params(self) -> list[ShardedParam]:
        return [param for handle in dict.fromkeys(self._reduced) for param in handle.params]

    def note_used(self, param: ShardedParam) -> None:
        self._used.add(param)

    def note_reduction(self, handle: Handle, used: set[ShardedParam]) -> list[ShardedParam]:
        """Returns the parameters that get a gradient for now."""
        self._reduced.append(handle)
        self._used |= used
        if len(used) == len(handle.params):
            return handle.params
        receivers = [param for param in handle.params if param in used or param.local.requires_grad]
        missed = [param for param in receivers if param not in used]
        self._has_missed_some |= bool(missed)
        self._in_doubt += [param for param in missed if read_grad(param.local) is None]
        return receivers

    def find_unused(self, roll_call: RollCall) -> list[ShardedParam]:
        """On all ranks. Those that are to have no gradient after all."""
        (has_one_used_all,) = roll_call.maxima(_CALL, [not self._has_missed_some])
        if has_one_used_all:
            return []
        params = self.reduced_params
        is_used = dict(zip(params, roll_call.maxima(_CALL, [param in self._used for param in params])))
        return [param for param in self._in_doubt if not is_used[param]]
