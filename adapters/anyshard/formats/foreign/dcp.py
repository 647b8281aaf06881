"""Reads torch's distributed checkpoint, from any release, as the nested dict that was saved."""

from __future__ import annotations

import functools
import re
import threading
from typing import Any, Callable, NamedTuple

from anyshard.errors import ShardingError
from anyshard.formats.contents import StoredTensor
from anyshard.formats.equality import same_bits
from anyshard.formats.foreign import zstd
from anyshard.formats.foreign.archive import read_archive
from anyshard.formats.foreign.assembled import from_boxes
from anyshard.formats.foreign.conventions import names_a_parameter
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.records import MAX_DEPTH, size_of
from anyshard.formats.foreign.tensorfiles import read_safetensors
from anyshard.formats.foreign.unpickle import MAX_BYTES, fields_of, unpickle
from anyshard.formats.foreign.views import StridedTensor, as_shape
from anyshard.formats.hints import Shape
from anyshard.formats.manifest import damaged, inside, missing, reading
from anyshard.formats.storage import Location, names_in

METADATA = ".metadata"
#: Without collectives, each rank writes its own metadata.
DCP_FILE = re.compile(r"(__[0-9]+)?\.metadata|__[0-9]+_[0-9]+\.distcp")
_MAX_LIST_GAP = 1 << 16
# What an archive has beside its tensor, and what an item that is no tensor may unpack to.
_ARCHIVE_BYTES, _MAX_VALUE_BYTES = 1 << 16, 1 << 28
_UNPACKED_KEPT = 64


class _ByteRange(NamedTuple):
    path: Location
    start: int
    size: int
    is_compressed: bool

    def read(self, limit: int) -> Any:
        if not self.is_compressed:
            return read_archive(self.path, self.start, self.size)
        with reading(self.path):
            unpacked = zstd.Unpacked(self.path, self.start, self.size, limit)
        return read_archive(unpacked, 0, unpacked.size)


#: By key and offsets. Without collectives, every rank that has an item saves it.
_Places = dict[tuple[str, "Shape | None"], list[_ByteRange]]


class _Chunk(StoredTensor):
    """An archive of one tensor. It is opened on first use, as a rank needs few of them."""

    def __init__(
        self, shape: Shape, dtype_name: str, place: _ByteRange, unpack: Callable[[_Chunk], StridedTensor]
    ) -> None:
        self.shape, self.dtype_name, self._place, self._unpack = shape, dtype_name, place, unpack
        self._lock = threading.Lock()
        self._view: StridedTensor | None = None
        if self.nbytes > place.size and not place.is_compressed:
            self._view = self.open()  # only an expanded tensor is larger than its archive, so check now

    def open(self) -> StridedTensor:
        view = self._place.read(self.nbytes + _ARCHIVE_BYTES)
        if not isinstance(view, StridedTensor) or (view.shape, view.dtype_name) != (self.shape, self.dtype_name):
            raise damaged(self._place.path, f"byte {self._place.start:,} starts another tensor than {METADATA} says")
        return view

    def fill(self, target: memoryview, start: int) -> None:
        with self._lock:
            if self._view is None and not self._place.is_compressed:
                self._view = self.open()
            view = self._view or self._unpack(self)
        view.fill(target, start)


class _List(dict[int, Any]):
    """A list whose items arrive in any order."""


