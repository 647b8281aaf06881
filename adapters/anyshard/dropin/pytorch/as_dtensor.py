"""Lets the global tensors of a model from `fully_shard` pass for the DTensors that its script expects.

The script meets three kinds of tensor:

- A global tensor of such a model has a DTensor's attributes, and `isinstance` agrees.
- Its sums and norms are real, partial DTensors.
- Its other results are plain tensors. They are *marked*, so that `full_tensor()` on one gives the tensor itself.

Where torch would show a module's weights *unsharded*, they are plain tensors there. Here they and what is derived from
them keep the attributes, but `isinstance` says no, and their sums and norms are totals.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Callable

import torch

from anyshard.dropin.pytorch.layouts import Layout, layout_of
from anyshard.dropin.pytorch.local_rows import LocalRows, RowSplit, whole_copy
from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.ranks.topology import Topology
from anyshard.state import ShardedState
from anyshard.tensors import dispatch, reductions
from anyshard.tensors.expressions import name_of
from anyshard.tensors.storage import GlobalStorage
from anyshard.tensors.tensor import (
    Args,
    Dispatch,
    GlobalTensor,
    Kwargs,
    extend,
    global_tensors_in,
    replaced,
    tensors_in,
)
from anyshard.versions import fsdp2
from anyshard.versions.autograd import is_backward_running
from anyshard.versions.subclasses import is_dtensor
from anyshard.versions.transforms import outside_compiler

_TORCHS = fsdp2.dtensors()
_MESHES: weakref.WeakKeyDictionary[Topology, Any] = weakref.WeakKeyDictionary()
#: Not empty within a forward, where torch shows plain weights, and within its clipping, which is quicker without.
PLAIN_RESULTS: list[None] = []
#: Each with a function that says whether it counts as unsharded right now.
_UNSHARDED: weakref.WeakKeyDictionary[GlobalStorage, Callable[[], bool]] = weakref.WeakKeyDictionary()


def register(sharded: ShardedState, mesh: Any) -> None:
    _install()
    _MESHES[sharded.topology] = mesh
    dispatch.RANDOM_FROM_FIRST_RANK.update(param.topology for param in sharded.params)


def set_unsharded(tensors: Iterable[Any], condition: Callable[[], bool]) -> None:
    _UNSHARDED.update(dict.fromkeys(map(_storage_of, tensors), condition))


def _storage_of(tensor: GlobalTensor) -> GlobalStorage:
    return tensor._anyshard_view.cell.storage


def _is_unsharded(tensor: GlobalTensor) -> bool:
    condition = _UNSHARDED.get(_storage_of(tensor))
    return condition is not None and condition()


def show_waiting(parameter: torch.Tensor, layout: Layout) -> None:
    vars(parameter).update(device_mesh=layout.mesh, placements=layout.placements)


def forget_waiting(parameter: torch.Tensor) -> None:
    for name in "device_mesh", "placements":
        vars(parameter).pop(name, None)


def _mesh_of(tensor: torch.Tensor) -> Any:
    """None unless it passes for a DTensor."""
    layout = layout_of(tensor)
    return None if layout is None else layout.mesh


def _layout(tensor: torch.Tensor) -> Layout:
    layout = layout_of(tensor)
    assert layout is not None
    return layout


def _full_tensor(tensor: torch.Tensor, *, grad_placements: Sequence[Any] | None = None) -> torch.Tensor:
    """Its gradient is averaged over the ranks. `Partial` asks for their sum."""
    mesh, whole, factor = _mesh_of(tensor), whole_copy(tensor), 1
    for axis, placement in enumerate(grad_placements or ()):
        if placement == _TORCHS.Partial():
            factor *= mesh.size(axis)
        elif placement not in (_TORCHS.Replicate(), _TORCHS.Partial("avg")):
            raise _refuse_placements("full_tensor", grad_placements)
    if factor > 1 and whole.requires_grad:
        whole.register_hook(lambda gradient: factor * gradient)  # type: ignore[no-untyped-call]
    return whole


def _refuse_placements(call: str, placements: object) -> ShardingError:
    return ShardingError(
        f"{call}(grad_placements={placements}) has no equivalent here. Use full_tensor(), with Partial."
    )


def _to_local(tensor: torch.Tensor, *, grad_placements: Sequence[Any] | None = None) -> torch.Tensor:
    if grad_placements is not None and tuple(grad_placements) != _layout(tensor).placements:
        raise _refuse_placements("to_local", grad_placements)
    return LocalRows.of(tensor, _layout(tensor))


def _replicated(whole: torch.Tensor, mesh: Any) -> Any:
    return _TORCHS.DTensor.from_local(whole, mesh, [_TORCHS.Replicate()] * mesh.ndim, run_check=False)


def _real_dtensor(tensor: torch.Tensor) -> Any:
    layout, stride = _layout(tensor), torch.empty(tensor.shape, device="meta").stride()
    rows = RowSplit(tensor, layout).read()
    real = _TORCHS.DTensor.from_local(rows, layout.mesh, layout.placements, shape=tensor.shape, stride=stride)
    return real.to(tensor.device)  # an offloaded one goes back


_MEMBERS: dict[str, Callable[[Any], Any]] = {
    "device_mesh": _mesh_of,
    "placements": lambda tensor: _layout(tensor).placements,
    "full_tensor": lambda tensor: functools.partial(_full_tensor, tensor),
    "to_local": lambda tensor: functools.partial(_to_local, tensor),
    "_local_tensor": lambda tensor: _to_local(tensor.detach()),
    "redistribute": lambda tensor: _real_dtensor(tensor).to(_mesh_of(tensor).device_type).redistribute,
    "_spec": lambda tensor: _real_dtensor(tensor)._spec,
}
#: The members that a marked tensor can have. It is the same on all ranks of its mesh.
_MEMBERS_OF_TOTALS: dict[str, Callable[[Any, Any], Any]] = {
    "full_tensor": lambda tensor, mesh: lambda grad_placements=None: tensor,
    "to_local": lambda tensor, mesh: lambda grad_placements=None: tensor,
    "device_mesh": lambda tensor, mesh: mesh,
    "placements": lambda tensor, mesh: (_TORCHS.Replicate(),) * mesh.ndim,
    "redistribute": lambda tensor, mesh: _replicated(tensor, mesh).redistribute,
}
#: The marked tensors by id. One with a mesh has all those members, and the others have `full_tensor`.
_MARKED: dict[int, Any] = {}


def _mark(tensor: torch.Tensor, mesh: Any = None) -> torch.Tensor:
    if id(tensor) not in _MARKED:
        weakref.finalize(tensor, _MARKED.pop, id(tensor))
    _MARKED[id(tensor)] = mesh
    return tensor


def _attribute(tensor: torch.Tensor, name: str) -> Any:
    if name in vars(tensor):
        return vars(tensor)[name]
    if _mesh_of(tensor) is not None:
        return _MEMBERS[name](tensor)
    mesh = _MARKED.get(id(tensor))
    is_whole = name == "full_tensor" and (id(tensor) in _MARKED or tensor.dim() == 0)
    if is_whole or (mesh is not None and name in _MEMBERS_OF_TOTALS):
        return _MEMBERS_OF_TOTALS[name](tensor, mesh)
    raise AttributeError(f"{type(tensor).__name__!r} object has no attribute {name!r}")


def _property_for_plain_tensors(name: str) -> property:
    """Those that are not marked still lack it, and can be given their own."""
    return property(lambda tensor: _attribute(tensor, name), lambda tensor, value: vars(tensor).update({name: value}))


def _as_partial(total: torch.Tensor, reduction: reductions.Reduction, layout: Layout) -> Any:
    """Scripts add up the ranks' parts of a sum or a norm themselves, so each rank gets an equal share."""
    mesh, size, value = layout.mesh, layout.count, total.detach()
    if reduction.kind == "norm" and reduction.order < math.inf:
        placement, share = fsdp2.norm_partial(reduction.order), value / size ** (1 / reduction.order)
    elif reduction.kind in ("sum", "count"):
        placement = _TORCHS.Partial()
        is_first = not any(map(mesh.get_local_rank, layout.cutting))
        share = value / size if value.is_floating_point() else value * is_first  # a count cannot be divided
    else:  # all ranks' parts may be the result
        return _mark(total, mesh)
    if total.requires_grad:
        share = share + (total - value)  # adds zero, and the graph
    placements = [placement if axis in layout.cutting else _TORCHS.Replicate() for axis in range(mesh.ndim)]
    return _TORCHS.DTensor.from_local(share, mesh, placements, run_check=False)


