"""Makes torch's clipping and loss scaling span the ranks when they are given pieces, or what ranks own.

On global parameters torch's clipping is right as it is, and ours only quicker.
"""

from __future__ import annotations

import functools
import types
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, Optional

import torch
import torch.distributed as dist

from anyshard.patching import Function, Patches
from anyshard.state import ShardedParam, ShardedState, find_param, read_grad, state_of_param
from anyshard.tensors.tensor import GlobalTensor, storage_behind
from anyshard.training import clipping
from anyshard.training.optimizers import members_of
from anyshard.versions import optim
from anyshard.versions.storages import storage_of
from anyshard.versions.transforms import outside_compiler

_try_clipping = outside_compiler(clipping.try_clipping_together)
_try_scaling = outside_compiler(clipping.try_scaling_together)
_MODELS: weakref.WeakSet[ShardedState] = weakref.WeakSet()
#: A tensor's model, and the parameter of which it is a part. That is None if the rank owns it.
_Place = tuple[ShardedState, Optional[ShardedParam]]


def span_the_ranks(sharded: ShardedState) -> None:
    _MODELS.add(sharded)
    _patch()


@functools.cache
def take_over_clipping() -> None:
    Patches().wrap(torch.nn.utils.clip_grad, "clip_grad_norm_", _clip_grad_norm)
    if hasattr(torch.nn.utils.clip_grad, "_clip_grads_with_norm_"):
        Patches().wrap(torch.nn.utils.clip_grad, "_clip_grads_with_norm_", _clip_grads_with_norm)


@functools.cache
def _patch() -> None:
    take_over_clipping()
    patches, functions = Patches(), torch.nn.utils.clip_grad
    if hasattr(functions, "_get_total_norm"):
        patches.wrap(functions, "_get_total_norm", _get_total_norm)
    patches.wrap(optim.loss_scaler_class(), "_unscale_grads_", _unscale)


