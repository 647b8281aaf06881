"""Parameters that have outlived their use: those from the meta device, `DTensor`s, and the copies of `gathered()`."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

from torch import nn

from anyshard.errors import ShardingError
from anyshard.state.uninitialised import mark_uninitialised
from anyshard.versions.subclasses import is_dtensor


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


def retire(parameter: Any) -> None:
    if is_dtensor(parameter):
        local = parameter._local_tensor
        parameter._local_tensor = mark_uninitialised(local.new_empty(())).expand(local.shape)
        parameter.__class__ = _with_slots_of(type(parameter))  # type: ignore[arg-type]
    else:
        parameter.__class__ = _Retired


@functools.cache
def _with_slots_of(cls: type) -> type:
    return type(_Retired.__name__, (cls, _Retired), {"__slots__": ()})
