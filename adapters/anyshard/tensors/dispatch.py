"""Picks the cheapest way that gives a torch function's plain result on global tensors."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import torch
import torch.distributed as dist

from anyshard.patching import Function
from anyshard.ranks.signals import SIGNALS
from anyshard.ranks.topology import Topology
from anyshard.tensors import autograd, elementwise, foreach, lending, operators, protocols, reductions, views, whole
from anyshard.tensors.expressions import name_of
from anyshard.tensors.tensor import (
    VIEW,
    Args,
    Derivation,
    GlobalTensor,
    Kwargs,
    global_tensors_in,
    replaced,
    requires_grad,
    storage_behind,
    tensors_in,
)
from anyshard.versions import fsdp2
from anyshard.versions.subclasses import as_plain_tensors, is_dtensor

#: These need no elements, so the tensor object answers them itself.
DESCRIBING = frozenset(
    """shape size dim ndim ndimension numel nelement __len__ dtype device layout is_cuda is_cpu is_meta is_sparse
    is_leaf is_sparse_csr is_quantized is_mkldnn is_nested is_mps is_xpu is_xla is_ipu is_mtia is_maia is_vulkan
    is_complex is_floating_point is_signed is_conj is_neg is_inference is_contiguous is_same_size element_size
    itemsize nbytes stride dim_order get_device names has_names requires_grad requires_grad_ grad_fn
    retains_grad output_nr grad_dtype _base _is_view _cdata _backward_hooks _post_accumulate_grad_hooks
    _is_zerotensor __dir__ result_type _has_compatible_shallow_copy_type __dlpack_device__""".split()  # noqa: SIM905
)
#: These look only at the shape, dtype and device of one argument, the template. Each has that argument's position.
TEMPLATE_POSITIONS = {
    **dict.fromkeys(("to", "type_as", "view_as", "reshape_as", "expand_as"), 1),
    **dict.fromkeys(("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "is_pinned"), 0),
    **dict.fromkeys(("rand_like", "randn_like", "randint_like", "is_shared"), 0),
}
_UPDATING_STATISTICS = ("batch_norm", "instance_norm")  # with no sign on the version counter
_RANDOM_FILLS = frozenset(("normal_", "uniform_", "random_", "exponential_", "kaiming_uniform_"))
#: The models whose random tensors are the first rank's, as a DTensor has one value however the ranks are seeded.
RANDOM_FROM_FIRST_RANK: weakref.WeakSet[Topology] = weakref.WeakSet()

_Way = Callable[[Any, str, Args, Kwargs], Any]


def run_function(function: Function, args: Args, kwargs: Kwargs) -> Any:
    """For `__torch_function__`."""
    name = name_of(function)
    if name in DESCRIBING or name == "__set__":
        return _describe(function, args, kwargs)
    return _run_undisturbed(_run_by_name, function, name, args, kwargs)


def run_operator(operator: Function, args: Args, kwargs: Kwargs) -> Any:
    """For `__torch_dispatch__`."""
    return _run_undisturbed(operators.run, operator, name_of(operator), args, kwargs)


def _describe(function: Function, args: Args, kwargs: Kwargs) -> Any:
    view = getattr(args[0], VIEW, None) if args else None
    if view is not None and view.plain is not None:
        result = function(view.plain, *args[1:], **kwargs)
        return args[0] if result is view.plain else result
    with as_plain_tensors():
        return function(*args, **kwargs)


def _run_undisturbed(way: _Way, function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    tensors = global_tensors_in(args, kwargs)
    if flats := lending.borrow(tensors):
        return lending.run(function, args, kwargs, flats)
    storages = [tensor._anyshard_view.cell.storage for tensor in tensors]
    synchronizer = storages[0].synchronizer if storages else None
    with SIGNALS if synchronizer is None else synchronizer.undisturbed(storages):
        return _run_and_notify(way, function, name, tensors, args, kwargs)


def _run_and_notify(
    way: _Way, function: Function, name: str, tensors: list[GlobalTensor], args: Args, kwargs: Kwargs
) -> Any:
    """Keeps the arguments' mirrors up to date, and tells their owners of any write."""
    storages = [tensor._anyshard_view.cell.storage for tensor in tensors]
    mirrors = [mirror for storage in storages for mirror in storage.mirrors]
    for mirror in mirrors:
        mirror.take_in()
    writes_before = [storage.writes for storage in storages]
    result = way(function, name, args, kwargs)
    for mirror in mirrors:
        if any(mirror in storage.mirrors for storage in storages):  # `set_` leaves it with the old values
            mirror.follow()
    for storage, writes in zip(storages, writes_before):
        if storage.writes != writes and storage.after_write is not None:
            storage.after_write()
    return result


