"""Writes torch's distributed checkpoint, with the metadata of the running torch."""

from __future__ import annotations

import io
import math
import pickle
from collections.abc import Iterator
from typing import Any

import torch

from anyshard.formats.contents import PART_ELEMENTS, Contents, StoredTensor, in_memory, map_leaves
from anyshard.formats.destination import require_room
from anyshard.formats.export.folder import OutputFolder
from anyshard.formats.export.tree import as_tree
from anyshard.formats.foreign.dcp import METADATA
from anyshard.formats.sink import Sink, write_file
from anyshard.versions import dcp

_DATA = "__0_0.distcp"


def write_dcp(contents: Contents, folder: OutputFolder) -> None:
    classes = dcp.metadata_classes()
    meant: dict[int, Any] = {}
    tree = as_tree(contents, keeps_versions=False)
    if not contents.has_extra:  # accelerate takes the weights out of their key only if there is no other
        del tree["extra"]
    flat, paths = dcp.flatten(_with_stand_ins(tree, meant))
    items, places = {}, {}
    size = sum(each.nbytes for each in meant.values() if isinstance(each, StoredTensor))
    require_room(folder.path, size)
    with Sink(folder.new_file(_DATA), size) as sink:
        for key, value in flat.items():
            if not isinstance(value, torch.Tensor):
                whole = in_memory(map_leaves(value, lambda leaf: meant.get(id(leaf), leaf)))
                items[key] = classes.BytesStorageMetadata()
                places[classes.MetadataIndex(key)] = classes.StorageInfo(_DATA, *_append(sink, whole))
                continue
            chunks = []
            for offsets, chunk in _chunks(meant[id(value)]) if value.is_meta else [((0,) * value.ndim, value)]:
                places[classes.MetadataIndex(key, offsets)] = classes.StorageInfo(_DATA, *_append(sink, chunk))
                chunks.append(classes.ChunkStorageMetadata(torch.Size(offsets), chunk.shape))
            items[key] = classes.TensorStorageMetadata(classes.TensorProperties(value.dtype), value.shape, chunks)
    write_file(folder.new_file(METADATA), pickle.dumps(classes.Metadata(items, paths, places), protocol=4))


def _with_stand_ins(value: Any, meant: dict[int, Any]) -> Any:
    """torch's flattening knows only real tensors, and drops an empty dict."""
    if isinstance(value, StoredTensor) or (type(value) is dict and not value):
        stand_in = object() if isinstance(value, dict) else torch.empty(value.shape, dtype=value.dtype, device="meta")
        meant[id(stand_in)] = value
        return stand_in
    if type(value) is dict:
        return {key: _with_stand_ins(item, meant) for key, item in value.items()}
    return type(value)(_with_stand_ins(item, meant) for item in value) if type(value) in (list, tuple) else value


def _chunks(tensor: StoredTensor) -> Iterator[tuple[tuple[int, ...], torch.Tensor]]:
    """torch reads a chunk whole, on every rank that needs a row of it."""
    if not tensor.shape or not tensor.numel:
        yield (0,) * len(tensor.shape), tensor.whole()
        return
    row = math.prod(tensor.shape[1:])
    rows = max(PART_ELEMENTS // row, 1)
    for index, part in enumerate(tensor.parts(rows * row)):
        yield (
            (index * rows, *(0 for _ in tensor.shape[1:])),
            torch.frombuffer(part, dtype=tensor.dtype).view(-1, *tensor.shape[1:]),
        )


def _append(sink: Sink, value: Any) -> tuple[int, int]:
    archive, start = io.BytesIO(), sink.position
    torch.save(value, archive)
    sink.write(archive.getvalue())
    return start, sink.position - start
