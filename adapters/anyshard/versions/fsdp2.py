"""Where FSDP2 lives, and its private names."""

from __future__ import annotations

import importlib
from typing import Any

import torch

from anyshard.versions.release import TORCH, private

PACKAGE = "torch.distributed.fsdp._fully_shard" if TORCH >= (2, 6) else "torch.distributed._composable.fsdp"


def why_missing() -> str | None:
    return f"FSDP2 needs torch 2.4 or later, and this is {torch.__version__}" if TORCH < (2, 4) else None


def is_stable() -> bool:
    """Before it moved to a public module, torch called FSDP2 a prototype."""
    return TORCH >= (2, 6)


def api() -> Any:
    return importlib.import_module("torch.distributed.fsdp" if is_stable() else PACKAGE)


def mesh_of(group: Any, device: torch.device) -> Any:
    return private("torch.distributed.device_mesh", "DeviceMesh.from_group")(group, device.type)


def communication_context(module: Any) -> Any:
    """The object that owns a root's streams."""
    return private(private(module, "_get_fsdp_state")(), "_comm_ctx")
