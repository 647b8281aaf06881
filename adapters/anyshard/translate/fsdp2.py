"""The arguments of torch's `fully_shard`."""

from __future__ import annotations

from typing import Any

from anyshard.errors import ShardingError
from anyshard.translate.meshes import options_for_mesh
from anyshard.versions.release import FSDP2_REDUCES_IN_PARAM_DTYPE

_REFUSED = {
    "shard_placement_fn": "A rank holds one range of each flattened parameter. Drop it.",
    "ignored_params": "FSDP2 does not average their gradients. Pass their names as ignore, or as exclude, which does.",
    "dp_mesh_dims": "Pass the data-parallel axis as mesh, as in mesh['dp'].",
    "output_dtype": "Cast the result in the module's forward.",
    "param_dtype_override_fn": "All units share one precision. Cast in the module's forward.",
}


def options_for(
    *,
    mesh: Any = None,
    reshard_after_forward: bool | None = None,
    mp_policy: Any = None,
    offload_policy: Any = None,
    **others: Any,
) -> dict[str, Any]:
    for name, repair in _REFUSED.items():
        if others.pop(name, None) or getattr(mp_policy, name, None):
            raise ShardingError(f"FSDP2's {name} has no equivalent here. {repair}")
    if mp_policy is not None and not hasattr(mp_policy, "output_dtype"):
        raise ShardingError(f"mp_policy={mp_policy!r} is not valid: it must be FSDP2's MixedPrecisionPolicy.")
    if not isinstance(reshard_after_forward, (bool, type(None))):
        raise ShardingError(f"reshard_after_forward={reshard_after_forward!r} has no equivalent here. Pass a bool.")
    placement = options_for_mesh(mesh)
    if reshard_after_forward is False and "strategy" in placement:
        raise ShardingError("A mesh with two axes always frees weights after forward. Drop reshard_after_forward.")
    param_dtype = getattr(mp_policy, "param_dtype", None)
    usual_reduce_dtype = param_dtype if FSDP2_REDUCES_IN_PARAM_DTYPE else None
    return {
        "strategy": "grad_op" if reshard_after_forward is False else "full",
        "reshard_root": reshard_after_forward is True,
        "param_dtype": param_dtype,
        "reduce_dtype": getattr(mp_policy, "reduce_dtype", None) or usual_reduce_dtype,
        "cast_inputs": "all" if getattr(mp_policy, "cast_forward_inputs", True) else "none",
        "offload": hasattr(offload_policy, "pin_memory"),
        "broadcast_buffers": False,
        **placement,
        **others,
    }
