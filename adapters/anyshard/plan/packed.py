"""The one rule for weights that are subclasses of `nn.Parameter` or `Tensor`, as quantised ones are.

A frozen one is *packed*. Its largest plain tensor is its *payload*, which is sharded as it is stored. Its other tensors
are its *scales*, which each rank keeps whole. A trained one needs FSDP2's gather hooks, around one plain tensor.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.versions.subclasses import class_of

#: A sharded model sets this attribute on its packed weights.
PACKED = "_anyshard_packed"
#: Where a parameter that has been taken out of a subclass with gather hooks keeps the way back.
GATHER_HOOKS = "_anyshard_gather_hooks"
_SETTINGS = (str, int, bool, enum.Enum, torch.dtype, torch.Size)


class Attribute(NamedTuple):
    #: From the weight, or from the module, such as "quant_state.absmax".
    path: str
    owner: Any
    name: str
    value: Any


def is_packed(weight: torch.Tensor) -> bool:
    """Within a sharded model."""
    return PACKED in vars(weight)


def will_be_packed(weight: torch.Tensor) -> bool:
    return not weight.requires_grad and class_of(weight) not in (nn.Parameter, torch.Tensor, nn.UninitializedParameter)


def has_gather_hooks(weight: torch.Tensor) -> bool:
    return GATHER_HOOKS in vars(weight) or (weight.requires_grad and hasattr(weight, "fsdp_pre_all_gather"))


def is_wrapper(tensor: torch.Tensor) -> bool:
    """Whether it tells which tensors it consists of."""
    return hasattr(tensor, "__tensor_flatten__")


def _is_dense(tensor: torch.Tensor) -> bool:
    """Whether its memory, or a sharded model's, is its value."""
    dispatch = getattr(type(tensor), "__torch_dispatch__", None)
    is_plain = dispatch is getattr(torch.Tensor, "__torch_dispatch__", None) or "_anyshard_view" in vars(tensor)
    return is_plain and tensor.layout == torch.strided and not tensor.is_quantized


def inner_tensors(wrapper: Any, prefix: str = "") -> Iterator[Attribute]:
    for name in wrapper.__tensor_flatten__()[0]:
        inner = getattr(wrapper, name)
        if is_wrapper(inner):
            yield from inner_tensors(inner, f"{prefix}{name}.")
        elif isinstance(inner, torch.Tensor):  # a DTensor also lists its mesh
            yield Attribute(prefix + name, wrapper, name, inner)


def size_of(tensor: torch.Tensor) -> int:
    return tensor.numel() * tensor.element_size()


def find_payload(weight: torch.Tensor) -> Attribute | None:
    """It has no owner if it is the weight's own memory. None if the weight cannot be taken apart."""
    found = list(inner_tensors(weight)) if is_wrapper(weight) else [Attribute("", None, "", weight)]
    largest = max(found, key=lambda each: size_of(each.value), default=None)
    if largest is None or not _is_dense(largest.value):
        return None
    if not largest.value.is_contiguous() and any(largest.value.stride()):  # one without memory has no strides
        return None
    if largest.owner is None:
        return None if getattr(type(weight), "__slots__", None) else largest  # such an object cannot change its class
    is_plain = type(largest.value) in (torch.Tensor, nn.Parameter) or "_anyshard_view" in vars(largest.value)
    return largest if is_plain else None


def shows_its_tensors(weight: torch.Tensor) -> bool:
    """Whether one that cannot be taken apart has its values in tensors that we can see."""
    return _is_dense(weight) or any(isinstance(each.value, torch.Tensor) for each in attributes_of(weight))


def stored_tensor(weight: torch.Tensor) -> torch.Tensor:
    """What is sharded of any weight."""
    payload = find_payload(weight) if will_be_packed(weight) else None
    return weight if payload is None else payload.value


def attributes_of(owner: Any, prefix: str = "", seen: set[int] | None = None) -> Iterator[Attribute]:
    """Also those of the objects that it has, such as a quantiser's state, but not of other modules."""
    seen = {id(owner)} if seen is None else seen
    for name, value in list(vars(owner).items()):
        if name.startswith("_anyshard") or isinstance(value, nn.Module):
            continue
        yield Attribute(prefix + name, owner, name, value)
        has_members = hasattr(value, "__dict__") and not callable(value) and not isinstance(value, (enum.Enum, dict))
        if has_members and id(value) not in seen and not isinstance(value, type(torch)):
            seen.add(id(value))
            yield from attributes_of(value, f"{prefix}{name}.", seen)


