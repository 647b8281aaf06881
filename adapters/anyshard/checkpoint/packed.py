"""Packed weights in a checkpoint: each one's payload, scales and settings, which make sense only together."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from anyshard.checkpoint.writes import Target
from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import PACKED_SETTINGS, Contents, StoredTensor
from anyshard.formats.storage import Location
from anyshard.plan import packed
from anyshard.plan.ignored import is_ignored
from anyshard.plan.names import plain_name
from anyshard.state import packed_modules, param_behind


def _saved_modules(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    return packed_modules(root, with_ignored=True)


def _tensors_of(module: nn.Module) -> dict[str, torch.Tensor]:
    """A payload within a weight has its own name, so that no tool takes it for the weight's values."""
    found = ((name, packed.find_payload(weight)) for name, weight in packed.packed_in(module).items())
    payloads = {f"{name}.{each.path}".rstrip("."): each.value for name, each in found if each is not None}
    return payloads | packed.scales_of(module)


def _settings_of(module: nn.Module) -> dict[str, str]:
    own = packed.packed_in(module).items()
    settings = {f"{name}.{key}": value for name, each in own for key, value in packed.settings_of(each).items()}
    return settings | {f"{name}.class": each.__class__.__name__ for name, each in own}


def packed_names(root: nn.Module) -> list[str]:
    """For a save that leaves them out."""
    return [plain_name(prefix + name) for prefix, module in _saved_modules(root) for name in packed.packed_in(module)]


def packed_tensors(root: nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """With all else that their layers put in a state dict, so that a converted save opens in their library."""
    for prefix, module in _saved_modules(root):
        for name, weight in packed.packed_in(module).items():
            if packed.find_payload(weight) is None and not packed.shows_its_tensors(weight):
                raise ShardingError(
                    f"{prefix + name!r} is a {type(weight).__name__}, whose values only its own library can write. "
                    "Pass trained_only=True, or use torch.save(model.state_dict())."
                )
        for name, tensor in (packed.further_state(module) | _tensors_of(module)).items():
            yield plain_name(prefix + name), tensor


def ignored_tensors(root: nn.Module) -> dict[str, torch.Tensor]:
    """The payloads and scales that each rank has for itself."""
    modules = (pair for pair in _saved_modules(root) if any(map(is_ignored, packed.packed_in(pair[1]).values())))
    tensors = {prefix + name: each for prefix, module in modules for name, each in _tensors_of(module).items()}
    return {name: each for name, each in tensors.items() if param_behind(each) is None}


def packed_settings(root: nn.Module) -> dict[str, Any]:
    """For the modules' state."""
    return {plain_name(prefix + PACKED_SETTINGS): _settings_of(module) for prefix, module in _saved_modules(root)}


def take_packed(root: nn.Module, contents: Contents, path: Location) -> tuple[Contents, list[tuple[Target, Any]]]:
    """Returns the rest of the checkpoint, and what is to be written where."""
    modules = list(_saved_modules(root))
    if not modules:
        return contents, []
    tensors = {plain_name(name): each for name, each in contents.tensors.items()}
    states = {plain_name(name): each for name, each in contents.module_state.items()}
    omitted, taken, writes = set(map(plain_name, contents.omitted)), set[str](), list[tuple[Target, Any]]()
    for prefix, module in modules:
        if omitted.issuperset(plain_name(prefix + name) for name in packed.packed_in(module)):
            continue
        own = {plain_name(prefix + name): tensor for name, tensor in _tensors_of(module).items()}
        _require_fit(path, own, tensors, _settings_of(module), states.get(plain_name(prefix + PACKED_SETTINGS)), prefix)
        writes += [(param_behind(tensor) or tensor, tensors[name]) for name, tensor in own.items()]
        taken.update(own, (plain_name(prefix + name) for name in (*packed.further_state(module), PACKED_SETTINGS)))
    rest = dataclasses.replace(
        contents,
        tensors={name: each for name, each in contents.tensors.items() if plain_name(name) not in taken},
        module_state={name: each for name, each in contents.module_state.items() if plain_name(name) not in taken},
    )
    return rest, writes


def _require_fit(
    path: Location,
    own: dict[str, torch.Tensor],
    stored: dict[str, StoredTensor],
    settings: dict[str, str],
    saved_settings: dict[str, str] | None,
    prefix: str,
) -> None:
    problems = [f"it lacks {some_of(missing)}"] if (missing := [name for name in own if name not in stored]) else []
    problems += [
        f"its {name!r} is a {stored[name].dtype} of shape {tuple(stored[name].shape)}, and the model's a {each.dtype} "
        f"of shape {tuple(each.shape)}"
        for name, each in own.items()
        if name in stored and (tuple(stored[name].shape), stored[name].dtype) != (tuple(each.shape), each.dtype)
    ]
    if saved_settings is None:
        problems.append("it does not say how they were quantised")
    problems += [
        f"its {prefix + key} is {value}, and the model's {settings[key]}"
        for key, value in (saved_settings or {}).items()
        if settings.get(key, value) != value
    ]
    if problems:
        raise ShardingError(
            f"{str(path)!r} does not have the model's quantised weights: {problems[0]}. Quantise the model as it was "
            "when saved. To start from plain weights, load them before quantising."
        )
