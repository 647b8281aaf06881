"""Writes a checkpoint dict on rank 0, whole or not at all."""

from __future__ import annotations

import collections
import os
import pathlib
import secrets
import shutil
import sys
import types
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from anyshard.config import class_path
from anyshard.dropin.openmmlab.folders import write_folder
from anyshard.dropin.openmmlab.saving import current_save
from anyshard.errors import ShardingError, some_of
from anyshard.formats.foreign.records import CLASS, MAX_DEPTH
from anyshard.formats.manifest import MANIFEST
from anyshard.formats.writer import is_ours
from anyshard.tensors.tensor import GlobalTensor
from anyshard.tensors.whole import value_of

_PLAIN: tuple[type, ...] = (bool, int, float, complex, str, bytes)


def is_local(filename: object) -> bool:
    return "://" not in str(filename)


def is_folder(path: object) -> bool:
    """Whether this is a checkpoint in our sharded format."""
    return os.path.isfile(os.path.join(str(path), MANIFEST))


def refuse_remote_folder(filename: object) -> None:
    save = current_save()
    if save is not None and save.writes_folder:
        raise ShardingError(
            f"checkpoint_format='sharded' needs a folder that all ranks share, and {str(filename)!r} goes through a "
            "file client. Save to a local path, or use checkpoint_format='stock'."
        )


def write(checkpoint: dict[str, Any], filename: str | os.PathLike[str]) -> None:
    path, save = Path(filename).expanduser(), current_save()
    path.parent.mkdir(parents=True, exist_ok=True)
    # Hidden, and with another suffix, so that no search for the latest checkpoint finds it.
    draft = path.absolute().with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        if save is not None and save.writes_folder:
            write_folder(save, plain(checkpoint, "checkpoint", gathers=False), path if is_folder(path) else draft)
        else:
            _save(plain(checkpoint, "checkpoint"), draft)
        if draft.exists():
            _replace(path, draft)
    finally:
        _remove(draft)


def _save(checkpoint: dict[str, Any], path: Path) -> None:
    """A failed write is kept from torch, which would abort the process or report only a wrong position."""
    failures: list[OSError] = []

    def write_or_note(data: bytes) -> None:
        try:
            if not failures:
                file.write(data)
        except OSError as error:
            failures.append(error)

    with path.open("xb") as file:
        sink: Any = types.SimpleNamespace(write=write_or_note, flush=lambda: None)
        torch.save(checkpoint, sink)
        if failures:
            raise failures[0]
        file.flush()
        os.fsync(file.fileno())


def _replace(path: Path, draft: Path) -> None:
    # No rename swaps a file and a folder, so a save in the other format steps aside first.
    aside = draft.with_suffix(".old")
    inside = os.listdir(path) if is_folder(path) and not path.is_symlink() else []
    if others := [name for name in inside if name != MANIFEST and not is_ours(name)]:
        raise ShardingError(f"A file cannot replace {str(path)!r}, which also has {some_of(others)}. Move those away.")
    if is_folder(path) or (draft.is_dir() and (path.is_file() or path.is_symlink())):
        path.rename(aside)
    draft.replace(path)
    _remove(aside)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def plain(value: Any, where: str, gathers: bool = True, parents: tuple[int, ...] = ()) -> Any:
    """The same data in types that `weights_only=True` reads. NumPy arrays stay, since scripts compute with them."""
    numpy = sys.modules["numpy"]
    if isinstance(value, numpy.generic):
        return value.item()
    if isinstance(value, GlobalTensor) and gathers:
        return value_of(value, "Saving a checkpoint").to("cpu", copy=True)
    if value is None or isinstance(value, (torch.Tensor, torch.dtype, numpy.ndarray)):
        return value
    if isinstance(value, _PLAIN):
        return next(kind for kind in _PLAIN if isinstance(value, kind))(value)
    if isinstance(value, (pathlib.PurePath, torch.device)):
        return str(value)
    if id(value) in parents or len(parents) > MAX_DEPTH // 2:
        return {CLASS: class_path(type(value))}

    def inner(item: Any, key: object) -> Any:
        return plain(item, f"{where}[{key!r}]", gathers, (*parents, id(value)))

    if isinstance(value, Mapping):
        kind = next((kind for kind in (collections.OrderedDict, collections.Counter) if isinstance(value, kind)), dict)
        copy = kind({key: inner(item, key) for key, item in value.items()})
        if kind is collections.OrderedDict and hasattr(value, "_metadata"):
            vars(copy)["_metadata"] = value._metadata
        return copy
    if isinstance(value, (list, tuple, set, frozenset, range, collections.deque)):
        items = [inner(item, index) for index, item in enumerate(value)]
        return tuple(items) if isinstance(value, tuple) else items
    warnings.warn(
        f"anyshard: {where} is a {type(value).__name__}, which could only be read back by running code. It is saved "
        "as a dict of its attributes.",
        stacklevel=2,
    )
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return {CLASS: class_path(type(value)), "state": inner(attributes, "__dict__")}