def is_alias(value: object, payload: torch.Tensor) -> bool:
    """Whether an attribute is the payload under another name, as bitsandbytes' `CB`."""
    if not isinstance(value, torch.Tensor) or not _is_dense(value):
        return False
    if (value.shape, value.stride(), value.dtype) != (payload.shape, payload.stride(), payload.dtype):
        return False
    views = [vars(each).get("_anyshard_view") for each in (value, payload)]
    if any(views):
        return all(views) and views[0].cell is views[1].cell  # type: ignore[union-attr]
    return value is payload or (not value.is_meta and value.data_ptr() == payload.data_ptr())


def packed_in(module: nn.Module) -> dict[str, torch.Tensor]:
    """Its own, in a model that is sharded or about to be."""
    own = {name: each for name, each in dict.items(module._parameters) if each is not None}
    is_sharded = {name for name, each in own.items() if "_anyshard_param" in vars(each)}
    return {name: each for name, each in own.items() if name not in is_sharded and will_be_packed(each)}


def further_state(module: nn.Module) -> dict[str, torch.Tensor]:
    """What it adds to a state dict, beside its parameters and buffers."""
    state: dict[str, Any] = {}
    if type(module)._save_to_state_dict is not nn.Module._save_to_state_dict:
        type(module)._save_to_state_dict(module, state, "", True)  # type: ignore[no-untyped-call]
    known = {*module._parameters, *module._buffers, "_extra_state"}
    return {name: each for name, each in state.items() if name not in known and isinstance(each, torch.Tensor)}


def scales_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """Of its packed weights, by their names in its state dict if they are there.

    A layer may take them from its weight, and its other tensors may be caches. Its state dict tells those apart.
    """
    found: dict[int, tuple[str, torch.Tensor]] = {}
    for name, weight in packed_in(module).items():
        payload = find_payload(weight)
        if payload is None and _is_dense(weight):
            found[id(weight)] = name, weight
        for each in attributes_of(weight, f"{name}."):
            is_tensor = isinstance(each.value, torch.Tensor) and _is_dense(each.value)
            if is_tensor and (payload is None or not is_alias(each.value, payload.value)):
                found.setdefault(id(each.value), (each.path, each.value))
    state = further_state(module)
    kept = {id(each.value) for each in attributes_of(module)} | found.keys() if state else set()
    found.update({id(tensor): (name, tensor) for name, tensor in state.items() if id(tensor) in kept})
    return dict(sorted(found.values(), key=lambda pair: pair[0]))


def settings_of(weight: torch.Tensor) -> dict[str, str]:
    """What else says how its bytes are read, such as the size of a block."""
    public = (each for each in attributes_of(weight) if not each.name.startswith("_"))
    return {each.path: str(each.value) for each in public if isinstance(each.value, _SETTINGS)}


def count_of(weight: torch.Tensor) -> int:
    """The weights that it stands for. One that has its payload's shape may note the true one."""
    shapes = (each.value for each in attributes_of(weight) if isinstance(each.value, torch.Size))
    return weight.numel() if is_wrapper(weight) else next(shapes, weight.shape).numel()


def check_subclass(weight: torch.Tensor, name: str) -> None:
    kind = type(weight).__name__
    if not weight.requires_grad:
        if stored_tensor(weight).is_meta:
            raise ShardingError(
                f"{name!r} is a {kind} on the meta device, and only its own library can fill it. Load the weights "
                "first, or use anyshard.dropin.transformers.from_pretrained with a quantization_config."
            )
        return
    inner = [each.value for each in inner_tensors(weight)] if is_wrapper(weight) and has_gather_hooks(weight) else []
    if [(_is_dense(each), each.shape, each.dtype) for each in inner] != [(True, weight.shape, weight.dtype)]:
        raise ShardingError(
            f"{name!r} is a {kind} that trains, and an optimizer cannot update that class on a range of its elements. "
            "Freeze it and train adapters, or make it a plain nn.Parameter. A subclass can train only if it wraps one "
            "plain tensor and has FSDP2's gather hooks."
        )