def _run_by_name(function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    if name in protocols.HANDLERS:
        result = protocols.HANDLERS[name](function, *args, **kwargs)
        if result is not protocols.UNHANDLED:
            return result
    position = TEMPLATE_POSITIONS.get(name)
    if position is not None and position < len(args) and isinstance(args[position], GlobalTensor):
        return _run_with_template(function, name, position, args, kwargs)
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
        return foreach.run(function, name, args, kwargs, _run_on_values)
    return _run_on_values(function, name, args, kwargs)


def _run_with_template(function: Function, name: str, position: int, args: Args, kwargs: Kwargs) -> Any:
    template = args[position]
    if name in ("to", "type_as"):
        return args[0].to(template.device, template.dtype, *args[2:], **kwargs)
    if name.endswith("_as"):
        return getattr(args[0], name.removesuffix("_as"))(template.shape)
    if name.startswith("rand"):
        function = _agreeing_on_random(function, name, template)
    plain = torch.empty((), dtype=template.dtype, device=template.device).expand(template.shape)
    return function(plain, *args[1:], **kwargs)


def _run_on_values(function: Function, name: str, args: Args, kwargs: Kwargs) -> Any:
    """On the ranks' parts if it can be done there, or else on whole tensors."""
    tensors = tensors_in(args, kwargs)
    ours = [tensor for tensor in tensors if isinstance(tensor, GlobalTensor)]
    if not ours:
        return function(*args, **kwargs)
    if tensors[0] is ours[0] and any(map(is_dtensor, tensors[1:])):  # as FSDP2 code loads weights
        args = replaced(tuple(args), gathered_if_dtensor, torch.Tensor)
        tensors = tensors_in(args, kwargs)
    elif is_dtensor(tensors[0]):
        function = _beside_dtensor(function, tensors[0])
    records = torch.is_grad_enabled() and any(map(requires_grad, tensors))
    in_place = is_in_place(name)
    target = None
    if in_place and args:
        target = args[0]
        if records and isinstance(target, GlobalTensor) and requires_grad(target):
            _prepare_edit_in_graph(target, name)
    elif in_place:  # the initialisers of torch.nn.init come with a keyword, and turn autograd off themselves
        target = kwargs.get("tensor")

    declared = operators.declared_writes(function, args, kwargs)
    are_sharded = all(tensor._anyshard_view.plain is None for tensor in ours)
    if are_sharded and args and (in_place or not declared):
        result = _run_on_parts(function, name, args, kwargs, in_place, records)
        if result is not None:
            return result

    written: list[torch.Tensor]
    if name in _UPDATING_STATISTICS:
        written = [tensor for tensor in ours if not requires_grad(tensor)]
    elif is_collective(function):
        written = [*ours, *declared]
    else:
        written = [each for each in (target, kwargs.get("out"), *declared) if isinstance(each, torch.Tensor)]
    overwritten = None
    if name in _RANDOM_FILLS and isinstance(target, GlobalTensor):
        function = _agreeing_on_random(function, name, target)
        if len(tensors) == 1 and storage_behind(target) is not None:
            overwritten = target
    return whole.run(function, name, args, kwargs, written, overwritten)


def is_in_place(name: str) -> bool:
    if name.endswith("__"):
        return name in elementwise.IN_PLACE_OPERATORS or name == "__setitem__"
    return name.endswith("_")


def is_collective(function: Function) -> bool:
    return getattr(function, "__module__", None) == dist.distributed_c10d.__name__


def gathered_if_dtensor(tensor: Any) -> Any:
    """An offloaded one is gathered on its mesh's device, since NCCL takes no other."""
    if not is_dtensor(tensor):
        return tensor
    return tensor.to(tensor.device_mesh.device_type).full_tensor().to(tensor.device)


def _beside_dtensor(function: Function, first: Any) -> Function:
    """A DTensor computes only with its own kind, so whole values count as replicated on its mesh."""
    package, mesh = fsdp2.dtensors(), first.device_mesh

    def replicated(tensor: torch.Tensor) -> Any:
        if is_dtensor(tensor) or not tensor.dim():
            return tensor
        return package.DTensor.from_local(tensor, mesh, [package.Replicate()] * mesh.ndim, run_check=False)

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        return function(*replaced(args, replicated, torch.Tensor), **replaced(kwargs, replicated, torch.Tensor))

    return run


def _agreeing_on_random(function: Function, name: str, like: GlobalTensor) -> Function:
    storage = like._anyshard_view.cell.storage
    topology = storage.split.topology
    if topology not in RANDOM_FROM_FIRST_RANK:
        return function

    def draw(*args: Any, **kwargs: Any) -> Any:
        drawn = function(*args, **kwargs)
        if storage.synchronizer is None or storage.synchronizer.try_meeting(f"{name}()", [storage]):
            topology.everyone.broadcast(drawn, 0, topology.device)
        return drawn

    return draw


def _prepare_edit_in_graph(tensor: GlobalTensor, name: str) -> None:
    view = tensor._anyshard_view
    if view.plain is not None:
        return
    if tensor.is_leaf or view.base is not None:
        raise RuntimeError(f"a leaf Variable that requires grad, or a view of it, is being used in {name}().")
    whole.stand_for_plain(tensor, whole.value_of(tensor, f"{name}()"))


def _run_on_parts(function: Function, name: str, args: Args, kwargs: Kwargs, in_place: bool, records: bool) -> Any:
    """None if that cannot be done."""
    if records and (in_place or not all(map(autograd.can_record, tensors_in(args, kwargs)))):
        return None
    if name in views.NAMES:
        return views.take(function, args, kwargs, records)
    if name in reductions.NAMES:
        return _run_reduction(function, name, args, kwargs, records)
    if not elementwise.is_elementwise(name):
        return None
    operation = elementwise.plan(function, name, args, kwargs, in_place)
    if operation is None:
        return None
    if in_place:
        elementwise.edit([operation])
        return args[0]
    return _run_out_of_place(operation, records)


def _run_reduction(function: Function, name: str, args: Args, kwargs: Kwargs, records: bool) -> torch.Tensor | None:
    tensor, rest = args[0], args[1:]  # the graph must not keep `args`, which has the operand
    storage = storage_behind(tensor)
    if storage is None or not storage.split.numel:
        return None
    reduction = reductions.parse(name, rest, kwargs, storage.dtype)
    if reduction is None:
        return None
    if records and reduction.kind not in ("any", "all", "count"):
        return autograd.record_reduction(tensor, reduction, lambda value: function(value, *rest, **kwargs), f"{name}()")
    return reductions.compute(reduction, [storage], f"{name}()").values[0].clone()


def _run_out_of_place(operation: elementwise.Operation, records: bool) -> Any:
    result = elementwise.compute(operation)
    if not isinstance(result, GlobalTensor) or result is operation.first:
        return result
    if operation.name.endswith("_like"):
        return result.requires_grad_(operation.kwargs.get("requires_grad", False))
    if not records or not result.is_floating_point():
        return result
    args, kwargs = operation.mapped(_kept_for_backward)
    return autograd.record(result._anyshard_view, Derivation(operation.function, args, kwargs))


def _kept_for_backward(value: object) -> object:
    """Constants are copied, since they may be edited before backward."""
    if isinstance(value, GlobalTensor):
        return autograd.term_of(value) if requires_grad(value) else value.clone()
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    return value
