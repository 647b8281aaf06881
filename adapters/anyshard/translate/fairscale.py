"""The arguments of fairscale's `FullyShardedDataParallel`."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from anyshard.errors import ShardingError

#: In the order of fairscale's signature.
DEFAULTS: dict[str, Any] = {
    "process_group": None,
    "process_group_reduce_scatter": None,
    "reshard_after_forward": True,
    "disable_reshard_on_root": True,
    "mixed_precision": False,
    "fp32_reduce_scatter": False,
    "flatten_parameters": True,
    "move_params_to_cpu": False,
    "compute_dtype": None,
    "buffer_dtype": None,
    "move_grads_to_cpu": None,
    "bucket_cap_mb": 25,
    "compute_device": None,
    "no_broadcast_optim_state": False,
    "state_dict_device": None,
    "clear_autocast_cache": False,
    "force_input_to_fp32": False,
    "verbose": False,
    "cpu_offload": False,
    "state_dict_on_rank_0_only": False,
    "gradient_predivide_factor": None,
    "allow_reset_parameters": False,
}
#: No option of `ShardConfig` means these, so only the drop-in class takes them.
WRAPPER_ONLY = {
    "state_dict_on_rank_0_only": "Call state_dict(rank0_only=True).",
    "clear_autocast_cache": "Call torch.clear_autocast_cache() yourself.",
    "gradient_predivide_factor": "Gradients are averaged either way. Against overflow, pass fp32_reduce_scatter=True.",
}
_REFUSED = {
    "no_broadcast_optim_state": "It is for parameters that differ between ranks. Keep those outside the model.",
    "force_input_to_fp32": "All units share one precision. Call .float() on the inputs in that module's forward.",
}


def options_for(arguments: dict[str, Any]) -> dict[str, Any]:
    old = DEFAULTS | arguments
    for name, repair in (_REFUSED | WRAPPER_ONLY).items():
        if old[name]:
            raise ShardingError(f"fairscale's {name}={old[name]!r} has no equivalent here. {repair}")
    is_mixed, offload = bool(old["mixed_precision"]), bool(old["move_params_to_cpu"] or old["cpu_offload"])
    if old["fp32_reduce_scatter"] and not is_mixed:
        raise ShardingError("fp32_reduce_scatter means nothing without mixed precision. Pass mixed_precision=True.")
    if old["move_grads_to_cpu"] is not None and bool(old["move_grads_to_cpu"]) != offload:
        raise ShardingError(
            f"move_grads_to_cpu={old['move_grads_to_cpu']} with move_params_to_cpu={offload} would put gradients on "
            "another device than their parameters. Give both the same value."
        )
    compute_dtype = old["compute_dtype"] or (torch.float16 if is_mixed else torch.float32)
    low_dtype = None if compute_dtype == torch.float32 else compute_dtype
    return {
        "units": [] if "min_params" not in arguments else None,
        "strategy": "full" if old["reshard_after_forward"] else "grad_op",
        "reshard_root": bool(old["reshard_after_forward"] and not old["disable_reshard_on_root"]),
        "param_dtype": low_dtype,
        "reduce_dtype": None if old["fp32_reduce_scatter"] else low_dtype,
        "buffer_dtype": old["buffer_dtype"] or low_dtype,
        "cast_inputs": "root" if is_mixed else "none",
        "offload": offload,
        "broadcast_buffers": False,
        "device": old["compute_device"],
        "process_group": _real_group(old["process_group"]),
        **{name: value for name, value in arguments.items() if name not in DEFAULTS},
    }


def _real_group(group: Any) -> Any:
    """In a single process, fairscale also takes any object with `rank()` and `size()`."""
    if isinstance(group, dist.ProcessGroup) or not callable(getattr(group, "size", None)):
        return group
    ranks = dist.get_world_size() if dist.is_initialized() else 1
    if (group.size(), ranks) != (1, 1):
        raise ShardingError(
            f"process_group is a {type(group).__name__} of size {group.size()} in a job of {ranks} rank(s). Such a "
            "stand-in works only in a single process. Pass a real process group."
        )
    return None
