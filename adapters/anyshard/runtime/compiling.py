"""Under torch.compile, the compiler pauses while the runtime works, and goes on within each unit."""

from __future__ import annotations

import threading
from typing import Any

import torch

from anyshard.patching import Function
from anyshard.runtime.unit import Unit
from anyshard.versions.autograd import is_backward_running
from anyshard.versions.transforms import frame_switch, skip_frame


class _Paused(threading.local):
    compiler: Any = None


_PAUSED = _Paused()


def pausing(run: Function, unit: Unit) -> Function:
    """A function that hands `run` its arguments and its keywords."""
    switch = frame_switch()

    def front(*args: Any, **kwargs: Any) -> Any:
        running, outer = switch(None), _PAUSED.compiler
        _PAUSED.compiler = running or outer
        try:
            if _PAUSED.compiler and unit.resumes_compiler:
                unit.expect_compiler()
            return run(args, kwargs)
        finally:
            _PAUSED.compiler = outer
            switch(running)

    return skip_frame(front)  # type: ignore[no-any-return]


def resuming(forward: Function, unit: Unit) -> Function:
    switch, unit.resumes_compiler, recorded = frame_switch(), True, None

    def resume(*args: Any, **kwargs: Any) -> Any:
        nonlocal recorded
        compiler = _PAUSED.compiler
        if is_backward_running():  # a recomputation must save the tensors that the first run did
            compiler = compiler or recorded
        elif torch.is_grad_enabled():
            recorded = compiler
        if not compiler:
            return forward(*args, **kwargs)
        paused = switch(compiler)
        try:
            return forward(*args, **kwargs)
        finally:
            switch(paused)

    return resume
