"""Summarises the checkpoints among the files that a run has written. None of their code runs."""

from __future__ import annotations

import contextlib
import dataclasses
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Callable, NamedTuple

import torch

from anyshard.errors import ShardingError
from anyshard.formats.contents import Contents, StoredTensor
from anyshard.formats.detect import Hints, survey_checkpoint
from anyshard.formats.foreign.archive import is_archive
from anyshard.formats.foreign.companions import is_state
from anyshard.formats.foreign.locate import starts_a_checkpoint
from anyshard.formats.foreign.opening import counters_in
from anyshard.formats.foreign.sections import split
from anyshard.formats.foreign.tensorfiles import is_safetensors, read_file
from anyshard.formats.manifest import MANIFEST
from anyshard.verification.scripts.summaries import Summary, summarise

MODEL, OPTIMIZER, EXTRA = "model", "optimizer", "extra"
#: Tensors that have only their place in a file to go by, such as an optimizer's state by index.
UNNAMED = "unnamed"
_PART_ELEMENTS = 1 << 22


class Entry(NamedTuple):
    summary: Summary
    dtype: torch.dtype
    shape: tuple[int, ...]


@dataclasses.dataclass
class Checkpoint:
    name: str
    written_at: float
    #: By section and name.
    tensors: dict[tuple[str, str], Entry] = dataclasses.field(default_factory=dict)
    counters: dict[str, int] = dataclasses.field(default_factory=dict)
    #: By section, why it cannot be read.
    problems: dict[str, str] = dataclasses.field(default_factory=dict)


def checkpoints_among(written: list[Path], name_of: Callable[[Path], str]) -> dict[str, Checkpoint]:
    """In the order in which they were written. One that has several files goes by the first of their names."""
    files = [path for path in written if path.is_file() and not path.is_symlink()]
    found, read = {}, set()
    # An optimizer's file comes last, since it is read with the weights beside it.
    for path in sorted(filter(_may_start_one, files), key=lambda path: (is_state(path.name), path)):
        if path not in read:
            checkpoint, parts = _read(path, name_of(path))
            read.update(parts)
            if checkpoint.tensors or (checkpoint.problems and not is_state(path.name)):
                found[path] = checkpoint
    return {found[path].name: found[path] for path in files if path in found}


def _may_start_one(path: Path) -> bool:
    if path.name == MANIFEST or starts_a_checkpoint(path.name):
        return True
    if path.suffix == ".distcp" or (path.parent / MANIFEST).exists() or not path.stat().st_size:
        return False
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return any(name.endswith("data.pkl") for name in archive.namelist())
    with contextlib.suppress(ShardingError):
        return is_safetensors(path) or is_archive(path)
    return False


def _read(path: Path, name: str) -> tuple[Checkpoint, list[Any]]:
    """It, and its files."""
    checkpoint = Checkpoint(name, path.stat().st_mtime)
    try:
        contents = survey_checkpoint(path, Hints())
        if path in contents.files or path.name == MANIFEST:
            _fill(checkpoint, contents)
            return checkpoint, list(contents.files)
    except ShardingError as error:
        checkpoint.problems[MODEL] = str(error)
    # It has no weights, or only this rank's.
    with contextlib.suppress(ShardingError):
        checkpoint.tensors, checkpoint.problems = dict(_entries(UNNAMED, "", read_file(path))), {}
    return checkpoint, [path]


def _fill(checkpoint: Checkpoint, contents: Contents) -> None:
    states = {key: record.state for key, record in contents.optimizers.items()}
    for section, tree, problem in (
        (MODEL, contents.tensors, contents.weights_problem),
        (OPTIMIZER, states, contents.optimizer_problem),
    ):
        if problem is None:
            checkpoint.tensors.update(_entries(section, "", tree))
        else:
            checkpoint.problems[section] = str(problem)
    # Beside the weights lie averages of them, and also logs of times and memory, which no two runs share.
    kinds = {(each.shape, each.dtype) for each in contents.tensors.values()}
    extras = _entries(EXTRA, "", contents.extras[0])
    checkpoint.tensors.update((key, each) for key, each in extras if (each.shape, each.dtype) in kinds)
    if OPTIMIZER in checkpoint.problems and contents.ranks == 1:
        for file in contents.files:
            with contextlib.suppress(ShardingError):
                checkpoint.tensors.update(_entries(UNNAMED, "", _optimizers_in(read_file(file))))
    if isinstance(contents.extras[0], dict):
        checkpoint.counters = counters_in(contents.extras[0])


def _optimizers_in(tree: Any) -> Any:
    return tree if isinstance(tree, dict) and "param_groups" in tree else split(tree).optimizers


def _entries(section: str, name: str, tree: Any) -> Iterator[tuple[tuple[str, str], Entry]]:
    if isinstance(tree, (Mapping, list, tuple)):
        for key, item in tree.items() if isinstance(tree, Mapping) else enumerate(tree):
            yield from _entries(section, f"{name}/{key}".lstrip("/"), item)
    # Other whole numbers are the states of generators and samplers.
    elif isinstance(tree, StoredTensor) and (section == MODEL or tree.dtype.is_floating_point):
        starts = range(0, tree.numel, _PART_ELEMENTS)
        parts = (summarise(tree.read(at, min(at + _PART_ELEMENTS, tree.numel)), at).tolist() for at in starts)
        yield (section, name), Entry(Summary.of_parts(tree.numel, parts), tree.dtype, tree.shape)
