"""The memory that a flat parameter is gathered into. It is never freed or moved while other code has it."""

from __future__ import annotations

import sys
from typing import Callable, TypeVar

import torch

from anyshard.backends.protocol import Holder
from anyshard.errors import ShardingError
from anyshard.versions.storages import check_counting, count_users, is_resizable, storage_id, storage_of

_Result = TypeVar("_Result")


class GatheredBuffer:
    """Counts the tensors that lie in it. Those beyond ours, the backend's and the marked ones are someone else's."""

    def __init__(self, label: str, holder: Holder) -> None:
        check_counting()
        self._label, self._holder = label, holder
        self.flat = torch.empty(0)
        #: Its storage's id. None while it is not known, or if it is the shard itself and so never freed.
        self.key: int | None = None
        #: The views that autograd has saved through our hook, by `_cdata`. They ask for the weights when needed.
        self.saved_views: dict[int, None] = {}
        #: It counts as free, and still has its memory.
        self.is_held = False
        self._own_users, self._fewest_users = 0, sys.maxsize
        self._pin: torch.Tensor | None = None

    def adopt(self, flat: torch.Tensor) -> bool:
        """The result of a gather. Returns whether it is the first."""
        if len(self.flat):
            if flat.data_ptr() != self.flat.data_ptr():
                raise ShardingError(f"The backend has gathered {self._label} into other memory than before.")
            return False
        self.flat, self._storage = flat, storage_of(flat)
        self.key = None if flat.data_ptr() == self._holder.shard.data_ptr() else storage_id(flat)
        return True

    def _users(self) -> int:
        if self.key is None:
            return 0
        # New releases give all who ask the same storage object, which `count_users` counts once. It must not go through
        # a Python function on its way here, since a call holds more references while the compiler watches.
        return count_users(self.key) + sys.getrefcount(self._storage) - len(self.saved_views)

    def _is_shared(self) -> bool:
        """With other processes, of which we cannot tell when they let go."""
        return self.key is not None and not self.flat.is_cuda and self._storage.is_shared()

    def _other_users_here(self) -> int:
        return max(self._users() - self._own_users, 0)

    def other_users(self) -> int:
        return self._other_users_here() + self._is_shared()

    @property
    def is_fixed(self) -> bool:
        """torch can never resize memory that NumPy or another process has had."""
        return self.key is not None and (not is_resizable(self._storage) or self._is_shared())

    def note_gathered(self) -> None:
        """When a gather is complete. The fewest users yet are ours, since a collective's thread may let go late."""
        self._own_users = self._fewest_users = min(self._fewest_users, self._users())

    def gather(self) -> torch.Tensor:
        whole = self._call_holder(self._holder.gather)
        self.is_held = False
        return whole

    def run_freeing(self, action: Callable[[], _Result], is_needed: bool) -> _Result:
        """For a call of the backend that frees it. If it `is_needed`, it is held."""
        self.is_held, others = is_needed or self.is_fixed, self._other_users_here()
        result = self._call_holder(action)
        self._own_users = self._users() - others
        return result

    def _call_holder(self, action: Callable[[], _Result]) -> _Result:
        self._holder.keeps_memory = self.is_held
        try:
            return action()
        finally:
            self._holder.keeps_memory = False

    def allocate(self) -> None:
        """Without the backend, which takes it for free."""
        if not self.is_held:
            self._storage.resize_(self.flat.numel() * self.flat.element_size())
        self.is_held = False

    def release(self) -> None:
        """The memory that was held. Only if nobody has a view."""
        if self.is_held and not self.is_fixed:
            self.is_held = False
            self._storage.resize_(0)

    @property
    def is_pinned(self) -> bool:
        return self._pin is not None

    def pin(self) -> None:
        """Autograd may have saved weights that our hook has not seen."""
        self._pin = self.flat.detach()

    def unpin(self) -> None:
        self._pin = None
