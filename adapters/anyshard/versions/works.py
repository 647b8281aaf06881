"""The handle of a collective, as c10d's operators return it: a `Work` in a TorchScript object."""

from __future__ import annotations

import functools
from typing import Any

import torch.distributed as dist

#: Whether `__torch_dispatch__` can read such a handle, and answer with one of its own.
CAN_BOX = hasattr(getattr(dist, "Work", None), "unbox")
# C++ holds only its own half of a Python `Work`. Without the other half, a wait for it would never end.
_AWAITED: set[object] = set()


def unboxed(box: object) -> Any:
    """None if the collective has left nothing to wait for."""
    return dist.Work.unbox(box)  # type: ignore[arg-type]


def boxed(handle: object) -> object:
    """A `Work` that passes each call on to `handle`."""
    work = _work_class()(handle)
    _AWAITED.add(work)
    return work.boxed()


@functools.cache
def _work_class() -> Any:
    class ForwardingWork(dist.Work):
        def __init__(self, handle: Any) -> None:
            super().__init__()
            self._handle = handle

        def wait(self, *args: Any, **kwargs: Any) -> Any:
            _AWAITED.discard(self)
            return self._handle.wait(*args, **kwargs)

        def result(self) -> Any:
            _AWAITED.discard(self)
            return self._handle.result()

        def get_future(self) -> Any:
            _AWAITED.discard(self)
            return self._handle.get_future()

        def is_completed(self) -> Any:
            return self._handle.is_completed()

        def is_success(self) -> Any:
            return self._handle.is_success()

        def exception(self) -> Any:
            return self._handle.exception()

        def synchronize(self) -> None:
            self._handle.synchronize()

        def source_rank(self) -> Any:
            return self._handle.source_rank()

        def _source_rank(self) -> Any:
            return self._handle._source_rank()

    return ForwardingWork
