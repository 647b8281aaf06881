"""Plain memory that would be shared with a global tensor, as after `.numpy()` or `plain.data = p.data`.

It is a whole copy. While it lives, its edits are taken in before the tensor is used, and it follows the tensor's.
"""

from __future__ import annotations

import torch

from anyshard.tensors.expressions import checksum
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.storages import watch_storage


class Mirror:
    """The whole copy. It adds itself to the storage, and leaves when nothing else uses its memory."""

    def __init__(self, storage: GlobalStorage, flat: torch.Tensor, is_behind: bool = False) -> None:
        """Memory with other strides, as of a channels-last weight, comes in the tensor's shape."""
        self._storage = storage
        self._memory = watch_storage(flat)
        self._note(flat)
        if is_behind:
            self._moment = (-1, -1)
        storage.synchronizer.add_mirror(storage, self)
        storage.synchronizer.shared_copies.append(flat)

    def memory(self) -> torch.Tensor | None:
        return self._memory()

    def _note(self, flat: torch.Tensor) -> None:
        """The two are equal now."""
        self._checksum = checksum(flat)
        self._moment = self._storage.synchronizer.moment_of(self._storage)

    def _flat(self) -> torch.Tensor | None:
        with outside_autograd():
            flat = self.memory()
        if flat is None:
            self.part_ways()
        return flat

    def part_ways(self) -> torch.Tensor | None:
        self._storage.synchronizer.remove_mirror(self._storage, self)
        with outside_autograd():
            return self.memory()

    def take_in(self) -> None:
        storage, flat = self._storage, self._flat()
        if flat is None:
            return
        now = checksum(flat)
        if now != self._checksum:
            self._checksum = now  # first, since the write may come back here
            value = flat.to(storage.device, copy=True).reshape(-1)
            storage.synchronizer.overwrite(storage, value, "An edit of shared memory")
            self._note(flat)

    def follow(self) -> None:
        storage = self._storage
        if self._moment == storage.synchronizer.moment_of(storage):
            return
        flat = self._flat()
        if flat is not None:
            (value,) = storage.synchronizer.read([storage], "Memory that is shared with a sharded tensor")
            flat.copy_(value.view(flat.shape))
            self._note(flat)


class Follower:
    """Another model's parameter, after `theirs.data = ours.data`. Edits go one way only, from ours to theirs."""

    def __init__(self, source: GlobalTensor, storage: GlobalStorage, target: GlobalTensor) -> None:
        self._source, self._storage, self._target = source, storage, target
        self._cell = target._anyshard_view.cell
        self._moment = storage.synchronizer.moment_of(storage)
        storage.synchronizer.add_mirror(storage, self)

    def memory(self) -> None:
        return None

    def take_in(self) -> None:
        pass

    def part_ways(self) -> None:
        self._storage.synchronizer.remove_mirror(self._storage, self)

    def follow(self) -> None:
        if self._target._anyshard_view.cell is not self._cell:  # it has been assigned something else
            self.part_ways()
            return
        now = self._storage.synchronizer.moment_of(self._storage)
        if now != self._moment:
            self._moment = now
            self._target.data.copy_(self._source)
