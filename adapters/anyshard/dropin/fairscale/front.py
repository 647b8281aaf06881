"""The modules that fairscale puts around a user's, which here add no part to any name."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from anyshard.errors import ShardingError
from anyshard.front import Front

#: Set on the parameters of a wrap with `flatten_parameters`.
IS_FLAT = "_anyshard_is_flat"


class FairscaleFront(Front):
    """It shows in `modules()`, and can be indexed like the container that it wraps."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._stand_in_front_of(module)

    @property
    def _plain(self) -> nn.Module:
        return self._behind._plain if isinstance(self._behind, FairscaleFront) else self._behind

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

    def __getitem__(self, key: Any) -> Any:
        return self._plain[key]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self._plain)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return True


class FlattenParamsWrapper(FairscaleFront):
    """What `FullyShardedDataParallel.module` is. As in fairscale, its own `module` is the user's."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        raise _refuse_flattening("FlattenParamsWrapper")

    @classmethod
    def _around(cls, module: nn.Module) -> FlattenParamsWrapper:
        front = cls.__new__(cls)
        FairscaleFront.__init__(front, module)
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
    fronts = [
        (parent._modules, name, child)
        for parent in root.modules()
        if not isinstance(parent, FairscaleFront)
        for name, child in parent._modules.items()
        if isinstance(child, FairscaleFront)
    ]
    for children, name, front in fronts:
        children[name] = front._plain
    try:
        yield
    finally:
        for children, name, front in fronts:
            children[name] = front
