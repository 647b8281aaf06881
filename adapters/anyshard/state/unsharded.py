"""What a unit computes with in place of a global parameter. Hooks see it, and may keep it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from anyshard.state.param import ShardedParam, param_of
from anyshard.tensors import whole
from anyshard.tensors.dispatch import DESCRIBING
from anyshard.tensors.expressions import name_of
from anyshard.tensors.tensor import replaced
from anyshard.versions.subclasses import as_plain_tensors, read_data, read_grad, write_data
from anyshard.versions.transforms import is_compiling, is_traced

# The runtime asks these of a leaf whose memory is free.
_HOOKS = ("register_hook", "register_post_accumulate_grad_hook")
_OF_THE_LEAF = DESCRIBING | {"__set__", "data", "grad", *_HOOKS}


class UnshardedParameter(nn.Parameter):
    """What a unit computes with. It shares its attributes and its gradient with the global parameter."""

    _anyshard_view: Any

    @property
    def grad(self) -> torch.Tensor | None:
        return read_grad(self) if is_compiling() else self._anyshard_view.weight.gradient()  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self._anyshard_view.weight.set_gradient(gradient)

    _grad = grad  # type: ignore[assignment]

    @property
    def data(self) -> torch.Tensor:
        if is_traced():
            return torch.detach(self)
        param_of(self).expect_unseen_edits()
        return self._tracked(read_data(self))

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        write_data(self, whole.value_of(value, ".data"))

    def detach(self) -> torch.Tensor:
        return torch.detach(self) if is_traced() else self._tracked(torch.detach(self))

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        """Of an alias, which counts as a user of the memory."""
        return super().__dlpack__(*args, **kwargs) if self.requires_grad else self.data.__dlpack__(*args, **kwargs)

    def _tracked(self, alias: torch.Tensor) -> torch.Tensor:
        param_of(self).note_unsharded_aliases([alias])
        return alias

    # So that it finds what is stored under the global parameter, as in an optimizer's state.
    def __hash__(self) -> int:
        return id(self._anyshard_param.parameter)  # type: ignore[attr-defined]

    def __eq__(self, other: object) -> Any:
        return True if not is_traced() and other is param_of(self).parameter else super().__eq__(other)


class _Freed(UnshardedParameter):
    """While it has no memory, it stands for the global parameter."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward):
            leaves: list[Any] = []
            replaced((tuple(args), kwargs), leaves.append, _Freed)
            with _as_plain_leaves(leaves):
                return func(*args, **kwargs or {})
        if name_of(func) in _OF_THE_LEAF:
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        args, kwargs = replaced((tuple(args), kwargs or {}), lambda leaf: param_of(leaf).parameter, _Freed)
        return func(*args, **kwargs)

    data = property(lambda self: param_of(self).parameter.data)  # type: ignore[assignment]

    def detach(self) -> torch.Tensor:
        return param_of(self).parameter.detach()  # type: ignore[no-any-return]

    def __repr__(self) -> str:  # type: ignore[override]
        return repr(param_of(self).parameter)


@contextlib.contextmanager
def _as_plain_leaves(leaves: list[Any]) -> Iterator[None]:
    for leaf in leaves:
        leaf.__class__ = UnshardedParameter
    try:
        yield
    finally:
        for leaf in leaves:
            leaf.__class__ = param_of(leaf).unsharded_class if param_of(leaf).is_in_use else _Freed


def before_free(params: Iterable[ShardedParam]) -> None:
    for param in params:
        param.unsharded.__class__, param.is_in_use = _Freed, False
        param.lent = []


def after_gather(params: Iterable[ShardedParam]) -> None:
    for param in params:
        param.unsharded.__class__, param.is_in_use = param.unsharded_class, True
