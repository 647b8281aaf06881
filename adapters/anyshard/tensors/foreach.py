"""torch's functions on lists of tensors. They run in one call where the parts line up, and else tensor by tensor."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import Any, Callable

import torch
import torch.distributed as dist

from anyshard.patching import Function
from anyshard.tensors import elementwise, expressions, reductions, whole
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import Args, GlobalTensor, Kwargs, replaced, requires_grad, storage_behind, tensors_in
from anyshard.versions.subclasses import foreach_returns_its_list

Run = Callable[[Function, str, Args, Kwargs], Any]


class OnOneTensor:
    """A function on lists, for one item of each."""

    def __init__(self, function: Function, lists: Sequence[bool]) -> None:
        self._function, self._lists = function, lists
        self.__name__ = function.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        result = self._function(*([value] if is_list else value for value, is_list in zip(args, self._lists)), **kwargs)
        return result[0] if result else args[0]


def run(function: Function, name: str, args: Args, kwargs: Kwargs, run_one: Run) -> Any:
    records = torch.is_grad_enabled() and any(map(requires_grad, tensors_in(args, kwargs)))
    if name == "_foreach_norm" and not records:
        return _norms(function, args, kwargs)
    if name.startswith("_amp_foreach") and _try_unscaling(function, *args):
        return None
    lists = [isinstance(value, (list, tuple)) and len(value) > 0 for value in args]
    one = OnOneTensor(function, lists)
    rows = [
        [value[index] if is_list else value for value, is_list in zip(args, lists)] for index in range(len(args[0]))
    ]
    if not name.startswith("_foreach_"):  # a fused optimizer kernel, which writes to several of them
        for row in rows:
            whole.run(one, name, row, kwargs, tensors_in(row, {}))
        return None
    if name.endswith("_") and not records and _try_editing_at_once(function, one, rows, args, kwargs):
        return edited(args[0])
    results = [run_one(one, name, row, kwargs) for row in rows]
    return edited(args[0]) if name.endswith("_") else tuple(results)


def edited(tensors: Any) -> Any:
    """What torch's own would return: the list, or on old releases nothing."""
    return tensors if foreach_returns_its_list() else None


def _try_editing_at_once(function: Function, one: Function, rows: list[list[Any]], args: Args, kwargs: Kwargs) -> bool:
    name = function.__name__
    if not elementwise.is_elementwise(name):
        return False
    ours, others = [], []
    for row in rows:
        operation = elementwise.plan(one, name, row, kwargs, True) if isinstance(row[0], GlobalTensor) else None
        if operation and all(operation.lines_up(value) for value in row if elementwise.is_dense(value)):
            ours.append(operation)
        elif any(isinstance(value, GlobalTensor) for value in row):
            return False
        else:
            others.append(row)
    if len({operation.storage.synchronizer for operation in ours}) != 1:
        return False

    def at_once() -> None:
        # Up to torch 2.1 these kernels skip their last launch if the last tensor is empty.
        parts = [each.mapped(each.part_of)[0] for each in ours if each.storage.part.numel()]
        if parts:
            columns = zip(zip(*parts), args)
            function(*(list(column) if isinstance(arg, (list, tuple)) else arg for column, arg in columns), **kwargs)

    elementwise.edit(ours, at_once)
    for row in others:
        one(*row, **kwargs)
    return True


def _norms(function: Function, args: Args, kwargs: Kwargs) -> tuple[torch.Tensor, ...]:
    """With one collective for all tensors that can share one."""
    results: dict[int, torch.Tensor] = {}
    batches: dict[tuple[Any, ...], dict[int, GlobalStorage]] = collections.defaultdict(dict)
    for index, tensor in enumerate(args[0]):
        storage = storage_behind(tensor)
        reduction = None if storage is None else reductions.parse("_foreach_norm", args[1:], kwargs, storage.dtype)
        if storage is None or reduction is None:
            results[index] = function([whole.value_of(tensor, "_foreach_norm()")], *args[1:], **kwargs)[0]
        else:
            key = (reduction, storage.synchronizer, storage.split.group_id, storage.dtype, storage.device)
            batches[key][index] = storage
    for key, storages in batches.items():
        totals = reductions.compute(key[0], list(storages.values()), "_foreach_norm()")
        results.update(zip(storages, totals.values))
    return tuple(results[index] for index in range(len(args[0])))


def _try_unscaling(
    function: Function, gradients: Sequence[torch.Tensor], found_inf: torch.Tensor, scale: torch.Tensor
) -> bool:
    """A loss scaler's one pass over the gradients. Each rank must hear of an overflow in any part."""
    storages: list[Any] = [storage_behind(each) for each in gradients if isinstance(each, GlobalTensor)]
    if not all(storages) or len({storage.synchronizer for storage in storages}) != 1:
        return False
    synchronizer, topology = storages[0].synchronizer, storages[0].split.topology
    if not synchronizer.try_writing(
        "unscale_()", storages, expressions.spell(synchronizer.assume_equal(scale, "unscale_()"))
    ):
        return False
    try:
        for storage in storages:
            storage.announce_write()
        parts = replaced(list(gradients), lambda tensor: tensor._anyshard_view.cell.storage.part)
        if filled := [part for part in parts if part.numel()]:
            function(filled, found_inf, scale)
        found_inf.copy_(topology.everyone.all_reduce(found_inf.to(topology.device), dist.ReduceOp.MAX))
    finally:
        synchronizer.publish()
    return True
