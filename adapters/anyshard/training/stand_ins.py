"""A stand-in for an optimizer, which has other tensors for one step. Other threads go on seeing the real ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

_OF_THE_MEMBERS = ("params", "param_names")


class _Spent:
    """It has no `__del__`, by which an optimizer may free what its kernel holds."""


@contextlib.contextmanager
def standing_in(optimizer: Any, state: Any, replace: Callable[[list[Any]], dict[int, Any]]) -> Iterator[Any]:
    """`replace` gets each group's members, and gives the tensors to show, by their members' places.

    What the step does to the stand-in's attributes and settings is done to the optimizer's.
    """
    groups = []
    for group in optimizer.param_groups:
        shown = replace(group["params"])
        groups.append({**group, "params": list(shown.values())})
        if "param_names" in group:
            groups[-1]["param_names"] = [group["param_names"][place] for place in shown]
    stand_in: Any = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer), state=state, param_groups=groups)
    try:
        yield stand_in
    finally:
        stand_in.__class__ = _Spent
        del stand_in.state, stand_in.param_groups
        vars(optimizer).update(vars(stand_in))
        for own, group in zip(optimizer.param_groups, groups):
            own.update({name: value for name, value in group.items() if name not in _OF_THE_MEMBERS})
