"""Parameters whose move to a GPU waits, so that a model which does not fit one can still be wrapped.

Such a parameter is on the GPU by all that it says of itself, but has no memory there. Its values are on the host until
sharding takes them, or until any function needs them and it moves for real. Code that gets past both is an error.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from anyshard.patching import Function
from anyshard.plan.ignored import managed_parameters
from anyshard.tensors.dispatch import DESCRIBING
from anyshard.tensors.expressions import name_of
from anyshard.tensors.tensor import Args, GlobalTensor, Kwargs, tensors_in
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.storages import count_users, is_borrowed, storage_id
from anyshard.versions.subclasses import (
    as_plain_tensors,
    hollow,
    outside_modes,
    outside_transforms,
    read_data,
    refuse_memory,
    write_data,
)

_HOST = "_anyshard_on_host"
_NO_MEMORY = (
    "anyshard: this parameter's move to the GPU waits until its model is wrapped, and it was taken in a way that "
    "cannot move it, such as torch.tensor(p), x.data = p or a native extension. Use p.detach() there, which moves it."
)
_NEED_NO_VALUES = DESCRIBING | {"grad", "__set__", "__hash__", "register_hook", "register_post_accumulate_grad_hook"}
_CONVERSIONS = frozenset(("to", "cuda", "cpu", "half", "bfloat16", "float", "double"))


@dataclasses.dataclass
class _Values:
    """Tensors that would share memory share these, also once one of them has moved."""

    tensor: torch.Tensor


class _WaitsToMove(torch.Tensor):
    _plain_class: type = torch.Tensor

    @classmethod
    def __torch_function__(cls, func: Function, types: object, args: Args = (), kwargs: Kwargs | None = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if name in _NEED_NO_VALUES:
            with as_plain_tensors():
                return func(*args, **kwargs)
        first = args[0] if args else None
        if isinstance(first, _WaitsToMove) and not (torch.is_grad_enabled() and first.requires_grad):
            if name in _CONVERSIONS and len(tensors_in(args, kwargs)) == 1:
                return first._converted(func, args[1:], kwargs)
            if name == "copy_" and len(args) == 2 and type(args[1]) in (torch.Tensor, nn.Parameter):  # as in loading
                vars(first)[_HOST].tensor.copy_(args[1])
                return first
        for tensor in tensors_in(args, kwargs):
            if isinstance(tensor, _WaitsToMove):
                tensor._become_plain(tensor.device)
        return func(*args, **kwargs)

    def _converted(self, function: Function, args: Args, kwargs: Kwargs) -> torch.Tensor:
        """A cast gives the same values on the host."""
        host, blank = vars(self)[_HOST].tensor, torch.empty([0] * self.dim(), dtype=self.dtype, device=self.device)
        result = function(blank, *args, **kwargs)
        layout = kwargs.get("memory_format", torch.preserve_format)
        if result.device.type == "cuda":
            converted = host.to(dtype=result.dtype, memory_format=layout, copy=kwargs.get("copy", False))
            if converted is host and result.device == self.device:
                return self
            return _defer(torch.empty(0), _Values(converted.clone() if converted is host else converted), result.device)
        return host.to(result.device, result.dtype, copy=True, memory_format=layout)  # type: ignore[no-any-return]

    @outside_modes
    def _become_plain(self, device: torch.device) -> None:
        values = vars(self)[_HOST]
        with outside_transforms(), outside_autograd():
            values.tensor = values.tensor.to(device)
            self._take(values.tensor)

    def _take(self, data: torch.Tensor) -> None:
        self.__class__ = self._plain_class
        del vars(self)[_HOST]
        write_data(self, data)

    @property
    def data(self) -> torch.Tensor:
        self._become_plain(self.device)
        return self.data

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if value is self:
            return
        if type(value) is _WaitsToMove:  # the result of a conversion
            self.__class__ = self._plain_class
            _defer(self, vars(value)[_HOST], value.device)
            return
        if isinstance(value, _WaitsToMove):
            value._become_plain(value.device)
        self._take(torch.empty(0, dtype=value.dtype, device=value.device))
        self.data = value

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        """As for an average of the model."""
        plain = nn.Parameter(torch.empty(0)) if isinstance(self, nn.Parameter) else torch.empty(0)
        vars(plain).update(copy.deepcopy({name: each for name, each in vars(self).items() if name != _HOST}, memo))
        values = _Values(vars(self)[_HOST].tensor.clone())
        return _defer(plain.requires_grad_(False), values, self.device).requires_grad_(self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        self._become_plain(self.device)
        return self.__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        self._become_plain(self.device)
        return repr(self)


class _DeferredParameter(_WaitsToMove, nn.Parameter):  # type: ignore[misc]
    _plain_class = nn.Parameter


def _defer(tensor: torch.Tensor, values: _Values, device: torch.device) -> torch.Tensor:
    host = values.tensor
    with as_plain_tensors():
        blank = hollow(GlobalTensor, host.shape, host.stride(), host.dtype, device)
        refuse_memory(blank, _NO_MEMORY)
        write_data(tensor, blank)
    vars(tensor)[_HOST] = values
    tensor.__class__ = _DeferredParameter if isinstance(tensor, nn.Parameter) else _WaitsToMove
    return tensor


def can_defer(parameter: torch.Tensor) -> bool:
    is_plain = type(parameter) is nn.Parameter and parameter.layout == torch.strided
    return is_plain and parameter.device.type == "cpu" and parameter.grad is None


def defer(parameter: torch.Tensor, device: torch.device) -> None:
    host = read_data(parameter)
    _defer(parameter, _Values(host), device)
    # A move ends all sharing of memory, as with a state dict from before it. It also closes gaps between elements.
    is_dense = torch.empty_like(host, device="meta").stride() == host.stride()
    if not is_dense or count_users(storage_id(host)) > _users_when_alone() or is_borrowed(host):
        parameter.__class__ = nn.Parameter
        _defer(parameter, _Values(host.clone()), device)


def _users_when_alone() -> int:
    tensor = torch.zeros(1, device="cpu")
    return count_users(storage_id(tensor))


@contextlib.contextmanager
def on_the_host(root: object) -> Iterator[torch.device | None]:
    """For sharding. Gives the device that the parameters were meant for, and defers again those that are left."""
    managed = managed_parameters(root).values() if isinstance(root, nn.Module) else ()
    devices = {each: each.device for each in managed if isinstance(each, _WaitsToMove)}
    for parameter in devices:
        parameter._become_plain(torch.device("cpu"))
    try:
        yield next(iter(devices.values()), None)
    finally:
        for parameter, device in devices.items():
            if can_defer(parameter):
                defer(parameter, device)
