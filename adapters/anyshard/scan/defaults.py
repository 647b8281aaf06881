"""Defaults that change the numbers when code moves to another backend."""

from __future__ import annotations

import functools
from typing import NamedTuple


class Default(NamedTuple):
    backend: str
    #: What is called. An empty name is a dict of arguments.
    callees: tuple[str, ...]
    #: The argument that makes the default matter.
    given: str
    left_out: str
    effect: str
    ours: str


_WRAPS = ("FullyShardedDataParallel", "enable_wrap", "wrap", "auto_wrap", "")
_LOW_REDUCTION = "gradients are reduced in the low precision"
_OUR_REDUCTION = "ShardedModel reduces in fp32 unless reduce_dtype is given"

_fairscale = functools.partial(Default, "fairscale", _WRAPS, "mixed_precision")
_fsdp1 = functools.partial(Default, "fsdp1", ("MixedPrecision",), "param_dtype")
_fsdp2 = functools.partial(Default, "fsdp2", ("MixedPrecisionPolicy",), "param_dtype")

DEFAULTS = [
    _fairscale(
        left_out="compute_dtype",
        effect="mixed_precision means fp16, where torch's backends take a dtype",
        ours='the drop-in keeps that; with ShardedModel it is param_dtype="fp16"',
    ),
    _fairscale(
        left_out="buffer_dtype",
        effect="buffers are cast to the low precision, which torch's backends do not do",
        ours="the drop-in keeps that, except for batch norms; ShardedModel needs buffer_dtype",
    ),
    _fairscale(left_out="fp32_reduce_scatter", effect=_LOW_REDUCTION, ours=f"the drop-in keeps that; {_OUR_REDUCTION}"),
    _fsdp1(left_out="reduce_dtype", effect=_LOW_REDUCTION, ours=_OUR_REDUCTION),
    _fsdp1(
        left_out="cast_forward_inputs",
        effect="only the root casts its inputs, where FSDP2 casts them at every unit",
        ours='cast_inputs="root", the default',
    ),
    _fsdp2(left_out="reduce_dtype", effect=_LOW_REDUCTION, ours=_OUR_REDUCTION),
    _fsdp2(
        left_out="cast_forward_inputs",
        effect="every unit casts its inputs, where fairscale and FSDP1 cast only the root's",
        ours='cast_inputs="all"; the default is "root"',
    ),
]
