"""Optimizer and multi-tensor features that came with later releases."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Sequence
from typing import Any, Callable

import torch

from anyshard.patching import Patches
from anyshard.versions.release import TORCH

HAS_STEP_HOOKS = TORCH >= (2, 0)
#: Earlier, torch.compile takes them off every optimizer class.
HAS_LASTING_STEP_HOOKS = TORCH >= (2, 3)
#: The multi-tensor kernels skip their last launch if the last tensor is empty.
SKIPS_LAUNCH_AFTER_EMPTY = TORCH < (2, 2)
#: It gets the optimizer, and the arguments and keywords of its `step`.
Hook = Callable[[Any, Any, Any], Any]
_ROW = 4096
_LONGEST_RUN = 16 * _ROW


def allow_foreach(parameter_type: type, also_in_clipping: bool = False) -> None:
    """torch's optimizers pick their multi-tensor kernels only for listed types. DTensor enrols the same way."""
    name = "_foreach_supported_types"
    for module in map(sys.modules.get, ("torch.optim.optimizer", "torch.utils._foreach_utils")[: 1 + also_in_clipping]):
        if isinstance(listed := getattr(module, name, None), list) and parameter_type not in listed:
            Patches().prepend(module, name, parameter_type)


def without_compiling() -> contextlib.AbstractContextManager[Any]:
    """Earlier releases have no such switch, and compile."""
    return torch.compiler.set_stance("force_eager") if TORCH >= (2, 6) else contextlib.nullcontext()


def watch_steps(before: Hook, after: Hook) -> None:
    """Of every optimizer. Both are called as torch's hooks are."""
    if HAS_STEP_HOOKS:
        hooks = sys.modules["torch.optim.optimizer"]
        hooks.register_optimizer_step_pre_hook(before)
        hooks.register_optimizer_step_post_hook(after)
        return

    def run(step: Any, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = before(args[0], args, kwargs) or (args, kwargs)
        result = step(*args, **kwargs)
        after(args[0], args, kwargs)
        return result

    def watch_class(cls: type) -> None:
        if cls not in watched:
            watched.add(cls)
            Patches().wrap(cls, "step", run)

    def on_new_optimizer(stock: Any, optimizer: Any) -> None:
        stock(optimizer)
        watch_class(type(optimizer))

    watched: set[type] = set()
    Patches().wrap(torch.optim.Optimizer, "_hook_for_profile", on_new_optimizer)
    for cls in _subclasses(torch.optim.Optimizer):
        if getattr(vars(cls).get("step"), "hooked", False):  # it has had instances
            watch_class(cls)


def _subclasses(cls: type) -> list[type]:
    children: list[type] = cls.__subclasses__()
    return [each for child in children for each in (child, *_subclasses(child))]


def without_hooks(step: Any) -> Any:
    """A class's `step`, below the wrapper with which torch runs hooks."""
    if not HAS_STEP_HOOKS:
        return step
    # Not by its `hooked`: the compiler of torch 2.1 takes the wrapper off, and sets that all the same.
    is_wrapper = getattr(step, "__code__", None) is torch.optim.Optimizer.profile_hook_step(step).__code__
    return step.__wrapped__ if is_wrapper else step


def loss_scaler_class() -> type:
    """The one that has the code, which the others inherit."""
    return getattr(torch.amp, "GradScaler", torch.cuda.amp.GradScaler)


def fastest_flags(cls: type, parameters: Sequence[torch.Tensor]) -> dict[str, Any]:
    """The keyword that picks the fastest kernel of one of torch's optimizers for these parameters."""
    if cls not in (torch.optim.Adam, torch.optim.AdamW) or "fused" not in inspect.signature(cls).parameters:
        return {}
    # Earlier fused kernels are missing on the CPU, and on CUDA mishandle loss scaling and loaded state.
    fits = TORCH >= (2, 4) and all(p.dtype in (torch.float32, torch.float64) for p in parameters)
    return {"fused": True} if fits else {}


def empty_ones_first(tensors: list[torch.Tensor]) -> dict[int, torch.Tensor]:
    """By their places, in an order that the multi-tensor kernels can take."""
    placed = enumerate(tensors)
    return dict(sorted(placed, key=lambda pair: pair[1].numel() > 0) if SKIPS_LAUNCH_AFTER_EMPTY else placed)


def norms(tensors: Sequence[torch.Tensor], order: float) -> list[torch.Tensor]:
    """Each tensor's norm, summed up in at least fp32."""
    longest = max(map(torch.numel, [each for each in tensors if not each.is_cuda]), default=0)
    is_plain = {each.dtype for each in tensors} == {torch.float32} and longest <= _LONGEST_RUN
    is_global = set(map(type, tensors)) != {torch.Tensor}  # it finds its own way
    if (is_plain or is_global) and tensors and (TORCH >= (2, 1) or is_global):
        return list(torch._foreach_norm(list(tensors), order))
    return [norm(tensor, order) for tensor in tensors]


def norm(tensor: torch.Tensor, order: float) -> torch.Tensor:
    dtype = torch.promote_types(tensor.dtype, torch.float32)
    if tensor.numel() > _LONGEST_RUN and not tensor.is_cuda:
        # The CPU kernel adds in one run, which on 38 million elements is off by 0.3%.
        rows, rest = tensor.reshape(-1).tensor_split([tensor.numel() // _ROW * _ROW])
        tensor = torch.cat([torch.linalg.vector_norm(rows.view(-1, _ROW), order, dim=1, dtype=dtype), rest.abs()])
        dtype = tensor.dtype
    return torch.linalg.vector_norm(tensor, order, dtype=dtype)  # type: ignore[no-any-return]


def concatenate(parts: Sequence[torch.Tensor], out: torch.Tensor) -> torch.Tensor:
    """`torch.cat` into `out`. Across dtypes that would launch a GPU kernel for each part."""
    if out.is_cuda and out.dtype != parts[0].dtype and TORCH >= (2, 4):
        torch._foreach_copy_(out.split([len(part) for part in parts]), list(parts))  # type: ignore[no-untyped-call]
        return out
    return torch.cat(list(parts), out=out)


def scale_(tensors: Sequence[torch.Tensor], factor: torch.Tensor) -> None:
    """Multiply in place by a 0-dim tensor, without reading it back from the device."""
    if tensors and TORCH >= (2, 1):
        torch._foreach_mul_(list(tensors), factor.to(tensors[0].device))
        return
    for tensor in tensors:
        tensor.mul_(factor.to(tensor.device))
