"""Seeing inside: the `anyshard` logger, and labels for torch's profiler."""

from __future__ import annotations

import contextlib
import logging
import threading
from typing import Any

import torch

LOG = logging.getLogger("anyshard")
_OFF = contextlib.nullcontext()


class _HeldRecords(logging.Filter):
    """Between `hold` and `release`, a thread's records wait, so that it takes no handler's lock."""

    def __init__(self) -> None:
        super().__init__()
        self._held: dict[int, list[logging.LogRecord]] = {}

    def hold(self) -> None:
        self._held.setdefault(threading.get_ident(), [])

    def release(self) -> None:
        for record in self._held.pop(threading.get_ident(), ()):
            LOG.handle(record)

    def filter(self, record: logging.LogRecord) -> bool:
        held = self._held.get(threading.get_ident())
        if held is not None:
            held.append(record)
        return held is None


HELD_RECORDS = _HeldRecords()
LOG.addFilter(HELD_RECORDS)


def label(action: str, subject: str) -> contextlib.AbstractContextManager[Any]:
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return torch.profiler.record_function(f"anyshard::{action} {subject}")
    return _OFF
