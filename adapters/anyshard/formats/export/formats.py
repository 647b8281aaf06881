"""The output formats, and how an output appears whole or not at all."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

from anyshard.errors import ShardingError
from anyshard.formats import writer
from anyshard.formats.contents import Contents
from anyshard.formats.destination import require_publishing
from anyshard.formats.drafts import flush_names, rename
from anyshard.formats.export import pretrained, torch_file
from anyshard.formats.export.folder import OutputFolder
from anyshard.formats.export.hub_folder import write_hub_folder
from anyshard.formats.export.native import write_native
from anyshard.formats.manifest import MANIFEST
from anyshard.formats.storage import Location, is_same


@dataclasses.dataclass(frozen=True)
class Format:
    write: Callable[..., None]
    suffixes: tuple[str, ...] = ()
    weights_only: bool = False
    copies_ties: bool = False


def _write_dcp(contents: Contents, folder: OutputFolder) -> None:
    from anyshard.formats.export.dcp import write_dcp  # the only format that needs torch

    write_dcp(contents, folder)


FORMATS = {
    "anyshard": Format(write_native),
    "safetensors": Format(pretrained.write_safetensors, (".safetensors",), weights_only=True, copies_ties=True),
    "pt": Format(torch_file.write_torch_file, (".pt", ".pth")),
    "hf": Format(write_hub_folder, weights_only=True, copies_ties=True),
    "dcp": Format(_write_dcp, copies_ties=True),
}
# Folders are named "step_1.5k" and the like, so only these show that a file was meant.
_FILE_SUFFIXES = re.compile(r"\.(bin|ckpt|pkl|npz|json|tar|zip|onnx|gguf|safetensor)", re.IGNORECASE)


def format_for(path: Location) -> str:
    if _FILE_SUFFIXES.fullmatch(path.suffix) and not path.is_dir():
        raise ShardingError(f"No output format ends in {path.suffix}. Use .safetensors, .pt or a folder, or pass --to.")
    return next((name for name, each in FORMATS.items() if path.suffix.lower() in each.suffixes), "anyshard")


def export(contents: Contents, path: Location, name: str, **options: Any) -> None:
    """`options` go to the format's writer."""
    try:
        _check_target(contents, path, name)
        if name == "anyshard" and (path.is_dir() or not isinstance(path, Path)):
            write_native(contents, path)  # it replaces an earlier save as `save` does
            return
        is_file = bool(FORMATS[name].suffixes)
        if not isinstance(path, Path):
            with _uploaded(path, is_file) as target:
                FORMATS[name].write(contents, target, **options)
            return
        with _new_parents(path.resolve()), _staged(path.resolve(), is_file) as draft:
            FORMATS[name].write(contents, draft if is_file or name == "anyshard" else OutputFolder(draft), **options)
            _check_target(contents, path, name)  # hours may have passed
    except OSError as error:
        raise ShardingError(
            f"{str(path)!r} cannot be written: {error.strerror or error}. No output was made."
        ) from error


def _check_target(contents: Contents, path: Location, name: str) -> None:
    if not path.exists():
        return
    sources = {*contents.files, *contents.protected, *(source.parent for source in contents.files)}
    if any(each.exists() and is_same(path, each) for each in sources):
        raise ShardingError(f"{str(path)!r} is the source, or a part of it. Choose another path.")
    if FORMATS[name].suffixes:
        if not path.is_file():
            raise ShardingError(f"{str(path)!r} is not a file, and a {name} output is one. Choose another path.")
        if not _is_replaceable(path):
            raise ShardingError(
                f"{str(path)!r} exists, and anyshard did not write it. Choose another path, or delete that file first."
            )
    elif not path.is_dir():
        raise ShardingError(f"{str(path)!r} is a file, and this output is a folder. Choose another path.")
    elif name == "anyshard" and (path / MANIFEST).exists():
        return
    elif any(name != "anyshard" or not writer.is_ours(each.name) for each in path.iterdir()):
        raise ShardingError(f"{str(path)!r} already has other files. Choose a new or an empty folder.")


def _is_replaceable(path: Location) -> bool:
    """An earlier output, or an empty file, as `mktemp` makes one."""
    with path.open("rb") as file:
        head = file.read(128)
    return not head or head[8:].startswith(pretrained.SIGNATURE) or head[30:].startswith(torch_file.SIGNATURE)


@contextlib.contextmanager
def _uploaded(path: Location, is_file: bool) -> Iterator[Location | OutputFolder]:
    """An object appears whole. A folder's writer ends with the file that its readers start from."""
    folder = OutputFolder(path.parent if is_file else path)
    try:
        require_publishing(path if is_file else path / "trial")
        yield path if is_file else folder
    except BaseException:
        folder.discard()
        raise


@contextlib.contextmanager
def _new_parents(path: Path) -> Iterator[None]:
    """A failure leaves none of the folders that were made for the output."""
    made = [folder for folder in path.parents if not folder.exists()]
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield
    except BaseException:
        for folder in made:
            with contextlib.suppress(OSError):
                folder.rmdir()
        raise


@contextlib.contextmanager
def _staged(path: Path, is_file: bool) -> Iterator[Path]:
    stem = f".{path.name[:50]}.anyshard-{zlib.crc32(os.fsencode(path.name)):08x}-"
    for sibling in path.parent.iterdir():
        if re.fullmatch(re.escape(stem) + "[0-9a-f]{16}", sibling.name):  # left by a convert that was killed
            _remove(sibling)
    draft, trial = (path.with_name(stem + writer.new_save_id()) for _ in range(2))
    try:
        if is_file:
            require_publishing(path)
        else:  # some mounts rename files, and no folders
            trial.mkdir()
            rename(trial, draft)
        yield draft
        if not is_file:
            flush_names(draft)
        rename(draft, path)
        flush_names(path.parent)
    finally:
        _remove(trial)
        _remove(draft)


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
