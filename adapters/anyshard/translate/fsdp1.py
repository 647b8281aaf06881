"""The arguments of torch's `FullyShardedDataParallel`."""

from __future__ import annotations

from typing import Any

from torch.nn.modules.batchnorm import _BatchNorm

from anyshard.errors import ShardingError
from anyshard.translate.meshes import options_for_groups, options_for_mesh

_STRATEGIES = {"FULL_SHARD": "full", "SHARD_GRAD_OP": "grad_op", "NO_SHARD": "none", "HYBRID_SHARD": "hybrid"}
STRATEGY_NAMES = {ours: theirs for theirs, ours in _STRATEGIES.items()}
_PREFETCH = {"BACKWARD_PRE": "pre", "BACKWARD_POST": "post"}
_REFUSED = {
    **dict.fromkeys(
        ("ignored_modules", "ignored_states", "ignored_parameters"),
        "FSDP1 does not average their gradients. Pass their names as ignore, or as exclude, which averages.",
    ),
    "param_init_fn": "Pass init, whose function only sets values: memory is allocated for it.",
}


def options_for(
    *,
    sharding_strategy: Any = None,
    auto_wrap_policy: Any = None,
    mixed_precision: Any = None,
    cpu_offload: Any = None,
    backward_prefetch: Any = "BACKWARD_PRE",
    device_id: Any = None,
    device_mesh: Any = None,
    # What these three switch on is always so.
    sync_module_states: bool = False,
    use_orig_params: bool = False,
    forward_prefetch: bool = False,
    **others: Any,
) -> dict[str, Any]:
    for name, repair in _REFUSED.items():
        if others.pop(name, None):
            raise ShardingError(f"FSDP1's {name} has no equivalent here. {repair}")
    strategy = _spelled("sharding_strategy", sharding_strategy or "FULL_SHARD", _STRATEGIES)
    is_pair = isinstance(others.get("process_group"), tuple)
    placement = options_for_groups(*others.pop("process_group")) if is_pair else options_for_mesh(device_mesh)
    if placement.get("strategy", strategy) != strategy:
        raise ShardingError(
            "A device_mesh with two axes, or a pair of process groups, needs sharding_strategy=HYBRID_SHARD. Pass "
            "that, or one axis."
        )
    return {
        "units": auto_wrap_policy or ([] if "min_params" not in others else None),
        "strategy": strategy,
        "broadcast_buffers": False,
        "offload": bool(getattr(cpu_offload, "offload_params", cpu_offload)),
        "prefetch": backward_prefetch and _spelled("backward_prefetch", backward_prefetch, _PREFETCH),
        "device": f"cuda:{device_id}" if isinstance(device_id, int) else device_id,
        **placement,
        **({} if mixed_precision is None else _precision(mixed_precision)),
        **others,
    }


def _spelled(argument: str, value: Any, known: dict[str, str]) -> str:
    name = str(getattr(value, "name", value)).upper()
    if name not in known:
        raise ShardingError(f"FSDP1's {argument}={name} has no equivalent here. Pass one of {', '.join(known)}.")
    return known[name]


def _precision(policy: Any) -> dict[str, Any]:
    if not hasattr(policy, "buffer_dtype"):
        raise ShardingError(f"mixed_precision={policy!r} is not valid: it must be FSDP1's MixedPrecision.")
    if policy.keep_low_precision_grads:
        raise ShardingError("keep_low_precision_grads has no equivalent here: gradients match their weights. Drop it.")
    if set(getattr(policy, "_module_classes_to_ignore", [_BatchNorm])) != {_BatchNorm}:
        raise ShardingError("_module_classes_to_ignore has no equivalent here: batch norms keep their dtype. Drop it.")
    casts_root = getattr(policy, "cast_root_forward_inputs", True)
    return {
        "param_dtype": policy.param_dtype,
        "reduce_dtype": policy.reduce_dtype or policy.param_dtype,
        "buffer_dtype": policy.buffer_dtype,
        "cast_inputs": "all" if getattr(policy, "cast_forward_inputs", False) else "root" if casts_root else "none",
    }
