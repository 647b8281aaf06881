"""What can be seen of a script from within its process: its optimizer steps, its objects, and its memory."""

from __future__ import annotations

import contextlib
import gc
import sys
from typing import Any, Callable, TypeVar

import psutil
import torch
from torch import nn

from anyshard.versions import optim
from anyshard.versions.transforms import outside_compiler

Kind = TypeVar("Kind")


def watch_outermost_steps(
    before: optim.Hook, after: Callable[[Any], None], is_wanted: Callable[[], bool] = lambda: True
) -> None:
    """A step may make others: those of a base class, of an optimizer within, or of a trial."""
    running: list[Any] = []

    def enter(optimizer: Any, args: Any, kwargs: Any) -> Any:
        if running and running[0] is not optimizer:
            return None
        replaced = None if running else before(optimizer, args, kwargs)
        running.append(optimizer)
        return replaced

    def leave(optimizer: Any, args: Any, kwargs: Any) -> None:
        if running and running[0] is optimizer:
            running.pop()
            if not running:
                after(optimizer)

    def while_wanted(hook: optim.Hook) -> optim.Hook:
        """After that, a compiled step has no break in its graph."""
        uncompiled = outside_compiler(hook)
        return lambda *arguments: uncompiled(*arguments) if is_wanted() else None

    optim.watch_steps(while_wanted(enter), while_wanted(leave))


def living(cls: type[Kind]) -> list[Kind]:
    return [each for each in gc.get_objects() if issubclass(type(each), cls)]  # isinstance would run proxies' code


def outermost_modules() -> list[nn.Module]:
    gc.collect()
    modules = [each for each in living(nn.Module) if "_modules" in vars(each)]
    children = {id(child) for module in modules for child in module._modules.values()}
    return [module for module in modules if id(module) not in children]


def own_parameters(module: nn.Module) -> dict[str, torch.Tensor]:
    """With nothing gathered. The table of a scripted module is no dict."""
    table: Any = vars(module).get("_parameters", {})
    return {
        name: each
        for name, each in (dict.items(table) if isinstance(table, dict) else table.items())
        if each is not None
    }


def peak_memory() -> tuple[int, str]:
    """Of this process so far, and of what: the tensors on its GPU if it has used one, or else all that is resident."""
    if torch.cuda.is_initialized() and (peak := torch.cuda.max_memory_allocated()):  # type: ignore[no-untyped-call]
        return peak, "GPU"
    # getrusage would give the launcher's peak, if that was higher.
    with contextlib.suppress(OSError, StopIteration), open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM:")), "host"
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset, "host"
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024), "host"
