"""The arguments of torch's `DistributedDataParallel`. Most are about its forward or its buckets, and need no option."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from anyshard.errors import ShardingError

# They change when gradients are averaged, and no value.
_DELAYS = ("delay_all_reduce_named_params", "param_to_hook_all_reduce")


def options_for(arguments: Mapping[str, Any]) -> dict[str, Any]:
    if arguments.get("mixed_precision") is not None:
        raise ShardingError(
            "DistributedDataParallel's mixed_precision has no equivalent here. Pass param_dtype, reduce_dtype and "
            "buffer_dtype, or use autocast."
        )
    return {
        "broadcast_buffers": False,  # torch's own forward does that
        "find_unused_parameters": bool(arguments.get("find_unused_parameters") or arguments.get("static_graph")),
    }


def without_delays(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if name not in _DELAYS}
