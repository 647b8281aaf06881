"""Plain memory that would be shared with a global tensor, as after `.numpy()` or `plain.data = p.data`.

It is a whole copy. While it lives, its edits are taken in before the tensor is used, and it follows the tensor's.
"""

from __future__ import annotations

from typing import Any

import torch

from anyshard.tensors.expressions import checksum
from anyshard.tensors.storage import GlobalStorage
from anyshard.versions.autograd import outside_autograd, watch_storage


class Mirror:
    def __init__(self, storage: GlobalStorage, flat: torch.Tensor) -> None:
        self._storage, self.memory = storage, watch_storage(flat)
        self._note(flat)
        storage.mirrors.append(self)
        # Held until the next forward, backward or step: a pointer keeps nothing alive.
        storage.synchronizer.shared_copies.append(flat)
        storage.synchronizer.mirrored.add(storage)

    def _note(self, flat: torch.Tensor) -> None:
        self._checksum, self._moment = checksum(flat), self._storage.synchronizer.moment_of(self._storage)

    def _flat(self) -> torch.Tensor | None:
        with outside_autograd():
            flat = self.memory()
        if flat is None and self in self._storage.mirrors:
            self._storage.mirrors.remove(self)
        return flat

    def take_in(self) -> None:
        if (flat := self._flat()) is not None and (now := checksum(flat)) != self._checksum:
            self._checksum = now
            self._storage.synchronizer.overwrite(
                self._storage, flat.to(self._storage.device, copy=True), "An edit of shared memory"
            )
            self._note(flat)

    def follow(self) -> None:
        storage = self._storage
        if self._moment != storage.synchronizer.moment_of(storage) and (flat := self._flat()) is not None:
            flat.copy_(storage.synchronizer.read([storage], "Memory that is shared with a sharded tensor")[0])
            self._note(flat)


class Follower:
    """Another model's parameter, after `theirs.data = ours.data`."""

    memory = None

    def __init__(self, source: torch.Tensor, storage: GlobalStorage, target: Any) -> None:
        self._source, self._storage, self._target, self._cell = source, storage, target, target._anyshard_view.cell
        self._moment = storage.synchronizer.moment_of(storage)
        storage.mirrors.append(self)
        storage.synchronizer.mirrored.add(storage)

    def take_in(self) -> None:
        pass

    def follow(self) -> None:
        if self._target._anyshard_view.cell is not self._cell:  # it has been assigned something else
            self._storage.mirrors.remove(self)
        elif self._moment != (now := self._storage.synchronizer.moment_of(self._storage)):
            self._moment = now
            self._target.data.copy_(self._source)
