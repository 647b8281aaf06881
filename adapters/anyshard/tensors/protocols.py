"""What tensors do apart from computing: aliases, copies, pickles and their place in autograd."""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.patching import Function
from anyshard.ranks.referee import Urgency
from anyshard.ranks.rendezvous import Point
from anyshard.tensors import whole
from anyshard.tensors.shared_memory import Follower, Mirror, mirror_in
from anyshard.tensors.tensor import VIEW, Cell, GlobalTensor, GlobalView, make, replaced, requires_grad, storage_behind
from anyshard.versions.subclasses import as_plain_tensors, try_swapping, write_data

#: A handler returns this to leave the call to the general rules.
UNHANDLED = object()
_LOADING = "Loading a sharded checkpoint"


def alias(tensor: GlobalTensor, keeps_version: bool) -> torch.Tensor:
    view = tensor._anyshard_view
    is_whole = view.cell.storage.synchronizer is None and view.cell.lend is None  # on every rank, so it can be plain
    if view.plain is not None or is_whole:
        plain = whole.value_of(tensor, "detach()")
        plain = plain.detach() if keeps_version else plain.data
        if view.weight is not None:
            view.weight.note_detached(plain)
        return plain
    return make(GlobalView(view.cell, view.shape, view.window, view.base if keeps_version else None))


def _detach_(function: Function, tensor: GlobalTensor) -> GlobalTensor:
    view = tensor._anyshard_view
    view.derivation = None
    if view.plain is not None:
        view.plain = view.plain.detach()
    with as_plain_tensors():
        if tensor.requires_grad or not tensor.is_leaf:
            function(tensor)
    return tensor


def _gradient(function: Function, *args: Any, **kwargs: Any) -> Any:
    """The attribute, and `torch.autograd.grad`."""
    if function is torch.autograd.grad:
        return _differentiate(function, *args, **kwargs)
    return args[0]._anyshard_view.grad


def _differentiate(function: Function, outputs: Any, inputs: Any, *rest: Any, **kwargs: Any) -> Any:
    """The gradients are this rank's own and whole, as under DDP."""
    inputs = [inputs] if isinstance(inputs, torch.Tensor) else list(inputs)
    found = function(_as_plain(outputs), [graph_input(each) for each in inputs], *_as_plain(rest), **_as_plain(kwargs))
    return tuple(map(_as_gradient_of, inputs, found))


