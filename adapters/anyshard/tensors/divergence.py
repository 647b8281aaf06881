"""Weights and gradients that differ between the ranks. Each rank keeps its own whole, and no step may use them."""

from __future__ import annotations

import weakref
from collections.abc import Container
from typing import Any, Callable, NamedTuple

import torch

from anyshard.errors import ShardingError, some_of
from anyshard.tensors.expressions import checksum
from anyshard.tensors.storage import GlobalStorage


class _Diverged(NamedTuple):
    """It must not keep a dropped model alive."""

    storage: weakref.ref[GlobalStorage]
    model: int | None
    label: str
    is_gradient: bool


class DivergedStorages(dict[int, _Diverged]):
    """By the storages' names."""

    def add(self, name: int, storage: GlobalStorage, label: str) -> None:
        self[name] = _Diverged(weakref.ref(storage), storage.model, label, storage.is_gradient)

    def storages(self) -> dict[int, GlobalStorage | None]:
        return {name: each.storage() for name, each in sorted(self.items())}

    def labels(self, models: Container[int | None], with_gradients: bool) -> list[str]:
        found = (each for _, each in sorted(self.items()) if each.model in models) if self else ()
        return [each.label for each in found if with_gradients or not each.is_gradient]

    def refuse(self, call: str, models: Container[int | None], with_gradients: bool) -> None:
        if labels := self.labels(models, with_gradients):
            raise ShardingError(
                f"{call} finds that the ranks have different values of {some_of(labels, show=str)}, and a sharded "
                "model has only one. Make the same edits with the same seed on every rank, or follow them with "
                "dist.broadcast. Gradients differ after no_sync(), until a backward outside it. Weights differ after "
                "a step of optimizers whose settings or state differ."
            )


def find_differing(
    storages: dict[int, GlobalStorage | None],
    read: Callable[[GlobalStorage], torch.Tensor],
    exchange: Callable[[Any], list[Any]],
) -> dict[int, bool]:
    """On all ranks. Gives the names of those that differ, each with whether a rank has dropped it.

    Different expressions may still give one value, as when a rank has put a backup back.
    """
    mine = [
        "dead" if each is None else checksum(None if each.part is None and each.whole is None else read(each))
        for each in storages.values()
    ]
    found = {name: set(values) for name, *values in zip(storages, *exchange(mine))}
    return {name: "dead" in values for name, values in found.items() if len(values) > 1 or "dead" in values}
