"""Shows an optimizer other tensors than its own, for one step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable


@contextlib.contextmanager
def standing_in(optimizer: Any, state: Any, replace: Callable[[list[Any]], list[Any]]) -> Iterator[None]:
    """`replace` gets each group's members."""
    groups, own_state, optimizer.state = [group["params"] for group in optimizer.param_groups], optimizer.state, state
    try:
        for group, members in zip(optimizer.param_groups, groups):
            group["params"] = replace(members)
        yield
    finally:
        optimizer.state = own_state
        for group, members in zip(optimizer.param_groups, groups):
            group["params"] = members