def _as_gradient_of(tensor: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
    if gradient is None or not isinstance(tensor, GlobalTensor):
        return gradient
    gradient, weight = gradient.to(tensor.device, tensor.dtype), tensor._anyshard_view.weight
    return gradient if weight is None else weight.as_own_gradient(gradient)


def _backward(function: Function, *args: Any, inputs: Any = None, **kwargs: Any) -> None:
    if isinstance(inputs, torch.Tensor):
        inputs = [inputs]
    elif isinstance(inputs, dict):
        inputs = inputs.values()
    if inputs is not None:
        inputs = [graph_input(each) for each in inputs]
    function(*_as_plain(args), inputs=inputs, **_as_plain(kwargs))


def _as_plain(value: Any) -> Any:
    return replaced(value, lambda tensor: whole.run(torch.clone, "autograd", [tensor], {}))


def graph_input(tensor: Any) -> Any:
    """What stands for it in autograd's graphs."""
    if not isinstance(tensor, GlobalTensor):
        return tensor
    view = tensor._anyshard_view
    if view.weight is not None:
        return view.weight.leaf()
    if view.plain is None and not tensor.is_leaf:
        raise _refuse_unkept()
    return _plain_in_graph(tensor)


def _add_hook(function: Function, tensor: GlobalTensor, *args: Any) -> Any:
    view = tensor._anyshard_view
    if view.plain is None and view.is_bypassed and not tensor.is_leaf:
        raise _refuse_unkept()
    return function(_plain_in_graph(tensor), *args)


def _plain_in_graph(tensor: GlobalTensor) -> torch.Tensor:
    plain = tensor._anyshard_view.plain
    return whole.stand_for_plain(tensor, whole.value_of(tensor, "autograd")) if plain is None else plain


def _refuse_unkept() -> ShardingError:
    return ShardingError(
        "This tensor is computed from sharded parameters, and autograd does not keep it. To get its gradient, "
        "call retain_grad() on it before you use it."
    )


def pickled(tensor: GlobalTensor, protocol: int) -> Any:
    """As a plain whole tensor on the CPU, so that the file opens without us."""
    plain = whole.shared_copy(tensor, on_device=False).detach()
    if isinstance(tensor, nn.Parameter):
        plain = nn.Parameter(plain, requires_grad(tensor))
    vars(plain).update(_attributes(tensor))
    return plain.requires_grad_(requires_grad(tensor)).__reduce_ex__(protocol)


def _attributes(tensor: GlobalTensor) -> dict[str, Any]:
    return {name: value for name, value in vars(tensor).items() if not name.startswith("_anyshard")}


class GlobalCopy(GlobalTensor, nn.Parameter):  # type: ignore[misc]
    """A copy of a model's parameter. It stays sharded until autograd needs a gradient of it."""


def copied(tensor: GlobalTensor, memo: dict[int, Any]) -> torch.Tensor:
    result = tensor.detach().clone()
    if isinstance(tensor, nn.Parameter) and isinstance(result, GlobalTensor):
        result = make(result._anyshard_view, GlobalCopy)
    elif isinstance(tensor, nn.Parameter):
        result = nn.Parameter(result, requires_grad=False)
    memo[id(tensor)] = result.requires_grad_(requires_grad(tensor))
    vars(result).update(copy.deepcopy(_attributes(tensor), memo))
    return result


def shown(tensor: GlobalTensor) -> str:
    plain = whole.value_of(tensor, "repr()").detach()
    return repr(nn.Parameter(plain, requires_grad(tensor)) if isinstance(tensor, nn.Parameter) else plain)


def _reshape_in_place(function: Function, tensor: GlobalTensor, *args: Any, **kwargs: Any) -> Any:
    """It changes only how this one object looks at its storage."""
    if tensor._anyshard_view.is_fixed:
        raise whole.refuse_reshaping(str(tensor._anyshard_view.cell.storage.label), f"{function.__name__}()")
    if requires_grad(tensor):
        return UNHANDLED
    assign_data(tensor, getattr(tensor, function.__name__[:-1])(*args, **kwargs))
    return tensor


def _on_shared_copy(on_device: bool, function: Function, tensor: GlobalTensor, *args: Any, **kwargs: Any) -> Any:
    return function(whole.shared_copy(tensor, on_device), *args, **kwargs)


def _numpy(function: Function, tensor: GlobalTensor, *args: Any, **kwargs: Any) -> Any:
    """From another device torch gives a copy, or refuses."""
    if tensor.device.type != "cpu":
        return function(whole.value_of(tensor, "numpy()"), *args, **kwargs)
    return _on_shared_copy(False, function, tensor, *args, **kwargs)


def set_memory(function: Function, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """`set_` is an assignment to `.data`. On a gathered copy it would be lost."""
    if not isinstance(tensor, GlobalTensor):
        return function(tensor, *replaced(args, lambda source: whole.shared_copy(source, on_device=True)), **kwargs)
    if len(args) == 1 and isinstance(args[0], torch.Tensor):
        tensor.data = args[0].data
    else:
        tensor.data = function(tensor.new_empty(0), *args, **kwargs)
    return tensor


def become_plain(tensor: GlobalTensor) -> nn.Parameter:
    """A parameter that is no sharded model's own, as a plain whole one. The object stays where torch allows it."""
    if tensor._anyshard_view.cell.storage.label is None:
        data = whole.value_of(tensor, "Wrapping a copy").clone()
    else:  # it is an alias of one, as after `load_state_dict(assign=True)`
        data = whole.shared_copy(tensor, on_device=True)
    plain = nn.Parameter(data, requires_grad(tensor))
    vars(plain).update(_attributes(tensor))
    if not try_swapping(tensor, plain):
        return plain
    tensor.__dict__, tensor.__class__ = vars(plain), nn.Parameter  # type: ignore[assignment]
    return tensor  # type: ignore[return-value]


def try_becoming_global(plain: torch.Tensor, view: GlobalView) -> bool:
    """The object stays, and lets go of its memory."""
    with as_plain_tensors():
        if not try_swapping(plain, make(view)):
            return False
    vars(plain)[VIEW], plain.__class__ = view, GlobalTensor
    return True


def _copy_from_disk(function: Function, tensor: Any, source: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Of a tensor that is not read yet, each rank reads only its part. All must come, however late."""
    storage = storage_behind(tensor)
    if storage is None or not hasattr(type(source), "read_range") or source.shape != tensor.shape:
        return UNHANDLED
    storage.synchronizer.meet(Point(Urgency.REQUIRED, _LOADING), [storage])  # earlier writes may have differed by rank
    if storage_behind(tensor) is None:
        return UNHANDLED
    part = storage.split.read(source.read_range)
    storage.announce_write()
    storage.synchronizer.try_writing(_LOADING, [storage], None, Urgency.REQUIRED)
    storage.part.copy_(part)
    storage.synchronizer.publish()
    tensor._anyshard_view.count_write()
    return tensor


def _type(function: Function, tensor: GlobalTensor, dtype: Any = None, **kwargs: Any) -> Any:
    if dtype is None:
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device).type()
    return tensor.to(dtype, **kwargs) if isinstance(dtype, torch.dtype) else UNHANDLED


def _version(function: Function, tensor: GlobalTensor) -> int:
    view = tensor._anyshard_view
    return view.cell.storage.writes if view.base is None else view.base.version()


def _storage_offset(function: Function, tensor: GlobalTensor) -> int:
    window = tensor._anyshard_view.window
    return 0 if window is None else window.offset


def assign_data(tensor: GlobalTensor, value: torch.Tensor) -> None:
    """`tensor.data = value`, for one that is no model's parameter."""
    view = tensor._anyshard_view
    if view.is_fixed:  # such as `p.grad.data = ...`
        assign_in_place(tensor, value)
        return
    if isinstance(value, GlobalTensor) and value._anyshard_view.plain is None and view.plain is None:
        other = value._anyshard_view
        view.cell, view.shape, view.window = other.cell, other.shape, other.window
    else:
        value = whole.value_of(value, ".data")
        flat = value.reshape(-1)
        view.cell = Cell(whole.unshared_storage(flat, view.cell.storage))
        view.shape, view.window = value.shape, None
        if view.plain is not None:
            view.plain.data = view.of(flat)
    with as_plain_tensors():
        write_data(tensor, make(GlobalView(view.cell, view.shape, view.window)))


def assign_in_place(tensor: GlobalTensor, value: torch.Tensor) -> None:
    """A model's weights and gradients stay in their storage. What aliased the old value gets a copy of that."""
    view, storage = tensor._anyshard_view, tensor._anyshard_view.cell.storage
    if (value.shape, value.dtype, value.device) != (view.shape, storage.dtype, storage.device):
        raise whole.refuse_reshaping(str(storage.label), "Assigning to .data")
    if isinstance(value, GlobalTensor):
        other = value._anyshard_view
        if other.cell.storage is storage and other.window is None:  # it has that value already
            return
    if view.cell.lend is not None:
        raise ShardingError(
            f"{storage.label} is a packed weight, and cannot be assigned other .data once it is sharded. Write to it "
            "with copy_()."
        )
    leave_aliases(view)
    with torch.no_grad():
        tensor.data.copy_(value)
    adopt_aliases(view, value)
    if not isinstance(value, GlobalTensor) and storage.whole is None:
        mirror_in(storage, value)
        return
    source = storage_behind(value)
    if source is not None and source is not storage and source.label is not None:
        Follower(make(GlobalView(Cell(source), view.shape)), source, tensor)


def leave_aliases(view: GlobalView) -> None:
    """`view` keeps its storage, and all that shared it gets a copy."""
    storage = view.cell.storage
    storage.take_in_mirrors()
    former = storage.part_with_mirrors()
    old_cell = weakref.ref(view.cell)  # it outlives the next line only if there are aliases
    view.cell = Cell(storage)
    detach_aliases(old_cell(), former)


def detach_aliases(cell: Cell | None, mirrored: Iterable[torch.Tensor] = ()) -> None:
    """Gives the tensors that share `cell` a copy of its storage. `mirrored` is plain memory that goes with them."""
    if cell is None:
        return
    old = cell.storage
    if old.whole is not None:
        cell.storage = whole.unshared_storage(old.whole.clone(), old)
    else:
        with old.synchronizer.turns.taking_turn():  # another thread may be reading the old one
            cell.storage = old.synchronizer.create(old.split, old.part.clone(), old.expression)
        for flat in mirrored:
            Mirror(cell.storage, flat)


def adopt_aliases(view: GlobalView, value: torch.Tensor) -> None:
    """`view` has just been given the value of `value`. From now on they share it, if that is no model's own."""
    other = storage_behind(value)
    if other is not None and other.label is None and other.split == view.cell.storage.split:
        cell = value._anyshard_view.cell  # type: ignore[attr-defined]
        cell.storage, view.cell = view.cell.storage, cell
        for flat in other.part_with_mirrors():
            Mirror(cell.storage, flat)


def assign_gradient(tensor: GlobalTensor, gradient: torch.Tensor | None) -> None:
    view = tensor._anyshard_view
    if view.plain is None:
        view.gradient = gradient
    else:
        view.plain.grad = None if gradient is None else whole.value_of(gradient, ".grad")


#: By name. Each gets the function and its arguments.
HANDLERS: dict[str, Function] = {
    "detach": lambda function, tensor: alias(tensor, keeps_version=True),
    "data": lambda function, tensor: alias(tensor, keeps_version=False),
    "backward": _backward,
    **dict.fromkeys(("t_", "transpose_", "squeeze_", "unsqueeze_", "swapaxes_", "swapdims_"), _reshape_in_place),
    **dict.fromkeys(("numpy", "__array__"), _numpy),
    **dict.fromkeys(("untyped_storage", "storage", "_typed_storage"), functools.partial(_on_shared_copy, False)),
    **dict.fromkeys(("data_ptr", "__dlpack__", "__cuda_array_interface__"), functools.partial(_on_shared_copy, True)),
    "set_": set_memory,
    "copy_": _copy_from_disk,
    "detach_": _detach_,
    "grad": _gradient,
    "__iter__": lambda function, tensor: iter(tensor.unbind()),
    "type": _type,
    "_version": _version,
    "storage_offset": _storage_offset,
    "record_stream": lambda *args: None,
    **dict.fromkeys(("register_hook", "retain_grad", "register_post_accumulate_grad_hook"), _add_hook),
}
