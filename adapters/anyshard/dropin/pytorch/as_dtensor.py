"""Lets the global tensors of a model from `fully_shard` pass for the DTensors that its script expects."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Iterable
from typing import Any, Callable

import torch
import torch.distributed as dist

from anyshard.dropin.hollow import hollow
from anyshard.patching import Patches
from anyshard.ranks.topology import Team, Topology
from anyshard.tensors.dispatch import DESCRIBING, DRAWING_AS_ONE
from anyshard.tensors.recipes import name_of
from anyshard.tensors.tensor import VIEW, GlobalTensor, replaced
from anyshard.versions import fsdp2
from anyshard.versions.subclasses import as_plain_tensors

_TORCHS = fsdp2.dtensors()
_MESHES: weakref.WeakKeyDictionary[Topology, Any] = weakref.WeakKeyDictionary()


def serve(topology: Topology, mesh: Any) -> None:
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


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    """A plain copy that autograd follows."""
    return torch.stack([tensor])[0]


class _Rows(torch.Tensor):
    """This rank's rows, as torch would cut them. It holds none: each operation gathers, and an edit goes back."""

    _source: torch.Tensor
    #: From the rows to the view of them that this is.
    _derive: Callable[[torch.Tensor], torch.Tensor]

    @classmethod
    def of(cls, source: torch.Tensor, derive: Any, like: torch.Tensor) -> torch.Tensor:
        rows = torch.Tensor._make_subclass(cls, hollow(like.shape, like.dtype, like.device), like.requires_grad)
        rows._source, rows._derive = source, derive
        return rows

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if name_of(func) in DESCRIBING and name_of(func) not in ("stride", "is_contiguous"):
            with as_plain_tensors():
                return func(*args, **kwargs)
        opened: dict[int, tuple[_Rows, torch.Tensor, torch.Tensor, int]] = {}

        def value_for(each: _Rows) -> torch.Tensor:
            if id(each) not in opened:
                value = each._derive(rows := _read_rows(each._source))
                opened[id(each)] = each, rows, value, value._version
            return opened[id(each)][2]

        records = torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(records):
            plain_args, plain_kwargs = replaced((tuple(args), kwargs), value_for, _Rows)
        result = func(*plain_args, **plain_kwargs)
        is_collective = getattr(func, "__module__", None) == dist.distributed_c10d.__name__
        for each, rows, value, version in opened.values():
            if is_collective or value._version != version:
                _write_rows(each._source, rows)
            if result is value:
                return each
            if each is args[0] and type(result) is torch.Tensor and _is_alias(result, rows):
                return cls.of(each._source, _then(each._derive, func, args[1:], kwargs), result)
        return result


def _then(first: Any, function: Any, args: Any, kwargs: Any) -> Any:
    return lambda rows: function(first(rows), *args, **kwargs)


def _is_alias(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    return bool(tensor.untyped_storage()._cdata == of.untyped_storage()._cdata)


def _cut(tensor: torch.Tensor) -> tuple[Team, int, slice]:
    """The ranks that share it, the most rows that one has, and this one's."""
    mesh = _mesh_of(tensor)
    team = Team.of(mesh.get_group(mesh.ndim - 1))
    most = math.ceil(len(tensor) / team.size)
    return team, most, slice(team.rank * most, (team.rank + 1) * most)


def _read_rows(tensor: torch.Tensor) -> torch.Tensor:
    team, _, mine = _cut(tensor)
    whole = _whole(tensor)
    if whole.requires_grad:  # each rank gives the gradient of its own rows, and they will be averaged
        whole.register_hook(lambda gradient: gradient * team.size)  # type: ignore[no-untyped-call]
    return whole[mine].clone()


@torch.no_grad()
def _write_rows(tensor: Any, rows: torch.Tensor) -> None:
    team, most, _ = _cut(tensor)
    topology = tensor._anyshard_view.cell.storage.split.topology
    topology.roll_call.meet("An edit of to_local()")
    padded = rows.new_zeros((most, *rows.shape[1:]), device=topology.device)
    padded[: len(rows)] = rows
    parts = [torch.empty_like(padded) for _ in team.ranks]
    dist.all_gather(parts, padded, team.group)
    tensor.copy_(torch.cat(parts)[: len(tensor)])


def _to_local(tensor: torch.Tensor, *, grad_placements: object = None) -> torch.Tensor:
    like = torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)[_cut(tensor)[2]]
    records = tensor.requires_grad and torch.is_grad_enabled()
    return _Rows.of(tensor if records else tensor.detach(), lambda rows: rows, like.requires_grad_(records))


def _real(tensor: torch.Tensor) -> Any:
    mesh = _mesh_of(tensor)
    whole = _TORCHS.DTensor.from_local(_whole(tensor), mesh, [_TORCHS.Replicate()] * mesh.ndim, run_check=False)
    return whole.redistribute(mesh, _placements(mesh))


_OF_NORMS = ("full_tensor", "to_local")
_MEMBERS: dict[str, Callable[[Any], Any]] = {
    "device_mesh": _mesh_of,
    "placements": lambda tensor: _placements(_mesh_of(tensor)),
    "full_tensor": lambda tensor: lambda grad_placements=None: _whole(tensor),
    "to_local": lambda tensor: functools.partial(_to_local, tensor),
    "_local_tensor": lambda tensor: _to_local(tensor.detach()),
    "redistribute": lambda tensor: _real(tensor).redistribute,
    "_spec": lambda tensor: _real(tensor)._spec,
}


def _member(name: str) -> property:
    """Other tensors still lack it, and can be given their own."""

    def get(tensor: torch.Tensor) -> Any:
        if name in vars(tensor):
            return vars(tensor)[name]
        if _mesh_of(tensor):
            return _MEMBERS[name](tensor)
        if name in _OF_NORMS and tensor.dim() == 0 and tensor.is_floating_point():
            return lambda grad_placements=None: tensor
        raise AttributeError(f"{type(tensor).__name__!r} object has no attribute {name!r}")

    return property(get, lambda tensor, value: vars(tensor).update({name: value}))


@functools.cache
def _add_members() -> None:
    for name in _OF_NORMS:  # which are plain tensors
        Patches().set(torch.Tensor, name, _member(name))
    for name in _MEMBERS:
        setattr(GlobalTensor, name, _member(name))
    # Scripts sum over the ranks what they take for a DTensor's piece, so `isinstance` must agree with `to_local`.
    GlobalTensor.passes_for = lambda each: _TORCHS.DTensor if _mesh_of(each) else type(each)
