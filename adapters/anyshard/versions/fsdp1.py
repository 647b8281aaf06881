"""FSDP1's private names."""

from __future__ import annotations

from typing import Any

from anyshard.versions.release import TORCH, private


def handle_of(wrapper: Any) -> Any:
    """The object that owns a wrapper's one flat parameter."""
    handle = private(wrapper, "_handle", "_handles")
    handle = handle[0] if isinstance(handle, list) else handle
    for name in ("flat_param", "reshard", "post_reshard"):
        private(handle, name)
    return handle


def skip_order_check(wrapper: Any) -> None:
    """Old releases spend a collective per gather on the order of units, and each wrapper here has one."""
    if TORCH < (2, 1):
        wrapper.eval()
