"""Stands in front of the autograd engine, to see the `inputs` of a pass and to keep it on one thread.

Autograd runs later operations first, but only within a thread, and it has one for the CPU and one for each GPU. One
operation on the CPU would let timing decide when a unit is done, and in which order ranks make their collectives.
We hear of a pass only once it is under way, so any pass stays on one thread while an `AwaitedBackward` exists.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Sequence
from typing import Any, Callable, ClassVar, Protocol

import torch
from torch.autograd import Variable

from anyshard.patching import Patches
from anyshard.versions.autograd import is_backward_running
from anyshard.versions.transforms import frame_switch, skip_frame

_switch_compiler = frame_switch()
_HAS_SWITCH = hasattr(torch.autograd, "set_multithreading_enabled")
#: Runs a pass for the given inputs, which are its first argument. The second says whether some may be unused.
Pass = Callable[[Sequence[Any], bool], Any]
#: Gets the pass, its own two arguments, and whether it writes `.grad`.
Translation = Callable[[Pass, Sequence[Any], bool, bool], Any]


class AwaitedBackward:
    """Held by a graph that backward has yet to pass through. It counts until then, or until it is dropped."""

    __slots__ = ("__weakref__",)

    def __init__(self) -> None:
        _AWAITED.add(self)

    def arrive(self) -> None:
        """The running pass has reached the holder. After `retain_graph`, another may come."""
        if not _OneThreadEngine.keeps_graph:
            _AWAITED.discard(self)


_AWAITED: weakref.WeakSet[AwaitedBackward] = weakref.WeakSet()


class PassListener(Protocol):
    def before_pass(self, roots: Sequence[torch.Tensor]) -> None: ...


#: Each hears of every pass that writes `.grad`, also within another.
PASS_LISTENERS: weakref.WeakSet[PassListener] = weakref.WeakSet()


class _OneThreadEngine(torch._C._ImperativeEngine):
    translate: ClassVar[Translation | None] = None
    around_pass: ClassVar[contextlib.AbstractContextManager[None]]
    #: Of the innermost pass that is running.
    is_accumulating: ClassVar[bool] = True
    keeps_graph: ClassVar[bool] = True
    creates_graph: ClassVar[bool] = False

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        cls, accumulates = type(self), kwargs.get("accumulate_grad", False)
        outer = cls.is_accumulating, cls.keeps_graph, cls.creates_graph
        cls.is_accumulating = accumulates
        cls.keeps_graph = args[2] if len(args) > 2 else kwargs.get("keep_graph", True)
        cls.creates_graph = args[3] if len(args) > 3 else kwargs.get("create_graph", False)
        compiler = _switch_compiler(None)  # a compiled step would trace the runtime's hooks
        try:
            for listener in list(PASS_LISTENERS) if PASS_LISTENERS and accumulates else ():
                listener.before_pass(args[0] if args else ())
            with cls.around_pass:
                return self._run_translated(args, kwargs, accumulates)
        finally:
            cls.is_accumulating, cls.keeps_graph, cls.creates_graph = outer
            _switch_compiler(compiler)

    def _run_translated(self, args: Any, kwargs: Any, accumulates: bool) -> Any:
        translate = type(self).translate
        if translate is None or len(args) < 5 or not args[4]:
            return self._run(*args, **kwargs)
        allows_unused = args[5] if len(args) > 5 else kwargs.get("allow_unreachable", False)

        def run(inputs: Sequence[Any], allows_unused: bool) -> Any:
            return self._run(*args[:4], tuple(inputs), allow_unreachable=allows_unused, accumulate_grad=accumulates)

        return translate(run, args[4], allows_unused, accumulates)

    def _run(self, *args: Any, **kwargs: Any) -> Any:
        if not _AWAITED or not torch.cuda.is_initialized():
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


#: For its three flags. Grad mode cannot tell `creates_graph`, since a hook may switch that on.
RUNNING_PASS = _OneThreadEngine


def is_accumulating() -> bool:
    """Whether the running pass writes `.grad`. `torch.autograd.grad` does not."""
    return _OneThreadEngine.is_accumulating


def take_over_engine(translate: Translation, around_pass: contextlib.AbstractContextManager[None]) -> None:
    """From now on, in this process. `translate` runs each pass that names its `inputs`."""
    _OneThreadEngine.translate, _OneThreadEngine.around_pass = translate, around_pass
    if not isinstance(Variable._execution_engine, _OneThreadEngine):
        skip_frame(_OneThreadEngine.run_backward)
        Patches().set(Variable, "_execution_engine", _OneThreadEngine())
