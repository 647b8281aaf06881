"""On a CPU with AVX512-BF16, a 4-bit layer repacks its weight to evaluate. A sharded weight cannot change its shape."""

from __future__ import annotations

import functools

from anyshard.state import LISTENERS, ShardedState, packed_modules

_REPACKS = "support_avx512bf16_for_cpu"


def _stop_repacking(sharded: ShardedState) -> None:
    for _, module in packed_modules(sharded.root) if sharded.packed_weights else ():
        if _REPACKS in vars(module):
            vars(module)[_REPACKS] = False


@functools.cache
def keep_packed_layouts() -> None:
    LISTENERS.append(_stop_repacking)
