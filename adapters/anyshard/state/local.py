"""Local parameters: plain tensors over this rank's shard, which the docs call pieces."""

from __future__ import annotations

from types import FrameType
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from anyshard import guesses
from anyshard.errors import ShardingError
from anyshard.versions.optim import allow_foreach
from anyshard.versions.subclasses import read_data


class _Behind(Protocol):
    name: str
    is_split: bool

    def gradient_for(self, reader: FrameType) -> torch.Tensor | None: ...

    def set_gradient(self, gradient: torch.Tensor | None) -> None: ...

    def track_alias(self, alias: torch.Tensor) -> torch.Tensor: ...

    def assign(self, data: torch.Tensor) -> None: ...


class LocalParameter(nn.Parameter):
    """A range of the flattened parameter, shaped (n, 1, ...) so that `ndim` survives."""

    _anyshard_param: _Behind

    @property
    def grad(self) -> torch.Tensor | None:
        return self._anyshard_param.gradient_for(guesses.caller())

    @grad.setter
    def grad(self, gradient: torch.Tensor | None) -> None:
        self._anyshard_param.set_gradient(gradient)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> torch.Tensor:
        return self._anyshard_param.track_alias(read_data(self))

    @data.setter
    def data(self, data: torch.Tensor) -> None:
        self._anyshard_param.assign(data)

    def detach(self) -> torch.Tensor:
        return self._anyshard_param.track_alias(super().detach())

    def register_hook(self, hook: Any) -> NoReturn:
        raise refuse_hook(self._anyshard_param.name)

    register_post_accumulate_grad_hook = register_hook

    def __reduce_ex__(self, protocol: Any) -> NoReturn:
        raise ShardingError(
            f"{self._anyshard_param.name!r} belongs to a sharded model, which cannot be copied or pickled. Copy the "
            "module before wrapping it, or wrap it with anyshard.shard(); to store weights use save() or state_dict()."
        )

    __deepcopy__ = __reduce_ex__


class _Retired(nn.Parameter):
    """A whole or meta-device parameter that has outlived its use. An optimizer that holds it would train nothing."""

    _anyshard_param: _Behind

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise ShardingError(
            f"This optimizer, or other code, holds a copy of {self._anyshard_param.name!r} from before wrapping, from "
            "gathered() or from inside a method. It gets no gradient, and would train nothing. Call "
            "model.adopt(optimizer), or build it from model.parameters()."
        )


def retire(parameter: nn.Parameter) -> None:
    parameter.__class__ = _Retired


allow_foreach(LocalParameter)


def refuse_hook(name: str) -> ShardingError:
    return ShardingError(
        f"A gradient hook on {name!r} would never see its gradient, which is sharded. Hook an activation, edit "
        "the pieces' .grad after backward, or register the hook after anyshard.shard(module)."
    )
