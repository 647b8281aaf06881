"""Changes to a checkpoint's contents on their way to another format. None reads more than it must."""

from __future__ import annotations

import dataclasses
from typing import Any, Callable

from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.formats.contents import Contents, StoredTensor, map_leaves
from anyshard.formats.dtypes import PACKED
from anyshard.formats.equality import same_bits
from anyshard.formats.hints import Outline, is_within
from anyshard.formats.memory import memory_of
from anyshard.formats.quantised import find_quantised


def tie_as_model(contents: Contents, outline: Outline) -> None:
    """Most formats store a tied weight twice, or under one of its names, and mark no tie."""
    names: dict[str, list[str]] = {}
    for name, first in outline.first_name.items():
        names.setdefault(first, []).append(name)
    for tied in names.values():
        stored = [contents.tensors[name] for name in tied if name in contents.tensors]
        if not all(same_bits(stored[0], other) for other in stored[1:]):
            contents.notes.append(f"The model ties {some_of(tied)}, but their saved values differ. They stay apart.")
        elif stored:
            contents.tensors.update(dict.fromkeys(tied, stored[0]))


def selected(contents: Contents, child: str) -> Contents:
    """That child's weights, under its own names."""
    prefix = f"{child}."

    def within(table: dict[str, Any]) -> dict[str, Any]:
        return {name.removeprefix(prefix): value for name, value in table.items() if name.startswith(prefix)}

    def versions_within(versions: dict[str, Any]) -> dict[str, Any]:
        return {path[len(prefix) :]: each for path, each in versions.items() if is_within(path, child)}

    if not within(contents.tensors):
        paths = [name.split(".") for name in contents.tensors]
        children = dict.fromkeys(".".join(path[:depth]) for path in paths for depth in range(1, len(path)))
        hint = did_you_mean(child, children) or f" It has {some_of(dict.fromkeys(path[0] for path in paths), 8)}."
        raise ShardingError(f"--select {child!r} is no child with weights in the checkpoint.{hint}")
    return dataclasses.replace(
        contents,
        tensors=within(contents.tensors),
        optimizers={},
        module_state=within(contents.module_state),
        omitted=list(within(dict.fromkeys(contents.omitted))),
        versions=versions_within(contents.versions),
        own_versions=versions_within(contents.own_versions),
    )


class _Cast(StoredTensor):
    def __init__(self, source: StoredTensor, dtype_name: str, name: str) -> None:
        self.shape, self.dtype_name, self._source, self._name = source.shape, dtype_name, source, name

    def fill(self, target: memoryview, start: int) -> None:
        width = self.width
        source = self._source.read(start // width, (start + len(target)) // width)
        cast = source.to(self.dtype)
        if cast.isinf().any() and (cast.isinf() & source.double().isfinite()).any():
            raise ShardingError(
                f"{self._name!r} has values too large for {self.dtype}. Use a wider --dtype, such as bf16."
            )
        target[:] = memory_of(cast)


def cast(contents: Contents, dtype_name: str) -> Contents:
    """Float weights and buffers, as `model.to(dtype)` does. Optimizer state keeps its precision."""
    if quantised := find_quantised(contents):
        raise ShardingError(
            f"The checkpoint has quantised weights, such as {quantised!r}, which a cast would spoil. Drop --dtype."
        )
    tensors: dict[str, StoredTensor] = {}
    for name, first in contents.first_names().items():
        tensor = contents.tensors[name]
        changes = "float" in tensor.dtype_name and tensor.dtype_name not in (dtype_name, PACKED)
        tensors[name] = tensors.get(first) or (_Cast(tensor, dtype_name, name) if changes else tensor)
    if packed := [name for name, tensor in tensors.items() if tensor.dtype_name == PACKED]:
        contents.notes.append(f"{some_of(packed, 3)} stay {PACKED}: a cast would change their shapes.")
    return dataclasses.replace(contents, tensors=tensors)


class _Watched(StoredTensor):
    def __init__(self, source: StoredTensor, advance: Callable[[int], None]) -> None:
        self.shape, self.dtype_name, self._source, self._advance = source.shape, source.dtype_name, source, advance

    def fill(self, target: memoryview, start: int) -> None:
        self._source.fill(target, start)
        self._advance(len(target))


def watched(contents: Contents, advance: Callable[[int], None]) -> Contents:
    """Tells `advance` how many bytes of weights and optimizer state were just read."""
    wrapped: dict[int, StoredTensor] = {}

    def watch(leaf: Any) -> Any:
        return wrapped.setdefault(id(leaf), _Watched(leaf, advance)) if isinstance(leaf, StoredTensor) else leaf

    optimizers = {
        key: dataclasses.replace(record, state=map_leaves(record.state, watch))
        for key, record in contents.optimizers.items()
    }
    return dataclasses.replace(contents, tensors=map_leaves(contents.tensors, watch), optimizers=optimizers)