def _run_with_dtensors(run: Dispatch, function: Function, args: Args, kwargs: Kwargs) -> Any:
    """An edit of a real DTensor is left to torch. Real ones that are only read are gathered."""
    tensors = tensors_in(args, kwargs)
    if any(map(is_dtensor, tensors)):
        name = name_of(function)
        if is_dtensor(tensors[0]) and name.endswith("_") and not name.endswith("__"):
            return function(*replaced(tuple(args), _real_dtensor), **replaced(dict(kwargs), _real_dtensor))
        args, kwargs = replaced((tuple(args), dict(kwargs)), dispatch.gathered_if_dtensor, torch.Tensor)
    return run(function, args, kwargs)


def _run_function(function: Function, args: Args, kwargs: Kwargs) -> Any:
    result = _run_with_dtensors(dispatch.run_function, function, args, kwargs)
    if PLAIN_RESULTS or not isinstance(result, (torch.Tensor, list, tuple)) or is_backward_running():
        return result
    name, tensors = name_of(function), tensors_in(args, kwargs)
    if name == "stack":  # `whole_copy` uses it
        return result
    ours = global_tensors_in(args, kwargs)
    if any(map(_is_unsharded, ours)):
        given = set(map(_storage_of, ours))
        derived = [each for each in global_tensors_in([result], {}) if _storage_of(each) not in given]
        set_unsharded(derived, lambda: True)
        return _mark(result) if type(result) is torch.Tensor else result
    if not tensors or any(_mesh_of(tensor) is None for tensor in tensors):
        return result
    if name in reductions.NAMES:
        reduction = reductions.parse(name, args[1:], kwargs, tensors[0].dtype)
        if reduction is not None:
            if isinstance(result, torch.Tensor):
                return _as_partial(result, reduction, _layout(tensors[0]))
            return type(result)(_as_partial(total, reduction, _layout(each)) for total, each in zip(result, tensors))
    return _mark(result) if type(result) is torch.Tensor else result


