"""A view of a weight that has outlived its forward shares that weight's value, as it would unsharded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Protocol

import torch

from anyshard.errors import ShardingError
from anyshard.state.global_weight import weight_of
from anyshard.state.param import ShardedParam
from anyshard.tensors.synchronizer import Synchronizer


class BufferOwner(Protocol):
    """The weight's `Handle`."""

    @property
    def params(self) -> Sequence[ShardedParam]: ...

    def keep_edits(self, block: slice) -> None: ...

    def overwrite(self, param: ShardedParam) -> None: ...

    def move_views(self, place: int) -> torch.Tensor | None: ...

    def is_edited(self, place: int) -> bool: ...


class KeptView:
    """One weight's place in a buffer that is out of use, as `SharedMemory` of the global parameter.

    We know only that someone has a view of the buffer, so each of its weights gets one of these.
    """

    def __init__(self, handle: BufferOwner, place: int, synchronizer: Synchronizer | None) -> None:
        """With no `synchronizer`, writes to the shard go unseen, so the view catches up only at the next gather."""
        self._handle, self._place, self._param = handle, place, handle.params[place]
        self._storage = weight_of(self._param).storage
        self._synchronizer = synchronizer
        if synchronizer is not None:
            self._moment = synchronizer.moment_of(self._storage)
            synchronizer.mirrors.add(self._storage, self)

    def memory(self) -> None:
        return None

    def take_in(self) -> None:
        self._handle.keep_edits(slice(self._place, self._place + 1))

    def follow(self) -> None:
        assert self._synchronizer is not None
        now = self._synchronizer.moment_of(self._storage)
        if now != self._moment:
            self._moment = now
            self._handle.overwrite(self._param)

    def part_ways(self) -> torch.Tensor | None:
        self.follow()
        moved = self._handle.move_views(self._place)
        return moved if moved is not None and moved.dtype == self._storage.dtype else None

    def close(self) -> None:
        if self._synchronizer is not None:
            self.take_in()
            self._synchronizer.mirrors.remove(self._storage, self)
        elif self._handle.is_edited(self._place):
            raise ShardingError(
                f"{self._param.name!r} was edited through a view that a forward had kept, and its shard may have "
                "changed since. Edit it through its module."
            )
