"""The memory that a flat parameter is gathered into. It is never freed while other code has a view of it."""

from __future__ import annotations

import sys
from typing import Callable

import torch

from anyshard.errors import ShardingError
from anyshard.versions.storages import check_counting, count_users, is_resizable, storage_id, storage_of


class GatheredBuffer:
    """Counts the tensors that lie in it. Those beyond ours, the backend's and the marked ones are someone else's."""

    def __init__(self, label: str) -> None:
        check_counting()
        self._label = label
        self.flat = torch.empty(0)
        #: Its storage's id. None while it is not known, or if it is the shard itself and so never freed.
        self.key: int | None = None
        #: The views that autograd has saved through our hook. They ask for the weights when they are needed.
        self.saved_views = 0
        #: What frees it, while that has to wait.
        self._postponed_free: Callable[[], None] | None = None
        self._own_users, self._fewest_users = 0, sys.maxsize
        self._pin: torch.Tensor | None = None

    def adopt(self, flat: torch.Tensor, shard: torch.Tensor) -> bool:
        """The result of a gather. Returns whether it is the first."""
        if len(self.flat):
            if flat.data_ptr() != self.flat.data_ptr():
                raise ShardingError(f"The backend has gathered {self._label} into other memory than before.")
            return False
        self.flat, self._storage = flat, storage_of(flat)
        self.key = None if flat.data_ptr() == shard.data_ptr() else storage_id(flat)
        return True

    def _users(self) -> int:
        return 0 if self.key is None else count_users(self.key) - self.saved_views

    def other_users(self) -> int:
        return max(self._users() - self._own_users, 0)

    def note_gathered(self) -> None:
        """When a gather is complete. The fewest users yet are ours, since a collective's thread may let go late."""
        self._own_users = self._fewest_users = min(self._fewest_users, self._users())

    @property
    def is_held(self) -> bool:
        """It counts as free, and still has its values."""
        return self._postponed_free is not None

    def free(self, action: Callable[[], None], is_needed: bool) -> None:
        self._postponed_free = action
        if not is_needed:
            self.free_now()

    def free_now(self) -> None:
        """Only if nobody has a view, or just before it is filled again."""
        free, self._postponed_free = self._postponed_free, None
        if free is not None:
            self._free(free)

    def _free(self, free: Callable[[], None]) -> None:
        if self.key is not None and not is_resizable(self._storage):
            raise ShardingError(
                f"A forward or its hook has called numpy() on a weight of {self._label}, and torch cannot free memory "
                "that NumPy has had. Use weight.detach().clone().numpy()."
            )
        others = self.other_users()
        free()
        self._own_users = self._users() - others

    def run_freeing(self, action: Callable[[], torch.Tensor], is_needed: bool) -> torch.Tensor:
        """For a backend's call that frees it. If it `is_needed`, it gets its values back."""
        results: list[torch.Tensor] = []
        values = self.flat.clone() if is_needed else None
        self._free(lambda: results.append(action()))
        if values is not None:
            self.allocate()
            self.flat.data.copy_(values)
            self._postponed_free = self.shrink
        return results[0]

    def allocate(self) -> None:
        """Without the backend, which takes it for free."""
        self._storage.resize_(self.flat.numel() * self.flat.element_size())

    def shrink(self) -> None:
        self._storage.resize_(0)

    def pin(self) -> None:
        """Autograd may have saved weights that our hook has not seen."""
        self._pin = self.flat.detach()

    def unpin(self) -> None:
        self._pin = None