def read_dcp(folder: Location) -> tuple[dict[str, Any], list[Location]]:
    with reading(folder):
        names = [name for name in names_in(folder) if DCP_FILE.fullmatch(name) and name.endswith(METADATA)]
    sources = [
        folder / name for name in ([METADATA] if METADATA in names else sorted(names, key=lambda n: (len(n), n)))
    ]
    if not sources:
        raise ShardingError(f"{missing(folder / METADATA)} Its name is hidden, so `cp folder/*` leaves it behind.")
    items: dict[str, list[Any]] = {}
    places: _Places = {}
    paths: dict[str, Any] = {}
    for source in sources:
        with reading(source):
            if source.stat().st_size > MAX_BYTES:
                raise ValueError(f"it is over {MAX_BYTES:,} bytes")
            metadata = unpickle(source.read_bytes())[0].fields
            for key, item in fields_of(metadata["state_dict_metadata"]).items():
                items.setdefault(f"{key:s}", []).append(item)
            paths.update(fields_of(metadata.get("planner_data")))
            _add_places(places, folder, metadata["storage_data"])
    tree: dict[str, Any] = {}
    with reading(sources[0]):
        values = {key for key, parts in items.items() if parts[0].kind == "BytesStorageMetadata"}
        files = _open_files(places, values)
        unpack = functools.lru_cache(_UNPACKED_KEPT)(_Chunk.open)

        def chunk(key: str, at: Shape, shape: Shape, dtype_name: str) -> StoredTensor:
            copies = []
            for place in places[key, at]:
                blob = files[place.path]
                copies.append(_Chunk(shape, dtype_name, place, unpack) if blob is None else blob[key, at])
                if (copies[-1].shape, copies[-1].dtype_name) != (shape, dtype_name):
                    raise damaged(place.path, f"its piece of {key!r} is another than {METADATA} says")
                if names_a_parameter(key) and not same_bits(copies[0], copies[-1]):
                    raise RankFiles((places[key, at][0].path, place.path)).differing(1, key)
            return copies[0]

        for key, parts in items.items():
            value = places[key, None][0].read(_MAX_VALUE_BYTES) if key in values else _tensor(key, parts, chunk)
            _put(tree, paths.get(key, (key,)), value)
        return _with_lists(tree), [*sources, *files]


def _add_places(places: _Places, folder: Location, storage: Any) -> None:
    path_of = functools.cache(functools.partial(inside, folder))
    for index, record in storage.items():
        place, offsets = record.fields, index.fields.get("offset")
        transforms = list(place.get("transform_descriptors") or ())
        if transforms not in ([], [zstd.DESCRIPTOR]):
            raise ShardingError(
                f"{str(folder)!r} was written through the extensions {transforms}, and only zstd can be undone here. "
                "Load it with those extensions, and save it without them."
            )
        (start,), (size,) = as_shape([place["offset"]]), as_shape([place["length"]])
        key = f"{index.fields['fqn']:s}", None if offsets is None else size_of(offsets)
        places.setdefault(key, []).append(_ByteRange(path_of(place["relative_path"]), start, size, bool(transforms)))


def _open_files(places: _Places, values: set[str]) -> dict[Location, dict[tuple[str, Shape], StoredTensor] | None]:
    """For a file in safetensors form, its pieces. Nothing marks that form: its tensors follow its other values."""
    ends: dict[Location, list[int]] = {}
    for (key, _), copies in places.items():
        for place in copies:
            end = ends.setdefault(place.path, [0, 0])
            end[key in values] = max(end[key in values], place.start + place.size)
    files: dict[Location, dict[tuple[str, Shape], StoredTensor] | None] = {}
    for path, (tensors_end, values_end) in ends.items():
        size, end_of_all = path.stat().st_size, max(tensors_end, values_end)
        files[path] = None
        if size != end_of_all:
            with reading(path), path.open("rb") as file:
                file.seek(values_end)
                if file.read(9)[4:] != b"\0\0\0\0{":
                    cause = f"it has {size:,} bytes in place of {end_of_all:,}, so it is cut short or from another save"
                    raise damaged(path, cause)
                tensors, offsets = read_safetensors(path, values_end)
                files[path] = {(key, offsets[key]): tensor for key, tensor in tensors.items()}
    for (key, at), copies in places.items():
        for place in copies:
            if (blob := files[place.path]) is not None and key not in values and (key, at) not in blob:
                raise damaged(place.path, f"it lacks the piece of {key!r} that {METADATA} lists")
    return files


def _tensor(key: str, parts: list[Any], chunk: Callable[[str, Shape, Shape, str], StoredTensor]) -> StoredTensor:
    properties = parts[0].fields["properties"]
    dtype_name = (properties.fields.get("dtype") or properties.state[0]).kind
    chunks = [
        (size_of(c.fields["offsets"]), size_of(c.fields["sizes"])) for part in parts for c in part.fields["chunks"]
    ]
    boxes = [(at, chunk(key, at, shape, dtype_name)) for at, shape in dict.fromkeys(chunks) if all(shape)]
    whole = from_boxes(size_of(parts[0].fields["size"]), dtype_name, boxes)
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
