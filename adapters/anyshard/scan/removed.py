"""Names that later releases dropped, from a comparison of the released sources of torch 1.13 to 2.6 and 2.13."""

from __future__ import annotations

_WRAPPER = "fsdp.fully_sharded_data_parallel"

#: Modules and names below `torch.distributed`, by the first release that lacks them.
PATHS = {
    "2.0": [
        *("fsdp.flatten_params_wrapper", "fsdp.utils", "fsdp._symbolic_trace", "fsdp.wrap.ParamExecOrderWrapPolicy"),
        *(f"{_WRAPPER}.{name}" for name in ("TrainingState_", "FlattenParamsWrapper", "FPW_MODULE", "HandleConfig")),
        *(f"{_WRAPPER}.{name}" for name in ("clean_tensor_name", "_calc_grad_norm", "_or_policy", "_recursive_wrap")),
        *(f"{_WRAPPER}.{name}" for name in ("_get_param_to_unflat_param_names", "_free_storage", "_apply_to_tensors")),
    ],
    "2.1": [
        *("fsdp._utils", "fsdp.wrap._FSDPPolicy", "fsdp.wrap._wrap_batchnorm_individually", f"{_WRAPPER}.p_assert"),
        *("fsdp._common_utils._module_handles", "fsdp._runtime_utils._clear_grads_if_needed"),
        *(f"fsdp._runtime_utils.{name}" for name in ("_prefetch_handles", "_register_post_backward_hooks")),
    ],
    "2.2": ["fsdp.flat_param", "fsdp._runtime_utils._validate_and_get_hybrid_shard_state"],
    "2.4": ["_composable.fsdp.FSDP", f"{_WRAPPER}._unshard_params_recurse"],
    "2.6": [
        "_composable.fully_shard",
        *(f"_composable.fsdp._fsdp_{name}" for name in ("api", "collectives", "common", "init")),
        *(f"_composable.fsdp._fsdp_{name}" for name in ("param", "param_group", "state")),
        *(f"_composable.fsdp.fully_shard.{name}" for name in ("FSDPState", "FSDPParamGroup", "_get_module_fsdp_state")),
    ],
}
#: Attributes of FSDP1's wrapper and its flat parameters.
ATTRIBUTES = {
    **dict.fromkeys(("_fpw_module", "_summon_full_params", "_full_param_ctx", "_post_backward_hook"), "2.0"),
    **dict.fromkeys(("params_with_grad", "_prefixed_param_names", "_register_post_backward_hooks"), "2.0"),
    **dict.fromkeys(("_handles", "_streams", "_handles_prefetched", "_fully_sharded_module_to_handles"), "2.1"),
    **dict.fromkeys(("_communication_hook", "_communication_hook_state"), "2.1"),
}

_FATES = {
    **{f"torch.distributed.{path}": f"is gone from torch {first}" for first, paths in PATHS.items() for path in paths},
    "torch.distributed.fsdp._runtime_utils._reshard": "takes one handle from torch 2.1, and no longer a list",
    "fairscale.utils": "is gone in fairscale 0.4.13",
}


def fate_of(path: str) -> str | None:
    """A sentence, if `path` or a module that it is in has gone or changed."""
    while path and path not in _FATES:
        path = path.rpartition(".")[0]
    return f"{path} {_FATES[path]}" if path else None
