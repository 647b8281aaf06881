"""Keeps what a call writes into gathered weights, which would otherwise be lost when they are freed."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
import torch.distributed as dist

from anyshard.config import dtype_name
from anyshard.errors import ShardingError
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.tensors.whole import value_of
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.subclasses import read_data, write_data

# Looking for a rounded edit reads from the device, so it stops after this many looks.
_LOOKS_FOR_ROUNDING = 3
# Unlike processors may round the same edit differently.
_TOLERANCE = 1e-5

Fingerprints = dict[ShardedParam, torch.Tensor]


class Edits:
    """One flat parameter's. `views` are its weights' places in the gathered buffer."""

    def __init__(
        self,
        fingerprints: Fingerprints,
        params: Sequence[ShardedParam],
        views: Sequence[torch.Tensor],
        is_transient: bool,
    ) -> None:
        self._fingerprints, self._params, self._views, self._is_transient = fingerprints, params, views, is_transient
        self._versions: list[int] = []
        self._before: list[torch.Tensor] | None = None
        self._looks = 0

    def restart(self, is_watching: bool) -> None:
        """From here on, a change is an edit. Edits through `.data` leave no trace, and show only while watching."""
        self._versions = [param.unsharded._version for param in self._params]
        self._before = None
        if is_watching:
            self.watch()

    def watch(self) -> None:
        if self._before is None and any(map(self._is_copy, self._params, self._views)):
            self._before = [_own_part(param, view).clone() for param, view in zip(self._params, self._views)]

    def _is_copy(self, param: ShardedParam, view: torch.Tensor) -> bool:
        return self._is_transient or param.shard.data_ptr() != view.data_ptr()

    def keep(self, goes_on_watching: bool, block: slice) -> None:
        has_looked = False
        for index, (param, view) in enumerate(zip(self._params, self._views)):
            is_marked = _take_back(param, view) or param.unsharded._version != self._versions[index]
            if is_marked and (param.is_split or param.trainable):
                self._fingerprints[param] = _fingerprint(view)
            if self._is_copy(param, view) and (is_marked or self._before is not None):
                now = _own_part(param, view)
                before = param.shard.to(now) if self._before is None else self._before[index]
                # Only what changed: the rest keeps its precision, and what an optimizer has done to it since.
                changed = (now != before).to(param.shard.device)
                param.shard.copy_(torch.where(changed, now.to(param.shard), param.shard))
                has_looked = True
                if now.dtype != param.shard.dtype and self._looks < _LOOKS_FOR_ROUNDING and changed.any():
                    self._looks = _LOOKS_FOR_ROUNDING
                    _warn_of_rounding(param, now.dtype)
        self._looks += has_looked
        self.restart(goes_on_watching)


class GlobalEdits:
    """The same for global parameters, whose unsharded form notices `.data` by itself."""

    def __init__(self, params: Sequence[ShardedParam], views: Sequence[torch.Tensor], is_transient: bool) -> None:
        self._params, self._views, self._is_transient = params, views, is_transient
        self._versions: list[int] = []
        self._has_warned = False

    def restart(self, is_watching: bool) -> None:
        self._versions = [param.unsharded._version for param in self._params]
        for param in self._params:
            param.before_edits = None

    def watch(self) -> None:
        pass

    def keep(self, goes_on_watching: bool, block: slice) -> None:
        edited = []
        for param, view, version in zip(self._params[block], self._views[block], self._versions[block]):
            if _take_edit(param, view, version):
                edited.append((param, view))
        if edited:  # first, since a write may ask for the edits so far
            self._versions[block] = [param.unsharded._version for param in self._params[block]]
        for param, view in edited:
            data, now = param.parameter.data, view.to(param.shard.device)
            if view.dtype != data.dtype:  # what has not changed keeps its precision
                data.masked_fill_(changed := now != value_of(data, "An edit").to(now.dtype), 0).add_(now * changed)
                if not self._has_warned:
                    self._has_warned = True
                    _warn_of_rounding(param, view.dtype)
            elif self._is_transient or view.data_ptr() != param.shard.data_ptr():
                data.copy_(now)

    def overwrite(self, param: ShardedParam) -> None:
        """The other way: give the unsharded weight the global parameter's value."""
        place = self._params.index(param)
        view = self._views[place]
        with outside_autograd():
            is_copy = self._is_transient or view.data_ptr() != param.shard.data_ptr()
            if _take_edit(param, view, self._versions[place]) and is_copy:
                raise ShardingError(
                    f"A call edited {param.name!r} both through its module and through a reference that was kept "
                    "from outside, and one edit would be lost. Edit it through the module only."
                )
            if is_copy:
                view.copy_(value_of(param.parameter, "An edit") if param.is_split else param.shard.view(param.shape))
            param.pass_on_version()
        self._versions[place] = param.unsharded._version


def _take_edit(param: ShardedParam, view: torch.Tensor, version: int) -> bool:
    """Whether a call has edited the unsharded weight."""
    before, param.before_edits = param.before_edits, None
    is_marked = _take_back(param, view) or param.unsharded._version != version
    return is_marked or (before is not None and not torch.equal(before, view))


def _fingerprint(view: torch.Tensor) -> torch.Tensor:
    values = (view.real if view.is_complex() else view).float()
    return torch.stack([values.sum(), torch.linalg.vector_norm(values)])


def compare_edits(sharded: ShardedState, mine: Fingerprints) -> None:
    """Each rank keeps its own range of an edit, so edits that differ would be mixed."""
    topology = sharded.topology
    if topology.everyone.size == 1:
        return
    topology.watchdog.record("compare the weights that the call has edited")
    with outside_autograd(), topology.watchdog.communicating:
        absent = torch.full((4,), -torch.inf, device=topology.device)
        rows = [torch.cat([mine[param], -mine[param]]) if param in mine else absent for param in sharded.params]
        extremes = topology.everyone.all_reduce(torch.stack(rows), dist.ReduceOp.MAX).cpu()
    spreads, scales = (extremes[:, :2] + extremes[:, 2:]).amax(1), extremes[:, :2].abs().sum(1)
    for param, differs in zip(sharded.params, (spreads > _TOLERANCE * scales).tolist()):
        if differs:
            raise ShardingError(
                f"A call edited {param.name!r} differently on different ranks, as F.embedding(max_norm=...) does. "
                "Edit it alike on all ranks, say after the optimizer's step, or make it a buffer."
            )


def _own_part(param: ShardedParam, view: torch.Tensor) -> torch.Tensor:
    return view.view(-1)[param.start : param.stop]


def _take_back(param: ShardedParam, view: torch.Tensor) -> bool:
    """Undo `whole.data = other`, keeping the values."""
    whole = param.unsharded
    if whole.data_ptr() == view.data_ptr():
        return False
    other = read_data(whole)
    write_data(whole, view)
    if other.shape != view.shape:
        raise ShardingError(f"{param.name!r} changed shape inside a call. Resize it before wrapping.")
    view.copy_(other)
    return True


def _warn_of_rounding(param: ShardedParam, dtype: torch.dtype) -> None:
    warnings.warn(
        f"anyshard: a call edits {param.name!r} while it is in {dtype_name(dtype)}, so small changes are lost. For a "
        "moving average use update_ema(), and for other edits `with model.gathered(writeback=True):`.",
        stacklevel=2,
    )
