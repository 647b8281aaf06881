"""A module that stands in front of another, and adds no part to any name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable, NoReturn, TypeVar

import torch
from torch import nn

from anyshard.errors import ShardingError

_Self = TypeVar("_Self", bound="Front")

#: Set on the parameters of a wrap with `flatten_parameters`.
IS_FLAT = "_anyshard_is_flat"
# Read from the module behind, so that code that walks the tree finds everything at its plain path.
_SHARED = (
    *("training", "_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"),
    *("_state_dict_hooks", "_state_dict_pre_hooks", "_load_state_dict_pre_hooks", "_load_state_dict_post_hooks"),
)


class Front(nn.Module):
    _behind: nn.Module

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        for name in _SHARED:
            vars(self).pop(name, None)
        vars(self)["_behind"] = module

    @property
    def _plain(self) -> nn.Module:
        return self._behind._plain if isinstance(self._behind, Front) else self._behind

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._behind(*args, **kwargs)

    def named_modules(  # type: ignore[override]
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        """Both, under one name: code looks for wrappers and for the classes that they wrap."""
        memo = set() if memo is None else memo
        if self not in memo:
            if remove_duplicate:
                memo.add(self)
            yield prefix, self
            yield from self._behind.named_modules(memo, prefix, remove_duplicate)

    def train(self: _Self, mode: bool = True) -> _Self:
        self._behind.train(mode)
        return self

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._behind.state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._behind._load_from_state_dict(*args, **kwargs)

    def _apply(self: _Self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> _Self:
        self._behind._apply(fn)
        return self

    def __getattr__(self, name: str) -> Any:
        if "_behind" not in vars(self) or name.startswith("__"):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self._behind, name)

    def __setattr__(self, name: str, value: Any) -> None:
        is_member = isinstance(value, (nn.Parameter, nn.Module)) or name in _SHARED
        if "_behind" in vars(self) and (is_member or name in self._buffers):
            setattr(self._behind, name, value)
        else:
            object.__setattr__(self, name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def __getitem__(self, key: Any) -> Any:
        return self._plain[key]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self._plain)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True


class FlattenParamsWrapper(Front):
    """What `FullyShardedDataParallel.module` is. As in fairscale, its own `module` is the user's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise _refuse_flattening("FlattenParamsWrapper")

    @classmethod
    def _around(cls, module: nn.Module) -> FlattenParamsWrapper:
        front = cls.__new__(cls)
        Front.__init__(front, module)
        return front

    @property
    def module(self) -> nn.Module:
        return self._behind


class _WouldBeFlat(type(nn.Parameter)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, nn.Parameter) and bool(vars(instance).get(IS_FLAT))


class FlatParameter(nn.Parameter, metaclass=_WouldBeFlat):
    """For `isinstance`, which is true of the parameters that fairscale would have merged into one."""

    def __new__(cls, *args: Any, **kwargs: Any) -> NoReturn:
        raise _refuse_flattening("FlatParameter")


def _refuse_flattening(name: str) -> ShardingError:
    return ShardingError(
        f"{name} serves only isinstance checks here, since parameters are never merged. Use the module as it is."
    )


@contextlib.contextmanager
def without_fronts(root: nn.Module) -> Iterator[None]:
    """For the length of the block, `root` is the plain model."""
    parents = [module for module in root.modules() if not isinstance(module, Front)]
    fronts = [
        (p._modules, name, child) for p in parents for name, child in p._modules.items() if isinstance(child, Front)
    ]
    for children, name, front in fronts:
        children[name] = front._plain
    try:
        yield
    finally:
        for children, name, front in fronts:
            children[name] = front
