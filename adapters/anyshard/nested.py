"""Finds and replaces the tensors inside arguments and results."""

from __future__ import annotations

import collections
import copy
import dataclasses
import types
from typing import Any, Callable

import torch
from torch import nn

_OPAQUE = (str, bytes, int, float, type(None), type, nn.Module, types.ModuleType, types.FunctionType, types.MethodType)
_MAX_DEPTH = 32

Change = Callable[[torch.Tensor], torch.Tensor]


def _rebuilt(value: tuple[Any, ...], items: list[Any]) -> tuple[Any, ...]:
    if all(new is old for new, old in zip(items, value)):
        return value
    return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)


def _attributes(value: object) -> dict[str, Any]:
    slots = (name for cls in type(value).__mro__ for name in vars(cls).get("__slots__", ()) if name[:2] != "__")
    return {**{name: getattr(value, name) for name in slots if hasattr(value, name)}, **getattr(value, "__dict__", {})}


def replace_in_place(value: Any, change: Change, enters_objects: bool = True) -> Any:
    """Apply `change` to each tensor. Containers keep their identity, except for tuples."""
    return _replace(value, change, enters_objects, set(), 0)


# Not a closure: one that calls itself is a cycle, which would keep activations alive until the next collection.
def _replace(value: Any, change: Change, enters_objects: bool, seen: set[int], depth: int) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, _OPAQUE) or depth > _MAX_DEPTH or id(value) in seen:
        return value
    rest = (change, enters_objects, seen, depth + 1)
    if isinstance(value, tuple):
        return _rebuilt(value, [_replace(item, *rest) for item in value])
    seen.add(id(value))
    if isinstance(value, (dict, list, collections.deque)):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _replace(item, *rest)) is not item:
                value[key] = new
    if enters_objects and type(value) not in (dict, list):
        for name, item in _attributes(value).items():
            if (new := _replace(item, *rest)) is not item:
                object.__setattr__(value, name, new)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    """The tensors within tuples, lists and dicts."""
    found: list[torch.Tensor] = []

    def note(tensor: torch.Tensor) -> torch.Tensor:
        found.append(tensor)
        return tensor

    replace_in_place(value, note, enters_objects=False)
    return found


def cast_floats(value: Any, dtype: torch.dtype) -> Any:
    return converted(value, lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor)


def converted(value: Any, change: Change, depth: int = 0) -> Any:
    """The caller's containers stay as they are: one that has something to change is copied."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, _OPAQUE) or depth > _MAX_DEPTH:
        return value
    if isinstance(value, tuple):
        return _rebuilt(value, [converted(item, change, depth + 1) for item in value])
    if isinstance(value, (dict, list, collections.UserDict)):
        items, put = list(enumerate(value) if isinstance(value, list) else value.items()), type(value).__setitem__
    elif dataclasses.is_dataclass(value):
        items, put = list(_attributes(value).items()), object.__setattr__  # type: ignore[assignment]
    else:
        return value
    changed = [(key, new) for key, item in items if (new := converted(item, change, depth + 1)) is not item]
    result = copy.copy(value) if changed else value
    for key, new in changed:
        put(result, key, new)  # type: ignore[arg-type, call-overload]
    return result


def snapshot(value: Any, depth: int = 0) -> Any:
    """A copy of the containers and objects around the same tensors, as they are now."""
    if isinstance(value, (torch.Tensor, *_OPAQUE)) or depth > 6:
        return value
    if isinstance(value, tuple):
        return _rebuilt(value, [snapshot(item, depth + 1) for item in value])
    if type(value) is list:
        return [snapshot(item, depth + 1) for item in value]
    if type(value) is dict:
        return {key: snapshot(item, depth + 1) for key, item in value.items()}
    if callable(value) or not getattr(value, "__dict__", None):
        return value
    result = copy.copy(value)
    if result is not value:
        vars(result).update(snapshot(vars(value), depth))
    return result
