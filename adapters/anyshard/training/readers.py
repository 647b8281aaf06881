"""Makes torch's own tools right on pieces, by what they get when they read `piece.grad`.

Clipping and loss scaling get gradients whose reductions span the ranks, and an
optimizer is checked the first time that it reads one. torch's multi-tensor kernels never get an empty
piece: up to 2.1 they skip their last launch if the last tensor is empty.
"""

from __future__ import annotations

import functools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

from anyshard import guesses
from anyshard.guesses import Reader
from anyshard.patching import Patches
from anyshard.state import LocalParameter, ShardedParam, ShardedState, read_grad, sharded_states_among
from anyshard.training.clipping import global_norm
from anyshard.training.local_state import cut_whole_state_on_loading
from anyshard.training.optimizers import check_optimizer
from anyshard.versions.autograd import storage_of
from anyshard.versions.optim import after_every_step

_NORM_ORDER = {"norm": "p", "linalg_vector_norm": "ord"}
_MODELS: weakref.WeakSet[ShardedState] = weakref.WeakSet()


class _Spanning(torch.Tensor):
    """A piece's gradient, whose norm and whose overflow check cover all ranks."""

    plain: torch.Tensor
    param: ShardedParam

    @classmethod
    def of(cls, plain: torch.Tensor, param: ShardedParam) -> _Spanning:
        spanning = plain.as_subclass(cls)
        spanning.plain, spanning.param = plain, param
        return spanning

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = getattr(func, "__name__", ""), kwargs or {}, args[0]
        if isinstance(first, cls) and name in ("detach", "abs"):
            return cls.of(func(first.plain), first.param)
        if isinstance(first, cls) and (name in _NORM_ORDER or name == "max"):
            order = "inf" if name == "max" else args[1] if len(args) > 1 else kwargs.get(_NORM_ORDER[name], 2)
            return first._norm(float(order))
        if name == "_foreach_norm":
            return [each._norm(float(args[1])) if isinstance(each, cls) else each.norm(args[1]) for each in first]
        if name != "_amp_foreach_non_finite_check_and_unscale_":
            return func(*map(cls._unwrap, args), **kwargs)
        if filled := [gradient for gradient in cls._unwrap(first) if gradient.numel()]:
            func(filled, *args[1:], **kwargs)
        for sharded in dict.fromkeys(each.param.owner for each in first if isinstance(each, cls)):
            args[1].copy_(sharded.topology.everyone.all_reduce(args[1].to(sharded.topology.device), dist.ReduceOp.MAX))
        return None

    @classmethod
    def _unwrap(cls, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [cls._unwrap(item) for item in value]
        return value.plain if isinstance(value, cls) else value

    def _norm(self, order: float) -> torch.Tensor:
        topology = self.param.topology
        return global_norm(topology, [(self.param, self.plain)], order).to(self.plain.device)


@functools.cache
def _patch_total_norm() -> None:
    """`get_total_norm` takes tensors that any code may have collected, and first hands them to this function."""
    clipping = sys.modules["torch.nn.utils.clip_grad"]
    if hasattr(clipping, "_get_total_norm"):
        stock = clipping._group_tensors_by_device_and_dtype
        Patches().set(clipping, "_group_tensors_by_device_and_dtype", lambda lists: stock([*map(_spanning, lists)]))


@functools.cache
def _watch_steps() -> None:
    after_every_step(_note_step)


def _note_step(optimizer: Any, *_: Any) -> None:
    for sharded in sharded_states_among(each for group in optimizer.param_groups for each in group["params"][:1]):
        if sharded in _MODELS:
            sharded.scheduler.note_step()


def _spanning(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Those that lie in the memory of a shard, or of its gradient, are parts of a whole."""
    split = [param for sharded in _MODELS for param in sharded.params if param.is_split]
    parts = ((param, part) for param in split for part in (param.shard, read_grad(param.local)) if part is not None)
    owners = {storage_of(part)._cdata: param for param, part in parts}
    plain = (type(each) in (torch.Tensor, LocalParameter) and each.layout == torch.strided for each in tensors)
    found = [owners.get(storage_of(each)._cdata) if is_plain else None for each, is_plain in zip(tensors, plain)]
    return [each if param is None else _Spanning.of(each.detach(), param) for each, param in zip(tensors, found)]


class Readers:
    def __init__(self, sharded: ShardedState) -> None:
        self._sharded = sharded
        #: Each optimizer's list of groups when it was checked. Loading a state dict replaces that list.
        self._checked: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()

    def start(self) -> None:
        self._sharded.present_gradient = self.present
        _MODELS.add(self._sharded)
        _patch_total_norm()
        _watch_steps()
        cut_whole_state_on_loading()

    def present(self, param: ShardedParam, gradient: torch.Tensor | None, frame: FrameType) -> torch.Tensor | None:
        reader, is_empty = guesses.reader_in(frame), param.stop == param.start
        if reader is Reader.TORCHS_OPTIMIZER or reader is Reader.OTHER_OPTIMIZER:
            self._check(guesses.optimizer_in(frame))
            return None if is_empty and reader is Reader.TORCHS_OPTIMIZER else gradient
        if gradient is None or (reader is Reader.TORCHS_ZERO_GRAD and is_empty and not guesses.sets_to_none(frame)):
            return None
        spans_ranks = reader is Reader.LOSS_SCALER or (reader is Reader.CLIPPER and param.is_split)
        return _Spanning.of(gradient, param) if spans_ranks else gradient

    def _check(self, optimizer: Any) -> None:
        self._sharded.refuse_while_summoned("An optimizer")
        if optimizer is not None and self._checked.get(optimizer) is not optimizer.param_groups:
            check_optimizer(optimizer)
            self._checked[optimizer] = optimizer.param_groups
