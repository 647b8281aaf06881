"""Keeps what a call writes into gathered weights, which would otherwise be lost when they are freed."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch

from anyshard.config import dtype_name
from anyshard.errors import ShardingError
from anyshard.runtime.former_views import FormerViews
from anyshard.runtime.gathered import GatheredBuffer
from anyshard.state import slices
from anyshard.state.global_weight import weight_of
from anyshard.state.param import ShardedParam
from anyshard.tensors.whole import value_of
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.subclasses import as_plain_tensors, outside_modes, read_data, write_data


class Edits:
    """One flat parameter's. `views` are its weights' places in the gathered buffer."""

    def __init__(self, buffer: GatheredBuffer, params: Sequence[ShardedParam], views: Sequence[torch.Tensor]) -> None:
        self._params, self._views = params, views
        self.former_views = FormerViews(buffer, params, views)
        self._versions: list[int] = []
        self._has_warned = False

    def restart(self) -> None:
        """From here on, a change is an edit."""
        self._versions = _versions_of(self._params)

    def take_snapshots(self) -> None:
        """Other code has views, through whose `.data` it can write at any time with no trace."""
        for param in self._params:
            param.expect_unseen_edits()

    def take_snapshot_from_shards(self, param: ShardedParam, can_read_alone: bool) -> None:
        view, storage = self._views[self._params.index(param)], weight_of(param).storage
        if not param.is_split:
            param.before_edits = param.shard.to(view, copy=True)
        elif can_read_alone:
            param.before_edits = param.own_slice(storage.synchronizer.read_alone(storage)).to(view, copy=True)
        else:
            param.expect_unseen_edits()
            is_counted = _versions_of([param]) != [self._versions[self._params.index(param)]]
            if not is_counted and not _has_same_bits(param.cut(view), param.shard.to(view)):
                raise ShardingError(
                    f"A call edited {param.name!r} through NumPy, which local parameters cannot follow. Edit the "
                    "tensor itself."
                )

    def drop_snapshots(self) -> None:
        for param in self._params:
            param.before_edits = None

    def take(self, place: int) -> bool:
        """Whether that weight has been edited since the last look."""
        param = self._params[place]
        with as_plain_tensors():
            version, self._versions[place] = self._versions[place], param.unsharded._version
            return self._take_edit(place, version)

    @outside_modes
    def keep(self, block: slice) -> None:
        """Write the edits of those weights to the global parameters."""
        edited = []
        with as_plain_tensors():
            for place in range(len(self._params))[block]:
                if self._take_edit(place, self._versions[place]):
                    edited.append((self._params[place], self._views[place]))
        if edited:  # first, since a write may ask for the edits so far
            self._versions[block] = _versions_of(self._params[block])
        for param, view in edited:
            if param.computes_on_shard:  # only an assignment needs passing on
                param.parameter.data = _take_assigned(param, param.shard.view(param.shape)).to(param.shard)
                continue
            if param.is_sliced:
                raise slices.refuse(param, "A forward cannot edit that. Edit the parameter between steps.")
            data, now = param.parameter.data, view.to(param.shard.device)
            if view.dtype != data.dtype:  # what has not changed keeps its precision
                changed = now != value_of(data, "An edit").to(now.dtype)
                data.masked_fill_(changed, 0).add_(now * changed)
                if not self._has_warned:
                    self._has_warned = True
                    _warn_of_rounding(param, view.dtype)
            else:
                data.copy_(now)

    def overwrite(self, param: ShardedParam) -> None:
        """The other way: give the unsharded weight the global parameter's value."""
        place = self._params.index(param)
        view = self._views[place]
        with outside_autograd():
            is_copy = not param.computes_on_shard
            if is_copy and self.take(place):
                raise ShardingError(
                    f"A call edited {param.name!r} both through its module and through a reference that was kept "
                    "from outside, and one edit would be lost. Edit it through the module only."
                )
            if is_copy:
                view.copy_(param.own_slice(value_of(param.parameter, "An edit") if param.is_split else param.shard))
            if param.before_edits is not None:
                param.before_edits = view.clone()
            ShardedParam.pass_on_versions([param])
        (self._versions[place],) = _versions_of([param])

    def is_untouched(self, block: slice) -> bool:
        """As nearly always. It tells for all at once that `_take_edit` would find nothing."""
        params, address = self._params[block], torch.Tensor.data_ptr
        if [param for param in params if param.before_edits is not None or param.computes_on_shard]:
            return False
        if lent := [each for param in params for each in param.lent]:
            if any(not each.is_inference() and each._version for each in lent):
                return False
            for param in params:
                param.lent = []
        leaves = [param.unsharded for param in params]
        with as_plain_tensors():
            is_unedited = [leaf._version for leaf in leaves] == self._versions[block]
            return is_unedited and [*map(address, leaves)] == [*map(address, self._views[block])]

    def _take_edit(self, place: int, version: int) -> bool:
        """Whether a call has edited the unsharded weight, in a way that has not reached the shard."""
        param, view = self._params[place], self._views[place]
        lent, param.lent = param.lent, []
        if param.computes_on_shard:
            return param.unsharded.data_ptr() != param.shard.data_ptr()
        is_edited = param.unsharded._version != version
        if lent:
            is_edited |= any(not each.is_inference() and each._version for each in lent)
        if param.unsharded.data_ptr() != view.data_ptr() or (
            param.unsharded.stride() != view.stride() and view.numel() > 1
        ):
            assigned = _take_assigned(param, view).clone()  # it may be a view of the same weight
            self.former_views.move(place)
            view.copy_(assigned)
            is_edited = True
        if param.before_edits is not None:
            is_edited = is_edited or not _has_same_bits(param.before_edits, view)
            if is_edited:
                param.before_edits = view.clone()
        return is_edited


def _versions_of(params: Sequence[ShardedParam]) -> list[int]:
    with as_plain_tensors():  # or one that is out of use would answer for the global parameter
        return [param.unsharded._version for param in params]


def _has_same_bits(first: torch.Tensor, second: torch.Tensor) -> bool:
    """So that NaN is no edit."""
    return torch.equal(first.reshape(-1).view(torch.uint8), second.reshape(-1).view(torch.uint8))


def _take_assigned(param: ShardedParam, view: torch.Tensor) -> torch.Tensor:
    """Undo `unsharded.data = other`, and return that."""
    other: torch.Tensor = read_data(param.unsharded)
    write_data(param.unsharded, view)
    if other.shape != view.shape:
        raise ShardingError(f"{param.name!r} changed shape inside a call. Resize it before wrapping.")
    return other


def _warn_of_rounding(param: ShardedParam, dtype: torch.dtype) -> None:
    warnings.warn(
        f"anyshard: a call edits {param.name!r} while it is in {dtype_name(dtype)}, so small changes are lost. For a "
        "moving average use update_ema(), and for other edits `with model.gathered(writeback=True):`.",
        stacklevel=2,
    )
