"""Whether a checkpoint fits a model, as far as that is known before any module's code has run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn

from anyshard.checkpoint.module_code import (
    COUNTER,
    edits_keys,
    entry_overrides,
    plain_modules,
    post_hooks,
    sets_extra_state,
)
from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.formats.contents import Contents
from anyshard.formats.storage import Location
from anyshard.plan.names import plain_name


class Reach:
    """Which of a checkpoint's keys the model's own code gets to see."""

    def __init__(self, root: nn.Module, contents: Contents) -> None:
        modules = list(plain_modules(root))
        keys = {plain_name(name) for name in contents.tensors if name.endswith(COUNTER)}  # no other matters here
        self._prefixes = tuple(prefix for prefix, module in modules if edits_keys(module, prefix, keys))
        if entry_overrides(root):
            self._prefixes = ("",)
        #: Such a hook may forgive any missing or unexpected key.
        self.has_post_hooks = any(post_hooks(module) for _, module in modules)
        self.edits_keys = bool(self._prefixes)
        self.has_code = self.edits_keys or self.has_post_hooks or any(sets_extra_state(each) for _, each in modules)

    def sees(self, name: str) -> bool:
        return self.edits_keys and plain_name(name).startswith(self._prefixes)


def own_buffers(module: nn.Module) -> dict[str, torch.Tensor]:
    """The persistent ones."""
    transient = module._non_persistent_buffers_set
    return {name: each for name, each in module._buffers.items() if each is not None and name not in transient}


def fits(stored: Sequence[int], wanted: Sequence[int]) -> bool:
    """torch takes a vector of one element for a scalar."""
    return tuple(stored) == tuple(wanted) or (tuple(stored) == (1,) and not wanted)


def check_fit(
    contents: Contents, shapes: Mapping[tuple[str, ...], Sequence[int]], reach: Reach, path: Location
) -> None:
    """`shapes` has each of the model's tensors under all its names."""
    known = {name: shape for names, shape in shapes.items() for name in names}
    present = {*contents.tensors, *contents.omitted}
    missing = [names[0] for names in shapes if present.isdisjoint(names) and not any(map(reach.sees, names))]
    unexpected = [name for name in contents.tensors if name not in known and not reach.sees(name)]
    reshaped = [
        other_shape(name, stored.shape, known[name])
        for name, stored in contents.tensors.items()
        if name in known and not fits(stored.shape, known[name]) and not reach.sees(name)
    ]
    if reach.has_post_hooks:
        missing, unexpected = [], []
    refuse_misfit(path, missing, unexpected, reshaped)


def other_shape(name: str, stored: Sequence[int], wanted: Sequence[int]) -> str:
    return f"Its {name!r} has shape {tuple(stored)}, and the model's has {tuple(wanted)}."


def refuse_misfit(path: Location, missing: list[str], unexpected: list[str], others: list[str]) -> None:
    problems = []
    if missing:
        problems.append(f"It lacks {some_of(missing)}.{did_you_mean(missing[0], unexpected)}")
    if unexpected:
        problems.append(f"It has {some_of(unexpected)}, which the model lacks.")
    problems += others[:3]
    if problems:
        raise ShardingError(
            f"{str(path)!r} is a checkpoint of another model. {' '.join(problems)} Build the model as it was when "
            "saved, or load a part with load_state_dict(strict=False)."
        )
