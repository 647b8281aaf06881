"""Shows an optimizer other tensors than its own, for one step."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable


@contextlib.contextmanager
def standing_in(optimizer: Any, state: Any, replace: Callable[[list[Any]], dict[int, Any]]) -> Iterator[None]:
    """`replace` gets each group's members, and gives the tensors to show, by their members' places."""
    groups, own_state, optimizer.state = [group["params"] for group in optimizer.param_groups], optimizer.state, state
    names = [(group, group["param_names"]) for group in optimizer.param_groups if "param_names" in group]
    try:
        for group, members in zip(optimizer.param_groups, groups):
            shown = replace(members)
            group["params"] = list(shown.values())
            if "param_names" in group:
                group["param_names"] = [group["param_names"][place] for place in shown]
        yield
    finally:
        optimizer.state = own_state
        for group, own in names:
            group["param_names"] = own
        for group, members in zip(optimizer.param_groups, groups):
            group["params"] = members
