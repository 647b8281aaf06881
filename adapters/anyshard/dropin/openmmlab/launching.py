"""Lets the stock launchers start on a host without GPUs."""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from anyshard.patching import Function


def join_torchrun(stock: Function, backend: str, **options: Any) -> None:
    """In place of `_init_dist_pytorch`, which picks a GPU even where there is none."""
    if torch.cuda.is_available():
        stock(backend, **options)
    else:
        options.pop("init_backend", None)
        dist.init_process_group("gloo", **options)