class _AsDTensor:
    """The `Extension` of global tensors."""

    run_function = staticmethod(_run_function)
    run_operator = staticmethod(outside_compiler(functools.partial(_run_with_dtensors, dispatch.run_operator)))
    attribute = staticmethod(_attribute)

    def class_of(self, tensor: GlobalTensor) -> type:
        """Scripts sum over the ranks what they take for a DTensor's piece, so this must agree with `to_local`."""
        return type(tensor) if _mesh_of(tensor) is None or _is_unsharded(tensor) else _TORCHS.DTensor


@contextlib.contextmanager
def plain_results() -> Iterator[None]:
    PLAIN_RESULTS.append(None)
    try:
        yield
    finally:
        PLAIN_RESULTS.pop()


def _total_norm(stock: Function, *args: Any, **kwargs: Any) -> Any:
    bound = inspect.signature(stock).bind(*args, **kwargs)
    name, given = next(iter(bound.arguments.items()))
    tensors = [given] if isinstance(given, torch.Tensor) else list(given)
    if tensors:  # torch warns of a generator that is empty
        bound.arguments[name] = tensors
    meshes = itertools.chain(map(_mesh_of, tensors), _MESHES.values())
    mesh = next((mesh for mesh in meshes if mesh is not None), None)
    with plain_results():
        norm = stock(*bound.args, **bound.kwargs)
    return norm if is_dtensor(norm) or mesh is None else _mark(norm, mesh)


@functools.cache
def _install() -> None:
    patches, clipping = Patches(), torch.nn.utils.clip_grad
    for name in _MEMBERS_OF_TOTALS:
        patches.set(torch.Tensor, name, _property_for_plain_tensors(name))
    for name in filter(functools.partial(hasattr, clipping), ("_get_total_norm", "clip_grad_norm_")):
        patches.wrap(clipping, name, _total_norm)
    extend(_AsDTensor())
