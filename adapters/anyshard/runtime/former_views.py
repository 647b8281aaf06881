"""When a weight is assigned other `.data`, the views of it keep the old values. They have to leave its buffer."""

from __future__ import annotations

import collections
import gc
from collections.abc import Iterable, Sequence

import torch

from anyshard.errors import ShardingError
from anyshard.runtime.gathered import GatheredBuffer
from anyshard.state.param import ShardedParam
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.storages import count_holders, storage_id, storage_of
from anyshard.versions.subclasses import as_plain_tensors, write_data


class FormerViews:
    """One buffer's. `places` are its weights' places in it."""

    def __init__(self, buffer: GatheredBuffer, params: Sequence[ShardedParam], places: Sequence[torch.Tensor]) -> None:
        self._buffer, self._params, self._places = buffer, params, places

    def move(self, index: int) -> torch.Tensor | None:
        """Points the views of that weight at a copy, and returns it. None if there are no views."""
        param, place = self._params[index], self._places[index]
        if not self._buffer.other_users():
            return None
        with as_plain_tensors(), outside_autograd():
            found = self._find()
            views = [view for view in found if _starts_within(view, place)]
            # Within a call, autograd may have views that Python does not see. They need no old values.
            misses_some = len(found) < self._buffer.other_users() and not (param.is_in_use or self._buffer.is_pinned)
            if misses_some or (views and self._buffer.is_fixed) or _is_any_held_outside_python(views):
                raise ShardingError(
                    f"{param.name!r} is being assigned other .data, and memory that a forward has kept of its unit "
                    "cannot keep the old values: NumPy or another process has had it, DLPack, a storage object or a "
                    "graph has it, or gc.freeze() hides it. Keep a clone, or assign with copy_()."
                )
            return _point_at_copy(views, place) if views else None

    def _find(self) -> list[torch.Tensor]:
        """Others' tensors in the buffer. The search is slow, so those that the weights have noted come first."""
        noted = self._with_bases(each() for param in self._params for each in param.unsharded_aliases)
        if len(noted) >= self._buffer.other_users():
            return noted
        length = len(self._buffer.flat)
        tensors = [each for each in gc.get_objects() if type(each) in (torch.Tensor, torch.nn.Parameter)]
        # Those that span the buffer are the backend's.
        found = self._with_bases([*noted, *(each for each in tensors if self._has(each) and each.shape != (length,))])
        for param, place in zip(self._params, self._places):
            param.note_unsharded_aliases([each for each in found if _starts_within(each, place)])
        return found

    def _with_bases(self, tensors: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
        ours = {id(each) for each in (self._buffer.flat, *self._places, *(param.unsharded for param in self._params))}
        views = [each for each in tensors if each is not None and id(each) not in ours and self._has(each)]
        views = [each for each in views if each._cdata not in self._buffer.saved_views]
        bases = [each._base for each in views if each._base is not None and id(each._base) not in ours]
        return list({id(each): each for each in (*views, *filter(self._has, bases))}.values())

    def _has(self, tensor: torch.Tensor) -> bool:
        try:
            return storage_id(tensor) == self._buffer.key
        except RuntimeError:  # it is sparse, say
            return False


def _offset_in(view: torch.Tensor, place: torch.Tensor) -> int:
    """In bytes."""
    return int(view.storage_offset() * view.element_size() - place.storage_offset() * place.element_size())


def _starts_within(view: torch.Tensor, place: torch.Tensor) -> bool:
    return 0 <= _offset_in(view, place) < place.numel() * place.element_size()


def _is_any_held_outside_python(views: Sequence[torch.Tensor]) -> bool:
    """Such a holder may have noted the address."""
    as_base = collections.Counter(id(view._base) for view in views)
    return any(count_holders(view) > 1 + as_base[id(view)] for view in views)


def _point_at_copy(views: Sequence[torch.Tensor], place: torch.Tensor) -> torch.Tensor:
    # Autograd finds a view in its base by their offsets, so those must stay.
    start = int(place.storage_offset()) if any(view.requires_grad for view in views) else 0
    copy = place.new_empty(start + place.numel())[start:].copy_(place.view(-1))
    for view in views:
        offset = (start * place.element_size() + _offset_in(view, place)) // view.element_size()
        write_data(view, view.new_empty(0).set_(storage_of(copy), offset, view.shape, view.stride()))
    return copy
