"""Makes torch's clipping and loss scaling span the ranks when they are given pieces."""

from __future__ import annotations

import collections
import functools
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard.local.pieces import LocalParameter, piece_of, split_piece
from anyshard.patching import Function, Patches
from anyshard.state import ShardedParam, ShardedState, read_grad, state_of_param
from anyshard.training import clipping
from anyshard.training.optimizers import members_of
from anyshard.versions import optim
from anyshard.versions.storages import storage_of

_MODELS: weakref.WeakSet[ShardedState] = weakref.WeakSet()
#: Each tensor after the parameter of which it is a part. That is None if it is whole.
_Parts = Sequence[tuple["ShardedParam | None", torch.Tensor]]


def span_the_ranks(sharded: ShardedState) -> None:
    _MODELS.add(sharded)
    _patch()


@functools.cache
def _patch() -> None:
    patches, functions = Patches(), torch.nn.utils.clip_grad
    patches.wrap(functions, "clip_grad_norm_", _clip_grad_norm)
    if hasattr(functions, "_get_total_norm"):
        patches.wrap(functions, "_get_total_norm", _get_total_norm)
    patches.wrap(optim.loss_scaler_class(), "_unscale_grads_", _unscale)


def _listed(tensors: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _clip_grad_norm(
    stock: Function, parameters: Any, max_norm: float, norm_type: float = 2.0, *rest: Any, **keywords: Any
) -> Any:
    parameters = _listed(parameters)
    states = dict.fromkeys(state_of_param(param) for param in map(split_piece, parameters) if param)
    if not states:
        return stock(parameters, max_norm, norm_type, *rest, **keywords)
    with torch.no_grad():
        parts = [(split_piece(each), gradient) for each in parameters if (gradient := each.grad) is not None]
        norm = _norm(states, parts, float(norm_type), *rest, **keywords)
        clipping.scale_to(float(max_norm), norm, [gradient for _, gradient in parts])
    return norm


def _get_total_norm(stock: Function, tensors: Any, norm_type: float = 2.0, *rest: Any, **keywords: Any) -> Any:
    """It takes tensors that any code may have collected. Those that lie in the memory of a piece are parts."""
    tensors, owners = _listed(tensors), {}
    for param in (param for sharded in _MODELS for param in sharded.params if param.is_split):
        for part in param.shard, read_grad(param.local):
            if part is not None:
                owners[storage_of(part)._cdata] = param
    parts = [(owners.get(storage_of(each)._cdata) if _is_plain(each) else None, each) for each in tensors]
    states = dict.fromkeys(state_of_param(param) for param, _ in parts if param)
    if not states:
        return stock(tensors, norm_type, *rest, **keywords)
    with torch.no_grad():
        return _norm(
            states, [(param, torch.detach(each)) for param, each in parts], float(norm_type), *rest, **keywords
        )


def _is_plain(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, LocalParameter) and tensor.layout == torch.strided


def _norm(
    states: Iterable[ShardedState],
    parts: _Parts,
    order: float,
    error_if_nonfinite: bool = False,
    foreach: object = None,
) -> torch.Tensor:
    by_model: dict[ShardedState | None, list[Any]] = collections.defaultdict(list)
    for param, tensor in parts:
        by_model[None if param is None else state_of_param(param)].append((param, tensor))
    norms = []
    for sharded in states:
        with sharded.writing_shards("clip_grad_norm_()", needs_gradients=True):
            norms.append(clipping.global_norm(sharded.topology, by_model[sharded], order))
    norm = clipping.joined_norm(norms[0], [*norms[1:], *(tensor for _, tensor in by_model[None])], order)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The total norm of order {order} is non-finite. To clip anyway, drop error_if_nonfinite.")
    return norm.to(parts[0][1].device) if parts else norm


def _unscale(stock: Function, scaler: Any, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
    """Each rank must hear of an overflow in any piece."""
    members = members_of(optimizer)
    states = dict.fromkeys(state_of_param(param) for param in map(piece_of, members) if param)
    if not states:
        return stock(scaler, optimizer, inv_scale, found_inf, allow_fp16)
    # Up to torch 2.1 the kernel skips its last launch if the last tensor is empty.
    filled = types.SimpleNamespace(param_groups=[{"params": [each for each in members if each.numel()]}])
    by_device = stock(scaler, filled, inv_scale, found_inf, allow_fp16) or {found_inf.device: found_inf}
    for sharded in states:
        device = sharded.topology.device
        found = torch.stack([each.to(device).reshape(()) for each in by_device.values()]).amax()
        sharded.topology.everyone.all_reduce(found, dist.ReduceOp.MAX)
        for each in by_device.values():
            each.copy_(found)
    return by_device
