"""Seeing inside: the `anyshard` logger, and labels for torch's profiler."""

from __future__ import annotations

import contextlib
import logging
from typing import Any

import torch

LOG = logging.getLogger("anyshard")
_OFF = contextlib.nullcontext()


def label(action: str, subject: str) -> contextlib.AbstractContextManager[Any]:
    if torch.autograd._profiler_enabled():  # type: ignore[attr-defined]
        return torch.profiler.record_function(f"anyshard::{action} {subject}")
    return _OFF
