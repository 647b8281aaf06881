"""Lets the global tensors of a model from `fully_shard` pass for the DTensors that its script expects."""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Callable

import torch

from anyshard.dropin.pytorch.local_rows import LocalRows, whole_copy
from anyshard.patching import Function, Patches
from anyshard.ranks.topology import Team, Topology
from anyshard.tensors import reductions
from anyshard.tensors.dispatch import DRAWING_AS_ONE
from anyshard.tensors.expressions import name_of
from anyshard.tensors.tensor import VIEW, GlobalTensor, replaced, tensors_in
from anyshard.versions import fsdp2
from anyshard.versions.autograd import is_backward_running
from anyshard.versions.subclasses import is_dtensor
from anyshard.versions.transforms import outside_compiler

_TORCHS = fsdp2.dtensors()
_MESHES: weakref.WeakKeyDictionary[Topology, Any] = weakref.WeakKeyDictionary()
#: Not empty within a forward, where torch shows plain weights, and within its clipping, which is quicker without.
PLAIN_RESULTS: list[None] = []


def register(topology: Topology, mesh: Any) -> None:
    _add_members()
    _MESHES[topology] = mesh
    DRAWING_AS_ONE.add(topology)


def show_waiting(parameters: Iterable[torch.Tensor], mesh: Any) -> None:
    """For those that are still on the meta device."""
    for parameter in parameters:
        vars(parameter).update(device_mesh=mesh, placements=_placements(mesh))


def forget_waiting(parameter: torch.Tensor) -> None:
    for name in "device_mesh", "placements":
        vars(parameter).pop(name, None)


def _placements(mesh: Any) -> tuple[Any, ...]:
    return *[_TORCHS.Replicate()] * (mesh.ndim - 1), _TORCHS.Shard(0)


def _mesh_of(tensor: torch.Tensor) -> Any:
    view = vars(tensor).get(VIEW)
    return (view and tensor.dim() and _MESHES.get(view.cell.storage.split.topology)) or None


def _to_local(tensor: torch.Tensor, *, grad_placements: object = None) -> torch.Tensor:
    mesh = _mesh_of(tensor)
    return LocalRows.of(tensor, Team.of(mesh.get_group(mesh.ndim - 1)))


def _real(tensor: torch.Tensor) -> Any:
    mesh = _mesh_of(tensor)
    whole = _TORCHS.DTensor.from_local(whole_copy(tensor), mesh, [_TORCHS.Replicate()] * mesh.ndim, run_check=False)
    return whole.redistribute(mesh, _placements(mesh))


_MEMBERS: dict[str, Callable[[Any], Any]] = {
    "device_mesh": _mesh_of,
    "placements": lambda tensor: _placements(_mesh_of(tensor)),
    "full_tensor": lambda tensor: lambda grad_placements=None: whole_copy(tensor),
    "to_local": lambda tensor: functools.partial(_to_local, tensor),
    "_local_tensor": lambda tensor: _to_local(tensor.detach()),
    "redistribute": lambda tensor: _real(tensor).redistribute,
    "_spec": lambda tensor: _real(tensor)._spec,
}
#: Plain tensors that come from those of a model, by id, with the members that they answer with themselves.
_DERIVED: dict[int, tuple[str, ...]] = {}


def _mark(tensor: torch.Tensor, *members: str) -> torch.Tensor:
    if id(tensor) not in _DERIVED:
        weakref.finalize(tensor, _DERIVED.pop, id(tensor))
    _DERIVED[id(tensor)] = members
    return tensor


def _member(name: str) -> property:
    """Other tensors still lack it, and can be given their own."""

    def get(tensor: torch.Tensor) -> Any:
        if name in vars(tensor):
            return vars(tensor)[name]
        if _mesh_of(tensor):
            return _MEMBERS[name](tensor)
        if name in _DERIVED.get(id(tensor), ()) or (name == "full_tensor" and tensor.dim() == 0):
            return lambda grad_placements=None: tensor
        raise AttributeError(f"{type(tensor).__name__!r} object has no attribute {name!r}")

    return property(get, lambda tensor, value: vars(tensor).update({name: value}))


def _as_partial(total: torch.Tensor, reduction: reductions.Reduction, mesh: Any) -> Any:
    """Scripts add up the ranks' parts of a sum or a norm themselves, so each rank gets an equal share."""
    size, value = mesh.size(mesh.ndim - 1), total.detach()
    if reduction.kind == "norm" and reduction.order < math.inf:
        placement, share = fsdp2.norm_partial(reduction.order), value / size ** (1 / reduction.order)
    elif reduction.kind in ("sum", "count"):
        placement = _TORCHS.Partial()
        share = value / size if value.is_floating_point() else value * (mesh.get_local_rank(mesh.ndim - 1) == 0)
    else:  # all ranks' parts may be the result
        return _mark(total, "full_tensor", "to_local")
    share = share + (total - value) if total.requires_grad else share
    return _TORCHS.DTensor.from_local(share, mesh, [*_placements(mesh)[:-1], placement], run_check=False)


def _dispatch(plain: Function, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], **flags: Any) -> Any:
    name, tensors = name_of(function), tensors_in(args, kwargs)
    if any(map(is_dtensor, tensors)):
        if is_dtensor(tensors[0]) and name.endswith("_") and not name.endswith("__"):
            return function(*replaced(tuple(args), _real), **replaced(dict(kwargs), _real))
        args, kwargs = replaced((tuple(args), dict(kwargs)), _gathered, torch.Tensor)
    result = plain(function, args, kwargs, **flags)
    if PLAIN_RESULTS or flags or not isinstance(result, (torch.Tensor, list, tuple)) or is_backward_running():
        return result
    if not tensors or not all(map(_mesh_of, tensors)) or name == "stack":
        return result
    reduction = name in reductions.NAMES and reductions.parse(name, args[1:], kwargs, tensors[0].dtype)
    if reduction:
        return replaced(result, lambda total: _as_partial(total, reduction, _mesh_of(tensors[0])), torch.Tensor)
    return _mark(result, "full_tensor") if type(result) is torch.Tensor else result


def _gathered(tensor: Any) -> Any:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


@contextlib.contextmanager
def plain_results() -> Iterator[None]:
    PLAIN_RESULTS.append(None)
    try:
        yield
    finally:
        PLAIN_RESULTS.pop()


def _total_norm(stock: Function, *args: Any, **kwargs: Any) -> Any:
    with plain_results():
        norm = stock(*args, **kwargs)
    return norm if is_dtensor(norm) else _mark(norm, "full_tensor", "to_local")


@functools.cache
def _add_members() -> None:
    patches, clipping = Patches(), torch.nn.utils.clip_grad
    for name in "full_tensor", "to_local":
        patches.set(torch.Tensor, name, _member(name))
    norm = "_get_total_norm" if hasattr(clipping, "_get_total_norm") else "clip_grad_norm_"
    patches.wrap(clipping, norm, _total_norm)
    for name in _MEMBERS:
        setattr(GlobalTensor, name, _member(name))
    GlobalTensor.dispatch = staticmethod(outside_compiler(functools.partial(_dispatch, GlobalTensor.dispatch)))  # type: ignore[assignment]
    # Scripts sum over the ranks what they take for a DTensor's piece, so `isinstance` must agree with `to_local`.
    GlobalTensor.passes_for = lambda each: _TORCHS.DTensor if _mesh_of(each) else type(each)
