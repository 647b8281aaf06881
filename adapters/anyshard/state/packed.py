"""Packed weights (`plan/packed.py`) in a sharded model. The user's object stays, around a payload that is global."""

from __future__ import annotations

import copy
import functools
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import nn

from anyshard.patching import Function
from anyshard.plan import packed
from anyshard.plan.ignored import is_ignored, managed_parameters
from anyshard.plan.packed import PACKED
from anyshard.state.global_parameter import turn_global
from anyshard.state.global_weight import weight_of
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import ShardedState
from anyshard.tensors import protocols, whole
from anyshard.tensors.dispatch import DESCRIBING
from anyshard.tensors.expressions import checksum, name_of
from anyshard.tensors.tensor import Args, Cell, GlobalTensor, GlobalView, Kwargs, make, replaced, tensors_in
from anyshard.versions.subclasses import as_plain_tensors, is_dtensor, read_data, try_swapping, write_data

#: Packed weights, each with the modules that have it.
Owners = dict[torch.Tensor, list[nn.Module]]


class _Lender:
    """A payload's `Cell.lend`."""

    def __init__(self, sharded: ShardedState, param: ShardedParam) -> None:
        self.sharded, self.param = sharded, param

    def __call__(self) -> torch.Tensor | None:
        source = self.sharded.summoned or self.sharded.scheduler
        weight = source.look_up(self.param)
        return None if weight is self.param.shown else torch.detach(weight).view(-1)


