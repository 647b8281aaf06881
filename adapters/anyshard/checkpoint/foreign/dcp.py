"""Reads torch's distributed checkpoint, from any release, as the nested dict that was saved."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint.contents import StoredTensor
from anyshard.checkpoint.foreign.archive import read_archive
from anyshard.checkpoint.foreign.assembled import from_boxes
from anyshard.checkpoint.foreign.pretrained import is_safetensors
from anyshard.checkpoint.foreign.records import MAX_DEPTH, size_of
from anyshard.checkpoint.foreign.unpickle import MAX_BYTES, fields_of, unpickle
from anyshard.checkpoint.foreign.views import View, as_shape
from anyshard.checkpoint.hints import Shape
from anyshard.checkpoint.manifest import damaged, inside, missing, reading
from anyshard.checkpoint.tensorfile import dtype_named
from anyshard.errors import ShardingError

METADATA = ".metadata"
#: Without collectives, each rank writes its own metadata.
DCP_FILE = re.compile(r"(__[0-9]+)?\.metadata|__[0-9]+_[0-9]+\.distcp")
_MAX_LIST_GAP = 1 << 16

_Place = tuple[Path, int, int]


class _Chunk(StoredTensor):
    """An archive of one tensor. It is opened on first use, as a rank needs few of them."""

    def __init__(self, shape: Shape, dtype: torch.dtype, place: _Place) -> None:
        self.shape, self.dtype, self._place = shape, dtype, place
        if self.nbytes > place[2]:
            self._view  # noqa: B018  (only an expanded tensor is larger than its archive, so check now)

    @functools.cached_property
    def _view(self) -> View:
        view = read_archive(*self._place)
        if not isinstance(view, View) or (view.shape, view.dtype) != (self.shape, self.dtype):
            raise damaged(self._place[0], f"byte {self._place[1]:,} starts another tensor than {METADATA} says")
        return view

    def fill(self, target: memoryview, start: int) -> None:
        self._view.fill(target, start)


class _List(dict[int, Any]):
    """A list whose items arrive in any order."""


def read_dcp(folder: Path) -> tuple[dict[str, Any], list[Path]]:
    shared = folder / METADATA
    sources = [shared] if shared.exists() else sorted(folder.glob(f"__*{METADATA}"))
    if not sources:
        raise ShardingError(f"{missing(shared)} Its name is hidden, so `cp folder/*` leaves it behind.")
    items: dict[str, list[Any]] = {}
    places: dict[tuple[str, Shape | None], _Place] = {}
    paths: dict[str, Any] = {}
    ends: dict[Path, int] = {}
    for source in sources:
        with reading(source):
            if source.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES:,} bytes")
            metadata = unpickle(source.read_bytes())[0].fields
            for key, item in fields_of(metadata["state_dict_metadata"]).items():
                items.setdefault(f"{key:s}", []).append(item)
            paths.update(fields_of(metadata.get("planner_data")))
            places.update(_places(folder, metadata["storage_data"], ends))
    for path, end in ends.items():
        if (size := path.stat().st_size) != end:
            if is_safetensors(path):
                raise ShardingError(f"{str(path)!r} stores its chunks as safetensors. Save with the default storage.")
            raise damaged(path, f"it has {size:,} bytes in place of {end:,}, so it is cut short or from another save")
    tree: dict[str, Any] = {}
    with reading(sources[0]):
        for key, parts in items.items():
            is_bytes = parts[0].kind == "BytesStorageMetadata"
            _put(
                tree,
                paths.get(key, (key,)),
                read_archive(*places[key, None]) if is_bytes else _tensor(key, parts, places),
            )
        return _with_lists(tree), [*sources, *ends]


def _places(folder: Path, storage: Any, ends: dict[Path, int]) -> dict[tuple[str, Shape | None], _Place]:
    places = {}
    path_of = functools.cache(functools.partial(inside, folder))
    for index, record in storage.items():
        place, offsets = record.fields, index.fields.get("offset")
        if place.get("transform_descriptors"):
            raise ShardingError(
                f"{str(folder)!r} was written through an extension, such as compression. Turn it into one file with "
                "`python -m torch.distributed.checkpoint.format_utils dcp_to_torch`, and use that."
            )
        path, (start,), (size,) = (
            path_of(place["relative_path"]),
            as_shape([place["offset"]]),
            as_shape([place["length"]]),
        )
        ends[path] = max(ends.get(path, 0), start + size)
        places[f"{index.fields['fqn']:s}", None if offsets is None else size_of(offsets)] = (path, start, size)
    return places


def _tensor(key: str, parts: list[Any], places: dict[tuple[str, Shape | None], _Place]) -> StoredTensor:
    properties = parts[0].fields["properties"]
    dtype = dtype_named((properties.fields.get("dtype") or properties.state[0]).kind)
    chunks = [
        (size_of(c.fields["offsets"]), size_of(c.fields["sizes"])) for part in parts for c in part.fields["chunks"]
    ]
    boxes = [(at, _Chunk(shape, dtype, places[key, at])) for at, shape in dict.fromkeys(chunks) if all(shape)]
    whole = from_boxes(size_of(parts[0].fields["size"]), dtype, boxes)
    if whole is None:
        raise ValueError(f"it lists only some ranks' pieces of {key!r}")
    return whole


def _put(tree: dict[Any, Any], path: Any, value: Any) -> None:
    if len(path) > MAX_DEPTH or not all(type(key) in (str, int) for key in path):
        raise ValueError(f"a key is no path of at most {MAX_DEPTH} names")
    for key, following in zip(path, path[1:]):
        tree = tree.setdefault(key, _List() if type(following) is int else {})
    tree[path[-1]] = value


def _with_lists(tree: Any) -> Any:
    if type(tree) is _List:
        if max(tree) > len(tree) + _MAX_LIST_GAP:
            raise ValueError("a list lacks most of its items")
        return [_with_lists(tree.get(index, {})) for index in range(max(tree) + 1)]
    return {key: _with_lists(item) for key, item in tree.items()} if type(tree) is dict else tree
