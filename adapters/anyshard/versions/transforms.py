"""Selective activation checkpointing and torch.compile, on the releases that have them."""

from __future__ import annotations

import functools
import sys
from typing import Any, Callable

import torch
import torch.utils.checkpoint

from anyshard.versions.release import TORCH, private

# Results that cost more to compute again than to keep.
_KEPT_OPERATORS = (
    "aten.mm",
    "aten.addmm",
    "aten._scaled_mm",
    "aten._scaled_dot_product_flash_attention",
    "aten._scaled_dot_product_flash_attention_for_cpu",
    "aten._scaled_dot_product_efficient_attention",
    "aten._scaled_dot_product_cudnn_attention",
    "_c10d_functional.reduce_scatter_tensor",
    "xformers_flash.flash_fwd",
    "xformers_flash3.flash_fwd",
)


def has_selective_checkpointing() -> bool:
    return hasattr(torch.utils.checkpoint, "create_selective_checkpoint_contexts")


def selective_checkpoint_options() -> dict[str, Any]:
    """Keywords for `checkpoint`. Without support they are empty, which recomputes everything."""
    if not has_selective_checkpointing():
        return {}
    found = (getattr(getattr(torch.ops, space), name, None) for space, name in (o.split(".") for o in _KEPT_OPERATORS))
    kept = [operator.default for operator in found if operator is not None]
    return {"context_fn": functools.partial(torch.utils.checkpoint.create_selective_checkpoint_contexts, kept)}


def can_compile() -> bool:
    newest_python = (3, 11) if TORCH < (2, 4) else (3, 12) if TORCH < (2, 6) else sys.version_info[:2]
    return TORCH >= (2, 1) and sys.version_info[:2] <= newest_python


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or vars(module).get("_compiled_call_impl") is not None


def may_compile_unseen_edits() -> bool:
    """Whether a graph may edit a weight through `.data` and leave its count of edits as it was.

    AOTAutograd counts those edits, and so does the `detach` that older releases trace. Other backends run them as is.
    """
    frames = sys.modules.get("torch._dynamo.eval_frame")
    if frames is None or not hasattr(torch._C._autograd, "_get_data_attr"):
        return False
    backends = filter(callable, list(private(frames, "cached_backends").values()))
    return any(getattr(backend, "compiler_name", None) not in ("inductor", "aot_eager") for backend in backends)


def frame_switch() -> Any:
    """A function that sets what torch.compile does with this thread's new frames, and returns what it did so far."""
    if not can_compile():
        return lambda compiler: None
    return private(torch._C, "_dynamo.eval_frame.set_eval_frame")


def skip_frame(function: Any) -> Any:
    """torch.compile runs it as it is, and still compiles what it calls."""
    return private("torch._dynamo.decorators", "skip")(function) if can_compile() else function


#: True only in code that the compiler traces.
is_traced = getattr(getattr(torch, "compiler", None), "is_compiling", bool)


#: It gives None unless a compiled function is running.
_FRAME_CALLBACK = getattr(
    getattr(getattr(torch._C, "_dynamo", None), "eval_frame", None), "get_eval_frame_callback", None
)


def is_compiling() -> bool:
    """True also in code that the compiler runs to inspect its inputs."""
    context = getattr(sys.modules.get("torch._guards"), "CompileContext", None)
    return context is not None and (context.try_get() if TORCH >= (2, 2) else context.get()) is not None


#: Enough for code that needs no more than to skip what the compiler cannot trace. The first is much quicker.
is_in_trace: Callable[[], bool] = getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", is_compiling)


def outside_compiler(function: Callable[..., Any]) -> Callable[..., Any]:
    """As `never_compile`, also if the program imports the compiler only later."""
    disabled: list[Any] = []

    def run(*args: Any, **kwargs: Any) -> Any:
        if not disabled and "torch._dynamo" in sys.modules:
            disabled.append(never_compile(function))
        is_eager = not disabled or (not is_traced() and _FRAME_CALLBACK is not None and _FRAME_CALLBACK() is None)
        return (function if is_eager else disabled[0])(*args, **kwargs)

    return run


def never_compile(function: Any) -> Any:
    """Keep torch.compile from tracing into `function`, if the program uses it at all."""
    dynamo = sys.modules.get("torch._dynamo")
    return dynamo.disable(function) if dynamo is not None and TORCH >= (2, 1) else function