class _OwnPayload(GlobalTensor):
    """Comes before the class of a weight whose payload is its own memory."""

    _own_class: Any

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        return cls._own_class(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        is_about_bytes = name in DESCRIBING or name in protocols.HANDLERS or name == "__set__"
        ours = [] if is_about_bytes else [each for each in tensors_in(args, kwargs) if isinstance(each, _OwnPayload)]
        if not any(each._needs_own_class() for each in ours):
            return super().__torch_function__(func, types, args, kwargs)
        return whole.run(functools.partial(_in_own_classes, func, args, kwargs), name, [tensors_in(args, kwargs)], {})

    def _needs_own_class(self) -> bool:
        """At rest, for one that computes in a way of its own."""
        lend, own = self._anyshard_view.cell.lend, self._own_class.__torch_function__
        return own is not nn.Parameter.__torch_function__ and lend is not None and lend() is None

    def _as_own_class(self, value: torch.Tensor) -> torch.Tensor:
        plain: torch.Tensor = torch.Tensor._make_subclass(self._own_class, value, False)
        vars(plain).update((name, each) for name, each in vars(self).items() if not name.startswith("_anyshard"))
        return plain

    def to(self, *args: Any, **kwargs: Any) -> Any:
        blank = torch.empty(0, dtype=self.dtype, device=self.device)
        return self if blank.to(*args, **kwargs) is blank else whole_copy(self).to(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return whole_copy(self).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        result: torch.Tensor = copy.deepcopy(whole_copy(self), memo)
        return result

    def __copy__(self) -> torch.Tensor:
        return whole_copy(self)  # type: ignore[no-any-return]

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return repr(whole_copy(self))

    __class__ = property(lambda self: self._own_class, vars(object)["__class__"].__set__)  # type: ignore[assignment]


def _in_own_classes(function: Function, args: Args, kwargs: Kwargs, values: list[torch.Tensor]) -> Any:
    plain = {id(tensor): value for tensor, value in zip(tensors_in(args, kwargs), values)}
    args, kwargs = replaced((tuple(args), dict(kwargs)), lambda each: each._as_own_class(plain[id(each)]))
    return function(*args, **kwargs)


@functools.cache
def _class_around(own: type) -> type:
    """It has the same name, by which transformers and peft know such weights."""
    return type(own.__name__, (_OwnPayload, own), {"_own_class": own, "__module__": own.__module__})


def whole_copy(weight: Any, payload: torch.Tensor | None = None, device: str | None = None) -> Any:
    """A weight of the library's own class that shares the scales. By default it has a copy of the whole payload."""
    found = packed.find_payload(weight)
    if found is None:
        return weight
    if payload is None:
        payload = whole.value_of(found.value, "Copying a weight").to(device, copy=True)
    if found.owner is not None:
        rewrapped = _rewrapped(weight, lambda inner: payload if inner is found.value else inner)
        return nn.Parameter(rewrapped, requires_grad=False)
    result = torch.Tensor._make_subclass(weight.__class__, payload, False)
    copies: dict[int, Any] = {id(weight): result}
    for each in packed.attributes_of(weight):  # its `to` may change the objects that it has
        if id(each.owner) not in copies:
            continue
        value = payload if packed.is_alias(each.value, weight) else each.value
        if hasattr(value, "__dict__") and not isinstance(value, torch.Tensor) and not callable(value):
            value = copies.setdefault(id(value), copy.copy(value))
        vars(copies[id(each.owner)])[each.name] = value
    vars(result).update((name, each) for name, each in vars(weight).items() if isinstance(each, nn.Module))
    return result


def separate_copy(weight: torch.Tensor, payload: torch.Tensor) -> torch.Tensor:
    """That payload, in a wrapper's class if the weight has one. The scales are then copied to its device."""
    if not packed.is_wrapper(weight):
        return payload
    old = packed.stored_tensor(weight)
    copied = _rewrapped(weight, lambda inner: payload if inner is old else inner.to(payload.device, copy=True))
    return nn.Parameter(copied, requires_grad=False)


def _rewrapped(tensor: Any, convert: Callable[[torch.Tensor], Any]) -> Any:
    if not packed.is_wrapper(tensor):
        return convert(tensor)
    names, context = tensor.__tensor_flatten__()
    inner = {name: _rewrapped(getattr(tensor, name), convert) for name in names}
    return type(tensor).__tensor_unflatten__(inner, context, tensor.shape, tensor.stride())


def _has_ignored_with_scales(module: nn.Module) -> bool:
    weights = packed.packed_in(module).values()
    return any(is_ignored(each) and not is_dtensor(each) for each in weights) and bool(packed.scales_of(module))


def packed_modules(root: nn.Module, with_ignored: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Of a sharded model, each after the prefix of its names. An ignored weight too is nothing without its scales."""
    for path, module in root.named_modules(remove_duplicate=False):
        has_packed = any(map(packed.is_packed, packed.packed_in(module).values()))
        if has_packed or (with_ignored and _has_ignored_with_scales(module)):
            yield f"{path}.".lstrip("."), module


def param_behind(payload: torch.Tensor) -> ShardedParam | None:
    lender = payload._anyshard_view.cell.lend if isinstance(payload, GlobalTensor) else None
    return lender.param if isinstance(lender, _Lender) else None


def weights_to_pack(root: nn.Module) -> Owners:
    managed = managed_parameters(root).values()
    owners: Owners = {each: [] for each in managed if packed.will_be_packed(each)}
    for module in root.modules() if owners else ():
        for weight in packed.packed_in(module).values():
            owners.get(weight, []).append(module)
    return owners


def set_payload(weight: torch.Tensor, modules: list[nn.Module], new: torch.Tensor) -> None:
    """Under all the names that it has in the weight and in those modules."""
    old = packed.find_payload(weight)
    assert old is not None
    attributes = [each for owner in (weight, *modules) for each in packed.attributes_of(owner)]
    for each in [each for each in attributes if packed.is_alias(each.value, old.value) and each.value is not weight]:
        vars(each.owner)[each.name] = new
    if old.owner is not None:
        setattr(old.owner, old.name, new)
    elif isinstance(new, GlobalTensor):
        own_class = weight.__class__
        turn_global(weight, copy.copy(new._anyshard_view))
        weight.__class__ = _class_around(own_class)
    else:
        write_data(weight, new)


def _join_copies(weight: torch.Tensor, modules: list[nn.Module], payload: torch.Tensor) -> None:
    """Moving or copying a model parts a payload from its other names, which its library still takes for it."""
    in_states = (each for module in modules for each in packed.attributes_of(module) if each.owner is not module)
    for each in (*packed.attributes_of(weight), *in_states):
        value = each.value
        if type(value) is not torch.Tensor or value.is_meta or packed.is_alias(value, payload):
            continue
        if (value.shape, value.dtype) == (payload.shape, payload.dtype) and checksum(value) == checksum(payload):
            vars(each.owner)[each.name] = payload


def move_to(root: nn.Module, device: torch.device) -> None:
    """Runs each packed weight's own `to`, as `root.to(device)` would, since some are quantised only then.

    Its payload goes back to where it was, so that the device never has them all.
    """
    for weight, modules in weights_to_pack(root).items():
        before = packed.stored_tensor(weight)
        if (
            isinstance(before, GlobalTensor)
            or before.is_meta
            or (packed.is_wrapper(weight) and weight.device == device)
        ):
            continue
        old = read_data(before) if packed.find_payload(weight) else None
        if old is not None and old.is_contiguous():
            _join_copies(weight, modules, old)
        moved = weight.to(device)
        if moved is not weight and old is not None and not packed.is_wrapper(weight):
            if (moved.shape, moved.dtype) == (old.shape, old.dtype):
                continue  # it was a plain move. The scales follow later
            write_data(weight, read_data(moved))
        elif moved is not weight and not try_swapping(weight, moved):
            write_data(weight, moved)
        vars(weight).update(vars(moved))
        if (
            old is not None
            and packed.find_payload(weight)
            and (new := packed.stored_tensor(weight)).device != old.device
        ):
            is_same = moved is not weight and (new.shape, new.dtype) == (old.shape, old.dtype)
            set_payload(weight, modules, old if is_same else read_data(new).to(old.device))


def take_payload(weight: torch.Tensor, modules: list[nn.Module]) -> nn.Parameter:
    """As a plain parameter, which the weight lets go of. On all ranks, since an earlier wrap may have sharded it."""
    payload = packed.stored_tensor(weight)
    if isinstance(payload, GlobalTensor):
        return nn.Parameter(whole.value_of(payload, "Wrapping"), requires_grad=False)
    with as_plain_tensors():
        plain = nn.Parameter(read_data(payload), requires_grad=False)
        set_payload(weight, modules, plain.new_zeros(()).expand(plain.shape))
    return plain


def mark(sharded: ShardedState, owners: Owners) -> None:
    sharded.packed_weights = list(owners)
    for weight in owners:
        vars(weight)[PACKED] = True


def attach_payloads(sharded: ShardedState) -> None:
    """Once those are global. All packed weights get the first rank's scales."""
    topology, owners = sharded.topology, weights_to_pack(sharded.root)
    for module in dict.fromkeys(module for modules in owners.values() for module in modules):
        for scale in packed.scales_of(module).values():
            write_data(scale, read_data(scale).to(topology.device))
            topology.everyone.broadcast(scale, 0, topology.device)
    weights = managed_parameters(sharded.root)
    for param in sharded.payloads:
        weight, own = weights[param.name], weight_of(param)
        view = GlobalView(Cell(own.storage, _Lender(sharded, param)), param.shape, base=own, is_fixed=True)
        set_payload(weight, owners[weight], make(view))
