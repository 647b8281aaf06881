"""Keeps all the memory that is shared with global tensors (`shared_memory.py`) in step with them."""

from __future__ import annotations

import weakref

import torch

from anyshard.tensors.storage import GlobalStorage, SharedMemory


class Mirrors:
    """Of one synchronizer's storages."""

    def __init__(self) -> None:
        #: Those that have any, by `id`.
        self.storages: weakref.WeakValueDictionary[int, GlobalStorage] = weakref.WeakValueDictionary()
        #: Keeps their memory until its last edits have been taken in, and while only a pointer leads to it.
        self.copies: list[torch.Tensor] = []

    def add(self, storage: GlobalStorage, mirror: SharedMemory) -> None:
        storage.mirrors.append(mirror)
        self.storages[id(storage)] = storage

    def remove(self, storage: GlobalStorage, mirror: SharedMemory) -> None:
        if mirror in storage.mirrors:
            storage.mirrors.remove(mirror)
        if not storage.mirrors:
            self.storages.pop(id(storage), None)

    def take_in(self) -> None:
        for mirror in self._each_mirror():
            mirror.take_in()
        self.copies.clear()  # which ends the memory that nobody else has
        self.copies += [flat for mirror in self._each_mirror() if (flat := mirror.memory()) is not None]

    def follow(self) -> None:
        for mirror in self._each_mirror() if self.storages else ():
            mirror.follow()

    def reconcile(self) -> None:
        """Brings the edits of each to the others of its storage."""
        if any(len(storage.mirrors) > 1 for storage in self._each_storage()):
            self.take_in()
            self.follow()

    def _each_storage(self) -> list[GlobalStorage]:
        """In an order that is the same on all ranks. Another thread may be adding one."""
        storages = [storage for each in self.storages.valuerefs() if (storage := each()) is not None]
        return sorted(storages, key=lambda each: each.name or 0)

    def _each_mirror(self) -> list[SharedMemory]:
        return [mirror for storage in self._each_storage() for mirror in storage.mirrors]
