"""torch's own wrappers and their helpers, which would take a sharded model's parameters for whole ones."""

from __future__ import annotations

import functools
from typing import Any

from torch import nn

from anyshard.errors import ShardingError
from anyshard.patching import Function, Patches
from anyshard.state import find_param, parameters_of
from anyshard.tensors.doors import make_copies_plain


def _start_ddp(stock: Function, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    make_copies_plain(module)
    left_alone = getattr(module, "_ddp_params_and_buffers_to_ignore", ())
    for name, parameter in parameters_of(module).items():
        if find_param(parameter) is not None and name not in left_alone:
            raise ShardingError(
                f"{name!r} is sharded, and its gradient averaged already. Drop DistributedDataParallel."
            )
    stock(wrapper, module, *args, **kwargs)


@functools.cache
def guard_other_wrappers() -> None:
    Patches().wrap(nn.parallel.DistributedDataParallel, "__init__", _start_ddp)
