"""Parameters that have outlived their use: those from the meta device, assigned ones, and those of `gathered()`."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from torch import nn

from anyshard.errors import ShardingError
from anyshard.versions.subclasses import is_dtensor, set_class


class _Retired(nn.Parameter):
    """An optimizer that holds it would train nothing, and finds out when it asks for the gradient."""

    _anyshard_param: Any

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        raise ShardingError(
            f"This optimizer, or other code, holds a copy of {self._anyshard_param.name!r} from before wrapping or "
            "from gathered(). It gets no gradient, and would train nothing. Call model.adopt(optimizer), or build it "
            "from model.parameters()."
        )


def retire(parameter: nn.Parameter) -> None:
    set_class(parameter, _retired_as(type(parameter)) if is_dtensor(parameter) else _Retired)  # type: ignore[arg-type]


@functools.cache
def _retired_as(cls: type) -> type:
    return type(_Retired.__name__, (cls, _Retired), {"__slots__": ()})
