"""Plain memory that would be shared with a global tensor, as after `.numpy()` or `plain.data = p.data`.

It is a whole copy. While it lives, its edits are taken in before the tensor is used, and it follows the tensor's.
"""

from __future__ import annotations

import weakref
from typing import Callable

import torch

from anyshard.errors import ShardingError
from anyshard.tensors.expressions import checksum
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import GlobalTensor
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.storages import is_borrowed, watch_storage

#: Gives a tensor over that memory, for as long as other code may have it.
Watch = Callable[[], "torch.Tensor | None"]
_MIRRORS: weakref.WeakValueDictionary[int, Mirror] = weakref.WeakValueDictionary()


def bytes_reached(tensor: torch.Tensor) -> range:
    if not tensor.numel():
        return range(0)
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return range(tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size())


def overlap(first: range, second: range) -> bool:
    return max(first.start, second.start) < min(first.stop, second.stop)


def mirrors_in(tensor: torch.Tensor) -> list[Mirror]:
    """Those that share memory with it."""
    reach = bytes_reached(tensor)
    mirrors = [mirror for each in _MIRRORS.valuerefs() if (mirror := each()) is not None]  # a thread may add one
    return [mirror for mirror in mirrors if overlap(mirror.reach, reach) and mirror.memory() is not None]


def watch_memory(tensor: torch.Tensor) -> Watch:
    """Nothing tells when the owner of borrowed memory lets go of it, so that is kept."""
    return (lambda: tensor) if is_borrowed(tensor) else watch_storage(tensor)


def mirror_in(storage: GlobalStorage, plain: torch.Tensor) -> None:
    """Both have the same value now, and share it from here on."""
    if plain.is_contiguous():
        Mirror(storage, plain.detach().view(-1))
    elif 0 not in plain.stride():  # an expanded tensor cannot be written to
        Mirror(storage, plain.detach())


class Mirror:
    """The whole copy. It adds itself to the storage, and leaves when nothing else uses its memory."""

    def __init__(self, storage: GlobalStorage, flat: torch.Tensor, is_behind: bool = False) -> None:
        """Memory with other strides, as of a channels-last weight, comes in the tensor's shape."""
        self._storage = storage
        self._memory, self.reach = watch_memory(flat), bytes_reached(flat)
        #: The mirrors of other storages in the same memory. Those are joined only by it, so it must stay.
        self._partners: weakref.WeakKeyDictionary[Mirror, torch.Tensor] = weakref.WeakKeyDictionary()
        for other in mirrors_in(flat):
            if other._storage is not storage and (theirs := other.memory()) is not None:
                self._partners[other], other._partners[self] = flat, theirs
        self._note(flat)
        if is_behind:
            self._moment = (-1, -1)
        _MIRRORS[id(self)] = self
        storage.synchronizer.mirrors.add(storage, self)
        storage.synchronizer.mirrors.copies.append(flat)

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
        self._storage.synchronizer.mirrors.remove(self._storage, self)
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
        is_absent = storage.part is None and storage.whole is None  # a gradient, until its reduction
        if is_absent or self._moment == storage.synchronizer.moment_of(storage):
            return
        flat = self._flat()
        if flat is None:
            return
        (value,) = storage.synchronizer.read([storage], "Memory that is shared with a sharded tensor")
        self._moment, now = storage.synchronizer.moment_of(storage), checksum(value)
        if now == self._checksum:  # then the memory is the newer one, if a partner has written to it
            return
        if self._partners and checksum(flat) not in (self._checksum, now):
            raise ShardingError(
                f"{storage.label or 'A sharded tensor'} shares its memory with another sharded tensor, and one call "
                "has changed both. Give an optimizer only one of them, or clone one."
            )
        flat.copy_(value.view(flat.shape))
        self._checksum = now


class Follower:
    """Another model's parameter, after `theirs.data = ours.data`. Edits go one way only, from ours to theirs."""

    def __init__(self, source: GlobalTensor, storage: GlobalStorage, target: GlobalTensor) -> None:
        self._source, self._storage, self._target = source, storage, target
        self._cell = target._anyshard_view.cell
        self._moment = storage.synchronizer.moment_of(storage)
        storage.synchronizer.mirrors.add(storage, self)

    def memory(self) -> None:
        return None

    def take_in(self) -> None:
        pass

    def part_ways(self) -> None:
        self._storage.synchronizer.mirrors.remove(self._storage, self)

    def follow(self) -> None:
        if self._target._anyshard_view.cell is not self._cell:  # it has been assigned something else
            self.part_ways()
            return
        now = self._storage.synchronizer.moment_of(self._storage)
        if now != self._moment:
            self._moment = now
            self._target.data.copy_(self._source)
