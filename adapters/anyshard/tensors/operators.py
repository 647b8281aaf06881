"""Operators that C++ calls on global tensors, past `__torch_function__`. They run on gathered values."""

from __future__ import annotations

from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket

from anyshard.errors import ShardingError
from anyshard.tensors import protocols, whole
from anyshard.tensors.tensor import Args, GlobalTensor, Kwargs, global_tensors_in, tensors_in
from anyshard.versions import works
from anyshard.versions.subclasses import is_below_transform

#: c10d's operators between two ranks, with the names that `whole.run` knows them by.
_POINT_TO_POINT = {"c10d::send": "send", "c10d::recv_": "recv", "c10d::recv_any_source_": "recv"}


def run(operator: OpOverload, name: str, args: Args, kwargs: Kwargs) -> Any:
    ours = global_tensors_in(args, kwargs)
    if is_below_transform():
        raise refuse_transform(ours[0])
    if name.partition(".")[0] in ("detach", "alias"):
        return protocols.alias(args[0], keeps_version=True)
    if name.partition(".")[0] == "set_":
        return protocols.set_memory(operator, *args, **kwargs)
    namespace = operator._schema.name.partition("::")[0]
    with torch.no_grad():
        if namespace == "c10d" and works.CAN_BOX:
            return _run_collective(operator, args, kwargs)
        written = ours if namespace.startswith("c10d") else declared_writes(operator, args, kwargs)
        return whole.run(operator, name, args, kwargs, written)


def _run_collective(operator: OpOverload, args: Args, kwargs: Kwargs) -> Any:
    """It returns a boxed handle, either alone or after its first argument. Results are ready only after a wait."""
    boxes = []

    def start(*plain_args: Any, **plain_kwargs: Any) -> Any:
        result = operator(*plain_args, **plain_kwargs)
        boxes.append(result[-1] if isinstance(result, tuple) else result)
        return works.unboxed(boxes[0])

    schema = operator._schema
    name = _POINT_TO_POINT.get(schema.name, schema.name.removeprefix("c10d::").strip("_"))
    handle = whole.run(start, name, args, kwargs, written=global_tensors_in(args, kwargs))
    box = boxes[0] if handle is None else works.boxed(handle)
    return (args[0], box) if len(schema.returns) == 2 else box


def declared_writes(function: object, args: Args, kwargs: Kwargs) -> list[torch.Tensor]:
    """Of an operator from `torch.ops`. A native kernel leaves no sign on the version counter."""
    written = []
    if isinstance(function, OpOverloadPacket):
        for overload in function.overloads():
            written += declared_writes(getattr(function, overload), args, kwargs)
    elif isinstance(function, OpOverload):
        for position, argument in enumerate(function._schema.arguments):
            if argument.alias_info is not None and argument.alias_info.is_write:
                value = args[position] if position < len(args) else kwargs.get(argument.name)
                written += tensors_in([value], {})
    return written


def refuse_transform(tensor: GlobalTensor) -> ShardingError:
    label = tensor._anyshard_view.cell.storage.label or "a tensor"
    return ShardingError(
        f"torch.func cannot transform over {label}, which is sharded. Use torch.autograd.grad, or give it a plain "
        "model that has loaded this one's state_dict()."
    )
