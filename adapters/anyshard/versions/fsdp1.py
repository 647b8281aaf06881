"""FSDP1's private names."""

from __future__ import annotations

import weakref
from typing import Any, Callable

import torch

from anyshard.versions.release import NEWEST_KNOWN, TORCH, private

_PACKAGE = "torch.distributed.fsdp"


def handle_of(wrapper: Any) -> Any:
    """The object that owns a wrapper's one flat parameter."""
    handle = private(wrapper, "_handle", "_handles")
    handle = handle[0] if isinstance(handle, list) else handle
    for name in ("flat_param", "pre_unshard", "unshard", "post_unshard", "reshard", "post_reshard"):
        private(handle, name)
    return handle


def post_backward_hook(wrapper: Any) -> Callable[[], torch.Tensor] | None:
    """Reduces the flat parameter's gradient, and returns this rank's shard of it. Old releases need a real backward.

    The end of FSDP1's backward is left out, and so is its copy to the host, for which that end would wait.
    """
    if TORCH < (2, 1):
        return None
    runtime, handle = "torch.distributed.fsdp._runtime_utils", handle_of(wrapper)
    reduce, offloads = private(runtime, "_post_backward_hook"), private(handle, "_offload_params")
    states = private(runtime, "TrainingState.FORWARD_BACKWARD"), private(runtime, "HandleTrainingState.BACKWARD_PRE")
    idle = wrapper.training_state, handle._training_state
    private(wrapper, "_post_backward_stream")
    vars(handle.flat_param).pop("_cpu_grad", None)

    def run() -> torch.Tensor:
        (wrapper.training_state, handle._training_state), handle._offload_params = states, False
        try:
            reduce(wrapper, handle, handle.flat_param)
        finally:
            (wrapper.training_state, handle._training_state), handle._offload_params = idle, offloads
        gradient = handle.flat_param._saved_grad_shard
        del handle.flat_param._saved_grad_shard
        return gradient  # type: ignore[no-any-return]

    return run


def try_dividing_first(wrapper: Any) -> bool:
    """By default it divides a gradient both before and after the reduce-scatter."""
    is_possible = (2, 1) <= TORCH <= NEWEST_KNOWN
    if is_possible:
        wrapper._gradient_predivide_factor *= private(wrapper, "_gradient_postdivide_factor")
        wrapper._gradient_postdivide_factor = 1
    return is_possible


def skip_order_check(wrapper: Any) -> None:
    """Old releases spend a collective per gather on the order of units, and each wrapper here has one."""
    if TORCH < (2, 1):
        wrapper.eval()


def untie_at_end_of(owner: object, wrapper: Any) -> None:
    """The module has a view of the flat parameter, which leads back to it. The garbage collector cannot see that."""
    weakref.finalize(owner, vars(wrapper.module).pop, "flat", None).atexit = False


#: Before, `param_init_fn` and `reset_parameters` are called on the wrapped module alone.
INITIALISES_EACH_MODULE = TORCH >= (2, 1)


def idle_state() -> Any:
    return private(f"{_PACKAGE}.fully_sharded_data_parallel", "TrainingState", "TrainingState_").IDLE


def runtime_functions() -> Any:
    """The module with the steps of a wrapper's forward. None where those are methods."""
    return private(_PACKAGE, "_runtime_utils") if TORCH >= (2, 0) else None


def wrap_children(
    module: Any, policy: Any, cls: type, ignored_modules: set[Any], ignored_params: set[Any], arguments: dict[str, Any]
) -> None:
    """torch's own walk, so that the wrappers are where its own would be."""
    if hasattr(policy, "_run_policy"):
        chosen = policy._run_policy(module, ignored_modules, arguments)
        wrap = private(f"{_PACKAGE}.wrap", "_construct_wrap_fn")(module, chosen, cls)
        private(f"{_PACKAGE}.wrap", "_post_order_apply")(module, wrap)
    else:
        policy = getattr(policy, "policy", policy)  # those classes on torch 2.0
        walk = private(f"{_PACKAGE}.wrap", "_recursive_wrap")
        walk(module, policy, cls, ignored_modules, ignored_params, only_wrap_children=True, **arguments)
