"""A save in our format that one rank makes alone. The others write their own ranges, on the side channel's thread."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from anyshard.checkpoint.optimizer_state import Groups, Names, by_name, groups_in
from anyshard.config import class_path
from anyshard.formats import destination, values, writer
from anyshard.formats.dtypes import name_of, width_of
from anyshard.formats.groups import Group
from anyshard.formats.manifest import writing
from anyshard.formats.storage import Location
from anyshard.plan.names import plain_name
from anyshard.slicing import Slicing
from anyshard.state import has_shape, parameters_of
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import storage_behind
from anyshard.tensors.whole import value_of


class _ManifestKey(NamedTuple):
    """Of a tensor in the manifest. A model's own has no optimizer and no field."""

    optimizer: str | None
    name: str
    field: str | None
    shape: tuple[int, ...]


class LoneSave:
    def __init__(self) -> None:
        self._id = writer.new_save_id()
        self._share = writer.Share(self._id, 0)
        self._share.index.update(names={}, omitted=[])
        self._sharded: dict[_ManifestKey, GlobalStorage] = {}
        self._first_names: dict[object, str] = {}

    def add_tensor(self, name: str, tensor: torch.Tensor) -> None:
        storage = storage_behind(tensor)
        tie = (storage.expression.id, tensor.shape) if storage is not None and storage.is_agreed else name
        if self._share.index["names"].setdefault(name, self._first_names.setdefault(tie, name)) == name:
            self._add(_ManifestKey(None, name, None, tuple(tensor.shape)), tensor)

    def describe_modules(self, entry: dict[str, Any]) -> None:
        self._share.index["modules"] = entry

    def omit(self, name: str) -> None:
        self._share.index["omitted"].append(name)

    def add_optimizer(self, key: str, model: Any, optimizer: Any, groups: Any, state: Mapping[int, Any]) -> None:
        """`groups` and `state` are those of its state dict. They are stored under the model's names."""
        names = saved_names(model, groups_in(optimizer))
        shapes = {own[0]: parameter.shape for parameter, own in names.items()}
        named = by_name(groups_in(optimizer), names, {"param_groups": groups, "state": state})
        states: dict[str, Any] = {}
        entry = {"class": class_path(type(optimizer)), "groups": self._share.encode(named["param_groups"], "optimizer")}
        self._share.index["optimizers"][key] = {**entry, "state": states}
        for name, entries in named["state"].items():
            fields = [field for field, value in entries.items() if has_shape(field, value, shapes[name])]
            rest = {field: value for field, value in entries.items() if field not in fields}
            states[name] = {"values": values.encode(rest, "optimizer", self._store), "tensors": {}}
            for field in fields:
                self._add(_ManifestKey(key, name, field, tuple(shapes[name])), entries[field])

    def write(self, folder: Location, module_state: Any, extra: Any, group: Group | None = None) -> None:
        index, storages = self._share.index, list(self._sharded.values())
        index["module_state"] = values.encode(module_state, "state_dict", self._store)
        index["extras"] = [values.encode(extra, "checkpoint", self._store)]
        with writing(folder):
            writer.prepare(folder)
            self._check_destination(folder, storages)
            self._share.write(folder)
            if storages:
                spans, synchronizer = (
                    [(each.split.spans, each.split.order) for each in storages],
                    storages[0].synchronizer,
                )
                holders = storages[0].split.team.ranks
                arguments = (folder.absolute(), self._id, [*self._sharded], spans)
                synchronizer.run_on(holders, _write_parts, *arguments, storages=storages)
            writer.commit(folder, self._id, 1 + (storages[0].split.team.size if storages else 0), group)

    def _check_destination(self, folder: Location, storages: list[GlobalStorage]) -> None:
        sizes: collections.Counter[int] = collections.Counter()
        for storage in storages:
            for holder, start, stop in storage.split.spans:
                sizes[holder] += (stop - start) * width_of(name_of(storage.dtype))
        destination.require_room(folder, self._share.nbytes + sum(sizes.values()))
        if storages:
            holders, synchronizer = storages[0].split.team.ranks, storages[0].synchronizer
            synchronizer.run_on(holders, _mark, folder.absolute(), self._id, max(sizes.values(), default=0))
            try:
                destination.require_marks(folder, self._id, holders)
            finally:
                synchronizer.run_on(holders, _unmark, folder.absolute(), self._id)

    def _add(self, place: _ManifestKey, tensor: torch.Tensor) -> None:
        storage, first = storage_behind(tensor), next(iter(self._sharded.values()), None)
        if storage is not None and storage.is_agreed and storage.split.group_id == (first or storage).split.group_id:
            self._sharded[place] = storage
        else:
            _add_range(self._share, place, 0, value_of(tensor, "Saving a checkpoint"))

    def _store(self, tensor: torch.Tensor) -> Any:
        return self._share.add_range("extra", tensor.shape, 0, value_of(tensor, "Saving a checkpoint"))


def saved_names(model: nn.Module, groups: Groups) -> Names:
    """A parameter that is not the model's has only its position in the optimizer."""
    members = [each for group in groups for each in group]
    names = {each: [f"parameter {position}"] for position, each in enumerate(members)}
    names.update({parameter: [plain_name(name)] for name, parameter in parameters_of(model).items()})
    return names


def _mark(holder: int, parts: object, folder: Location, save_id: str, size: int) -> None:
    with writing(folder):
        destination.mark(folder, save_id, dist.get_rank(), size)


def _unmark(holder: int, parts: object, folder: Location, save_id: str) -> None:
    destination.unmark(folder, save_id, dist.get_rank())


def _write_parts(
    holder: int,
    parts: Sequence[torch.Tensor],
    folder: Location,
    save_id: str,
    places: Sequence[_ManifestKey],
    spans: Any,
) -> None:
    share = writer.Share(save_id, 1 + holder)
    for part, place, (its_spans, order) in zip(parts, places, spans):
        _add_range(share, place, next((start for rank, start, _ in its_spans if rank == holder), 0), part, order)
    share.write(folder)


def _add_range(
    share: writer.Share, place: _ManifestKey, start: int, part: torch.Tensor, order: Slicing | None = None
) -> None:
    entry = share.add_range("/".join(filter(None, place[:3])), place.shape, start, part, order)
    if place.optimizer is None:
        share.index["tensors"][place.name] = entry
    else:
        states = share.index["optimizers"].setdefault(place.optimizer, {"state": {}})["state"]
        states.setdefault(place.name, {"values": {}, "tensors": {}})["tensors"][str(place.field)] = entry
