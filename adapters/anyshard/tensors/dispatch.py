"""Picks the cheapest way that gives a torch function's plain result on global tensors."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError
from anyshard.ranks.topology import Topology
from anyshard.tensors import autograd, elementwise, foreach, protocols, reductions, views, whole
from anyshard.tensors.expressions import name_of
from anyshard.tensors.tensor import (
    VIEW,
    Derivation,
    GlobalTensor,
    replaced,
    requires_grad,
    storage_behind,
    tensors_in,
)
from anyshard.versions.subclasses import as_plain_tensors, is_dtensor, is_transforming

DESCRIBING = frozenset(
    """shape size dim ndim ndimension numel nelement __len__ dtype device layout is_cuda is_cpu is_meta is_sparse
    is_leaf is_sparse_csr is_quantized is_mkldnn is_nested is_mps is_xpu is_xla is_ipu is_mtia is_maia is_vulkan
    is_complex is_floating_point is_signed is_conj is_neg is_inference is_contiguous is_same_size element_size
    itemsize nbytes stride dim_order get_device names has_names requires_grad requires_grad_ grad_fn
    retains_grad output_nr grad_dtype _base _is_view _cdata _backward_hooks _post_accumulate_grad_hooks
    _is_zerotensor __dir__ result_type _has_compatible_shallow_copy_type __dlpack_device__""".split()  # noqa: SIM905
)
#: These look only at the shape, dtype and device of one argument.
_MODEL_ARGUMENT = {
    **dict.fromkeys(("to", "type_as", "view_as", "reshape_as", "expand_as"), 1),
    **dict.fromkeys(("new", "new_empty", "new_zeros", "new_ones", "new_full", "new_tensor", "is_pinned"), 0),
    **dict.fromkeys(("rand_like", "randn_like", "randint_like", "is_shared"), 0),
}
_UPDATING_STATISTICS = ("batch_norm", "instance_norm")  # with no sign on the version counter
_DRAWING = frozenset(("normal_", "uniform_", "random_", "exponential_", "kaiming_uniform_"))
#: The models whose random tensors are the first rank's, as a DTensor has one value however the ranks are seeded.
DRAWING_AS_ONE: weakref.WeakSet[Topology] = weakref.WeakSet()


def dispatch(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], is_operator: bool = False) -> Any:
    name = name_of(function)
    if name in DESCRIBING or name == "__set__":
        view = getattr(args[0], VIEW, None) if args else None
        if view is not None and view.plain is not None:
            result = function(view.plain, *args[1:], **kwargs)
            return args[0] if result is view.plain else result
        with as_plain_tensors():
            return function(*args, **kwargs)
    ours = [tensor for tensor in tensors_in(args, kwargs) if isinstance(tensor, GlobalTensor)]
    storages = [tensor._anyshard_view.cell.storage for tensor in ours]
    mirrors = [mirror for storage in storages for mirror in storage.mirrors]
    for mirror in mirrors:
        mirror.take_in()
    watched = [(storage, storage.writes, notify) for storage in storages if (notify := storage.after_write)]
    result = _compute(function, name, args, kwargs, ours if is_operator else None)
    for mirror in mirrors:
        mirror.follow()
    for storage, writes, notify in watched:
        if storage.writes != writes:
            notify()
    return result


def _compute(function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], operands: Any) -> Any:
    """`operands` are the global tensors of a call that comes from C++."""
    if operands is not None:
        return _run_operator(function, name, args, kwargs, operands)
    if (
        name in protocols.HANDLERS
        and (result := protocols.HANDLERS[name](function, *args, **kwargs)) is not protocols.UNHANDLED
    ):
        return result
    if name in _MODEL_ARGUMENT and len(args) > (at := _MODEL_ARGUMENT[name]) and isinstance(args[at], GlobalTensor):
        return _with_model_argument(function, name, at, args, kwargs)
    if name.startswith(("_foreach_", "_fused_", "_amp_foreach_")):
        return foreach.run(function, name, args, kwargs, _run)
    return _run(function, name, args, kwargs)


def _with_model_argument(function: Any, name: str, at: int, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    model = args[at]
    if name in ("to", "type_as"):
        return args[0].to(model.device, model.dtype, *args[2:], **kwargs)
    if at:
        return getattr(args[0], name.removesuffix("_as"))(model.shape)
    function = _drawing(function, name, model) if name.startswith("rand") else function
    return function(torch.empty((), dtype=model.dtype, device=model.device).expand(model.shape), *args[1:], **kwargs)


def _run(function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    tensors = tensors_in(args, kwargs)
    ours = [tensor for tensor in tensors if isinstance(tensor, GlobalTensor)]
    if not ours:
        return function(*args, **kwargs)
    if tensors[0] is ours[0] and any(map(is_dtensor, tensors[1:])):  # as FSDP2 code loads weights
        args = replaced(tuple(args), lambda each: each.full_tensor() if is_dtensor(each) else each, torch.Tensor)
        tensors = tensors_in(args, kwargs)
    records = torch.is_grad_enabled() and any(map(requires_grad, tensors))
    in_place = name in elementwise.IN_PLACE_OPERATORS or name == "__setitem__" or (name[-1:] == "_" != name[-2:-1])
    target = (args[0] if args else kwargs.get("tensor")) if in_place else None
    # The initialisers of torch.nn.init come with a keyword, and turn autograd off themselves.
    if args and isinstance(target, GlobalTensor) and records and requires_grad(target):
        _prepare_edit_in_graph(target, name)
    declared = _declared_writes(function, args, kwargs)
    if all(tensor._anyshard_view.plain is None for tensor in ours) and args and (in_place or not declared):
        result = _run_on_parts(function, name, args, kwargs, in_place, records)
        if result is not None:
            return result
    is_collective = getattr(function, "__module__", None) == dist.distributed_c10d.__name__
    written = (
        ours if is_collective else [each for each in (target, kwargs.get("out")) if isinstance(each, torch.Tensor)]
    )
    written = [*written, *declared]
    if name in _UPDATING_STATISTICS:
        written = [tensor for tensor in ours if not requires_grad(tensor)]
    is_drawn = name in _DRAWING and len(tensors) == 1 and storage_behind(target) is not None
    if name in _DRAWING and isinstance(target, GlobalTensor):
        function = _drawing(function, name, target)
    return whole.run(function, name, args, kwargs, written, target if is_drawn else None)


def _drawing(function: Any, name: str, like: GlobalTensor) -> Any:
    storage = like._anyshard_view.cell.storage
    topology = storage.split.topology

    def draw(*args: Any, **kwargs: Any) -> Any:
        drawn = function(*args, **kwargs)
        if storage.synchronizer is None or storage.synchronizer.try_meeting(f"{name}()", [storage]):
            topology.everyone.broadcast(drawn, 0, topology.device)
        return drawn

    return draw if topology in DRAWING_AS_ONE else function


def _run_on_parts(
    function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], in_place: bool, records: bool
) -> Any:
    """None if that cannot be done."""
    if records and (in_place or not all(map(autograd.can_follow, tensors_in(args, kwargs)))):
        return None
    if name in views.NAMES:
        return views.take(function, args, kwargs, records)
    if name in reductions.NAMES and (storage := storage_behind(args[0])) is not None:
        reduction = reductions.parse(name, args[1:], kwargs, storage.dtype)
        if reduction is None or not storage.split.numel:
            return None
        if records and reduction.kind not in ("any", "all", "count"):
            rest = args[1:]  # the graph must not keep the operand
            return autograd.reduce(args[0], reduction, lambda value: function(value, *rest, **kwargs), f"{name}()")
        return reductions.reduce(reduction, [storage], f"{name}()")[0][0].clone()
    base_name = name.removeprefix("_foreach_")
    if (base_name[:-1] if in_place and base_name[-2] != "_" else base_name) not in elementwise.NAMES:
        return None
    operation = elementwise.plan(function, name, args, kwargs, in_place)
    if operation is None or in_place:
        return operation and (elementwise.edit([operation]) or args[0])  # type: ignore[func-returns-value]
    result = elementwise.compute(operation)
    if not isinstance(result, GlobalTensor) or result is operation.first:
        return result
    if name.endswith("_like"):
        return result.requires_grad_(kwargs.get("requires_grad", False))
    if not records or not result.is_floating_point():
        return result
    terms = operation.mapped(_term)
    return autograd.follow(result._anyshard_view, Derivation(function, *terms))


def _term(value: Any) -> Any:
    if isinstance(value, GlobalTensor):
        return autograd.term_of(value) if requires_grad(value) else value.clone()  # it may be edited before backward
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def _prepare_edit_in_graph(tensor: GlobalTensor, name: str) -> None:
    view = tensor._anyshard_view
    if view.plain is None and (tensor.is_leaf or view.base is not None):
        raise RuntimeError(f"a leaf Variable that requires grad, or a view of it, is being used in {name}().")
    if view.plain is None:
        whole.stand_for_plain(tensor, whole.value_of(tensor, f"{name}()"))


def _run_operator(function: Any, name: str, args: Sequence[Any], kwargs: Mapping[str, Any], ours: list[Any]) -> Any:
    if is_transforming():
        raise refuse_transform(ours[0])
    if name.partition(".")[0] in ("detach", "alias"):
        return protocols.alias(args[0], keeps_version=True)
    written = ours if function._schema.name.startswith("c10d") else _declared_writes(function, args, kwargs)
    with torch.no_grad():
        return whole.run(function, name, args, kwargs, written)


def _declared_writes(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
    """Of an operator from `torch.ops`. A native kernel leaves no sign on the version counter."""
    if isinstance(function, torch._ops.OpOverloadPacket):
        overloads = (getattr(function, name) for name in function.overloads())
        return [tensor for each in overloads for tensor in _declared_writes(each, args, kwargs)]
    arguments = function._schema.arguments if isinstance(function, torch._ops.OpOverload) else []
    values = [*args, *(kwargs.get(argument.name) for argument in arguments[len(args) :])]
    return tensors_in([v for v, a in zip(values, arguments) if a.alias_info is not None and a.alias_info.is_write], {})


def refuse_transform(tensor: GlobalTensor) -> ShardingError:
    label = tensor._anyshard_view.cell.storage.label or "a tensor"
    return ShardingError(
        f"torch.func cannot transform over {label}, which is sharded. Use torch.autograd.grad, or give it a plain "
        "model that has loaded this one's state_dict()."
    )