def _listed(tensors: torch.Tensor | Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _place_of(parameter: torch.Tensor) -> _Place | None:
    if (param := find_param(parameter)) is not None:
        return (state_of_param(param), param) if parameter is param.shown else None
    return next(((sharded, None) for sharded in _MODELS if parameter in sharded.owned), None)


def _models_to_span(places: Iterable[_Place | None]) -> list[ShardedState]:
    """A rank may have no gradient of its own, so the shared ones decide. Alone, its own are as under DDP."""
    found = {
        sharded
        for sharded, param in filter(None, places)
        if param is not None and (sharded.has_own or (param.is_split and sharded.config.exposes_shards))
    }
    inner = {each for sharded in found for each in sharded.family()[1:]}
    return sorted(found - inner, key=lambda sharded: sharded.number)


def _clip_grad_norm(
    stock: Function, parameters: Any, max_norm: float, norm_type: float = 2.0, *rest: Any, **keywords: Any
) -> Any:
    is_generator, parameters = isinstance(parameters, types.GeneratorType), _listed(parameters)
    if not parameters:  # torch warns of a generator that is empty
        return stock((each for each in parameters) if is_generator else [], max_norm, norm_type, *rest, **keywords)
    if isinstance(parameters[0], GlobalTensor) and not any(rest) and not keywords.get("error_if_nonfinite"):
        norm = _try_clipping(parameters, float(max_norm), float(norm_type))
        if norm is not None:
            return norm
    places = [*map(_place_of, parameters)] if _MODELS else []
    if not (states := _models_to_span(places)):
        return stock(parameters, max_norm, norm_type, *rest, **keywords)
    with torch.no_grad():
        placed = [(place, gradient) for place, each in zip(places, parameters) if (gradient := each.grad) is not None]
        norm = _norm(states, placed, float(norm_type), *rest, **keywords)
        clipping.scale_to(float(max_norm), norm, [gradient for _, gradient in placed])
    return norm


def _clip_grads_with_norm(
    stock: Function, parameters: Any, max_norm: float, total_norm: Any, *rest: Any, **keywords: Any
) -> None:
    parameters = _listed(parameters)
    is_ours = bool(parameters) and isinstance(parameters[0], GlobalTensor)
    if not (is_ours and _try_scaling(parameters, float(max_norm), total_norm)):
        stock(parameters, max_norm, total_norm, *rest, **keywords)


def _get_total_norm(stock: Function, tensors: Any, norm_type: float = 2.0, *rest: Any, **keywords: Any) -> Any:
    """It takes tensors that any code may have collected. They are known by the memory that they lie in."""
    tensors, places = _listed(tensors), dict[Optional[int], _Place]()
    for sharded in (each for model in _MODELS for each in model.family()):
        for param in sharded.params:
            places.update({_memory_of(each): (sharded, param) for each in (param.shard, read_grad(param.local))})
        places.update({_memory_of(each): (sharded, None) for own in sharded.owned for each in (own, own.grad)})
    places.pop(None, None)
    placed = [(places.get(_memory_of(each)), each) for each in tensors]
    if not (states := _models_to_span(place for place, _ in placed)):
        return stock(tensors, norm_type, *rest, **keywords)
    with torch.no_grad():
        return _norm(states, placed, float(norm_type), *rest, **keywords)


def _memory_of(tensor: torch.Tensor | None) -> int | None:
    part = None if tensor is None else _own_part(tensor)
    return None if part is None or part.layout != torch.strided else storage_of(part)._cdata


def _own_part(tensor: torch.Tensor) -> torch.Tensor | None:
    """None if it is neither plain nor split."""
    if (storage := storage_behind(tensor)) is not None:
        return storage.part  # type: ignore[no-any-return]
    if (param := find_param(tensor)) is not None and tensor is param.shown:
        return param.shard
    return torch.detach(tensor) if type(tensor) in (torch.Tensor, torch.nn.Parameter) else None


def _norm(
    states: Sequence[ShardedState],
    placed: Sequence[tuple[_Place | None, torch.Tensor]],
    order: float,
    error_if_nonfinite: bool = False,
    foreach: object = None,
) -> torch.Tensor:
    parts: dict[ShardedState, list[Any]] = {each: [] for sharded in states for each in sharded.family()}
    wholes = []
    for place, tensor in placed:
        if place is not None and place[0] in parts and (part := _own_part(tensor)) is not None:
            parts[place[0]].append((place[1], part))
        else:
            wholes.append(tensor)
    first, *norms = (clipping.total_norm(sharded, parts.__getitem__, order) for sharded in states)
    norm = clipping.joined_norm(first, [*norms, *wholes], order)
    if error_if_nonfinite and not norm.isfinite():
        raise RuntimeError(f"The total norm of order {order} is non-finite. To clip anyway, drop error_if_nonfinite.")
    return norm.to(placed[0][1].device) if placed else norm


def _unscale(stock: Function, scaler: Any, optimizer: Any, inv_scale: Any, found_inf: Any, allow_fp16: bool) -> Any:
    """Each rank must hear of an overflow in any piece, and in what another rank owns."""
    members = members_of(optimizer)
    models = {sharded.outermost for sharded, _ in filter(None, map(_place_of, members))}
    states = sorted((each for each in models if each in _MODELS), key=lambda sharded: sharded.number)
    if not states:
        return stock(scaler, optimizer, inv_scale, found_inf, allow_fp16)
    # Up to torch 2.1 the kernel skips its last launch if the last tensor is empty.
    filled = types.SimpleNamespace(param_groups=[{"params": [each for each in members if each.numel()]}])
    by_device = stock(scaler, filled, inv_scale, found_inf, allow_fp16) or {found_inf.device: found_inf}
    for sharded in states:
        if sharded.has_own:
            sharded.topology.roll_call.barrier("The loss scaler's check")
        device = sharded.topology.device
        found = torch.stack([each.to(device).reshape(()) for each in by_device.values()]).amax()
        sharded.topology.everyone.all_reduce(found, dist.ReduceOp.MAX)
        for each in by_device.values():
            each.copy_(found)
    return by_device
