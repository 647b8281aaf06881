"""FSDP1's private names."""

from __future__ import annotations

from typing import Any, Callable

from anyshard.versions.release import TORCH, private


def handle_of(wrapper: Any) -> Any:
    """The object that owns a wrapper's one flat parameter."""
    handle = private(wrapper, "_handle", "_handles")
    handle = handle[0] if isinstance(handle, list) else handle
    for name in ("flat_param", "pre_unshard", "unshard", "post_unshard", "reshard", "post_reshard"):
        private(handle, name)
    return handle


def backward_hooks(wrapper: Any) -> Callable[[], None] | None:
    """Runs what backward would run once the flat parameter has its gradient. Old releases need a real backward."""
    if TORCH < (2, 1):
        return None
    runtime, handle = "torch.distributed.fsdp._runtime_utils", handle_of(wrapper)
    reduce, finish = private(runtime, "_post_backward_hook"), private(runtime, "_post_backward_final_callback")
    states = private(runtime, "TrainingState.FORWARD_BACKWARD"), private(runtime, "HandleTrainingState.BACKWARD_PRE")

    def run() -> None:
        wrapper.training_state, handle._training_state = states
        reduce(wrapper, handle, handle.flat_param)
        finish(wrapper, wrapper)

    return run


def skip_order_check(wrapper: Any) -> None:
    """Old releases spend a collective per gather on the order of units, and each wrapper here has one."""
    if TORCH < (2, 1):
        wrapper.eval()
