"""The user's `Parameter` objects, as plain tensors over this rank's shards."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.state import ShardedParam, state_of_param, weight_of
from anyshard.versions.autograd import can_have_gradient
from anyshard.versions.one_thread import is_accumulating
from anyshard.versions.optim import allow_foreach
from anyshard.versions.subclasses import read_data, read_grad, write_data

#: Where torch's `_apply_optimizer_in_backward` puts a parameter's optimizers.
IN_BACKWARD = "_in_backward_optimizers"


class LocalParameter(nn.Parameter):
    """A range of the flattened parameter, shaped (n, 1, ...) so that `ndim` survives."""

    _anyshard_param: ShardedParam

    @property
    def grad(self) -> torch.Tensor | None:
        self._anyshard_param.owner.scheduler.before_piece_gradient()  # type: ignore[attr-defined]
        return read_grad(self)  # type: ignore[no-any-return]

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self._anyshard_param.owner.scheduler.before_piece_gradient()  # type: ignore[attr-defined]
        weight_of(self._anyshard_param).write_gradient(gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> torch.Tensor:
        return self._before_write().track_alias(read_data(self))

    @data.setter
    def data(self, data: torch.Tensor) -> None:
        self._before_write().assign(data)

    def detach(self) -> torch.Tensor:
        return self._before_write().track_alias(super().detach())

    def _before_write(self) -> ShardedParam:
        param = self._anyshard_param
        state_of_param(param).scheduler.before_direct_write(param)
        return param

    def register_hook(self, hook: Any) -> NoReturn:
        raise refuse_hook(self._anyshard_param.name)

    register_post_accumulate_grad_hook = register_hook

    def __setattr__(self, name: str, value: Any) -> None:
        if name == IN_BACKWARD:
            raise refuse_step_in_backward(self._anyshard_param.name)
        super().__setattr__(name, value)

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ShardingError(
            f"{self._anyshard_param.name!r} is one rank's piece, so its model cannot be copied or pickled. Copy the "
            "module before wrapping it, or drop parameters='local'. To store weights, use save() or state_dict()."
        )

    __deepcopy__ = __reduce_ex__


def make_piece(param: ShardedParam) -> None:
    """The user's object becomes the piece, and a new one is to become the global parameter. They share attributes."""
    allow_foreach(LocalParameter)
    piece = param.shown
    param.parameter = nn.Parameter(read_data(piece), piece.requires_grad)
    param.parameter.__dict__ = vars(piece)
    if param.is_split:
        write_data(piece, param.shard.view(len(param.shard), *[1] * (len(param.shape) - 1)).data)
    if can_have_gradient(piece):  # a frozen one may train later
        piece.requires_grad_().register_hook(functools.partial(_on_gradient, param))  # type: ignore[no-untyped-call]
        piece.requires_grad_(param.trainable)
    piece.__class__ = LocalParameter
    param.replace_local(piece)


def _on_gradient(param: ShardedParam, gradient: torch.Tensor | None) -> torch.Tensor | None:
    """A loss used the piece itself, as CLIP does with its temperature. That is right only if it is whole."""
    if gradient is None or not is_accumulating():
        return None
    if param.is_split:
        raise ShardingError(
            f"The loss used {param.name!r} from parameters(), or outside the model's methods, where it is only this "
            "rank's piece. Use it as an attribute within a method of the model (name a child's method in the methods "
            "option), list it in exclude, or drop parameters='local'."
        )
    return state_of_param(param).scheduler.divert_gradient(param, gradient)


def piece_of(tensor: object) -> ShardedParam | None:
    return tensor._anyshard_param if type(tensor) is LocalParameter else None


def split_piece(tensor: object) -> ShardedParam | None:
    """None unless it is this rank's piece of a parameter that is split."""
    param = piece_of(tensor)
    return param if param is not None and param.is_split else None


def refuse_hook(name: str) -> ShardingError:
    return ShardingError(
        f"A gradient hook on {name!r} would never see its gradient, which is sharded. Hook an activation, edit "
        "the pieces' .grad after backward, or drop parameters='local'."
    )


def refuse_step_in_backward(name: str) -> ShardingError:
    return ShardingError(
        f"_apply_optimizer_in_backward would never step {name!r}, whose gradient is sharded. Call optimizer.step() "
        "after backward."
    )
