"""Keeps each backward pass on one thread.

Autograd runs later operations first, but only within a thread, and it has one for the CPU and one for each GPU. One
operation on the CPU would let timing decide when a unit is done, and in which order ranks make their collectives.
"""

from __future__ import annotations

from typing import Any, Callable, ClassVar

import torch
from torch.autograd import Variable

from anyshard.patching import Patches
from anyshard.versions.autograd import is_backward_running

_HAS_SWITCH = hasattr(torch.autograd, "set_multithreading_enabled")


class _OneThreadEngine(torch._C._ImperativeEngine):
    graph_input: ClassVar[Callable[[Any], Any] | None] = None

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        if (translate := type(self).graph_input) is not None and len(args) > 4 and args[4]:
            args = (*args[:4], tuple(map(translate, args[4])), *args[5:])
        if not torch.cuda.is_initialized():
            return super().run_backward(*args, **kwargs)
        if not _HAS_SWITCH:
            return self._run_on_the_gpus_thread(*args, **kwargs)
        with torch.autograd.set_multithreading_enabled(False):
            return super().run_backward(*args, **kwargs)

    def _run_on_the_gpus_thread(self, *args: Any, **kwargs: Any) -> Any:
        """For torch 1.13. A pass gives its CPU operations to the thread that starts it, so start it from a hook."""
        run, results = super().run_backward, []
        if is_backward_running():
            return run(*args, **kwargs)
        leaf = torch.empty(0, device="cuda", requires_grad=True)
        leaf.register_hook(lambda _: results.append(run(*args, **kwargs)))  # type: ignore[no-untyped-call]
        run((leaf,), (leaf.detach(),), False, False, (), allow_unreachable=True, accumulate_grad=True)
        return results[0]


def translate_inputs(graph_input: Callable[[Any], Any]) -> None:
    """For `backward(inputs=...)`, whose tensors reach the engine with no call of `__torch_function__`."""
    _OneThreadEngine.graph_input = graph_input
    Patches().set(Variable, "_execution_engine", _OneThreadEngine())


def keep_backward_on_one_thread(device: torch.device) -> None:
    """From now on, in this process: the pass is the user's call, and we hear of it only once it is under way."""
    if device.type == "cuda" or torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        Patches().set(Variable, "_execution_engine", _OneThreadEngine())
