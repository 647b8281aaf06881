"""From a checkpoint's folder or any one of its files to all that was saved, as a tree of values for each rank."""

from __future__ import annotations

import functools
import importlib
import pkgutil
import re
from typing import Callable

from anyshard.errors import ShardingError, some_of
from anyshard.formats.foreign import companions, readers
from anyshard.formats.foreign.pretrained import WEIGHTS
from anyshard.formats.foreign.spread import join_pieces
from anyshard.formats.foreign.target import WEIGHTS_SUFFIXES, Saved, Target
from anyshard.formats.hints import Hints
from anyshard.formats.manifest import MANIFEST, reading
from anyshard.formats.storage import Location

# As `save_pretrained(variant=...)` names the weights, their parts and their index.
_VARIANT = re.compile(
    r"(adapter_model|model|(diffusion_)?pytorch_model)(-[0-9]+-of-[0-9]+)?"
    r"\.(.+\.(safetensors|bin)|(safetensors|bin)\.index\..+\.json)",
    re.IGNORECASE,
)
# Those of torch's distributed checkpoint, its Hugging Face shards, accelerate's FSDP and verl.
_OTHER_WEIGHTS = re.compile(
    r"(__[0-9]+)?\.metadata|shard-[0-9]+-model-.*\.safetensors|pytorch_model_fsdp(_0|(_rank[0-9]+)?\.bin)"
    r"|model_world_size_[0-9]+_rank_[0-9]+\.pt",
    re.IGNORECASE,
)


@functools.cache
def _readers() -> list[Callable[[Target], Saved | None]]:
    names = (each.name for each in pkgutil.iter_modules(readers.__path__, f"{readers.__name__}."))
    return [module.read for module in sorted(map(importlib.import_module, names), key=lambda module: module.ORDER)]


def starts_a_checkpoint(name: str) -> bool:
    """Whether a tool that is given only a folder saves its weights there under this name."""
    if match := WEIGHTS.fullmatch(name):
        return match[2] is None  # a number is a script's step, or a second model's
    return bool(_VARIANT.fullmatch(name) or _OTHER_WEIGHTS.fullmatch(name))


def target_of(path: Location, hints: Hints) -> Target:
    folder = path if path.is_dir() else path.parent
    folder = folder.resolve() if folder.name in ("", "..") else folder  # its name may matter
    if path.is_dir():
        return Target(folder, None, hints, folder)
    return Target(folder, None if companions.is_companion(path) else folder / path.name, hints, folder / path.name)


def read_saved(target: Target) -> Saved:
    saved = next(filter(None, (read(target) for read in _readers())), None)
    if saved is None:
        raise _nothing_in(target)
    with reading(saved.ranks.paths[0]):
        join_pieces(saved.trees, saved.ranks)
    return saved


def _nothing_in(target: Target) -> ShardingError:
    where = repr(str(target.folder))
    if beside := [path.name for path in target.entries if companions.is_state(path.name)]:
        return ShardingError(
            f"{where} has {some_of(beside)}, but no weights. Copy all of the checkpoint's files there."
        )
    inner = [path.name for path in target.entries if path.is_dir() and not path.name.startswith(".")]
    hint = f" It has the folders {some_of(inner)}: pass one of those." if inner else ""
    return ShardingError(
        f"{where} holds no checkpoint: no {MANIFEST}, no .metadata, and no file that ends in "
        f"{', '.join(WEIGHTS_SUFFIXES)}.{' '.join(['', *target.notes])}{hint}"
    )
