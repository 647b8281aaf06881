"""Writes what `torch.save` would, with only a part of one tensor in memory, and with no need of torch."""

from __future__ import annotations

import itertools
import math
import pickle
import struct
import sys
import zipfile
from collections.abc import Iterator
from typing import Any

from anyshard.formats.contents import Contents, StateDict, StoredTensor, as_stored
from anyshard.formats.destination import require_room
from anyshard.formats.export.tree import as_tree
from anyshard.formats.foreign.records import STORAGE_DTYPES
from anyshard.formats.memory import is_tensor
from anyshard.formats.sink import Sink
from anyshard.formats.storage import Location
from anyshard.formats.streaming import stream

# torch takes any name for the folder in the archive, and gives it the file's own.
_ARCHIVE = "written-by-anyshard"
#: What a file of ours has after its first entry's header.
SIGNATURE = f"{_ARCHIVE}/".encode()
_ALIGNMENT = 64  # torch.load(mmap=True) uses the bytes where they lie
_STORAGE_CLASSES = {name: f"{kind}Storage" for kind, name in reversed(STORAGE_DTYPES.items())}


def _named(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


_ORDERED_DICT = _named("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE


class _Pickler:
    """For the few types of `as_tree`. Python's own imports each class that it names."""

    def __init__(self) -> None:
        self.storages: list[StoredTensor] = []
        self._keys: dict[int, int] = {}

    def __call__(self, value: Any) -> bytes:
        if isinstance(value, StoredTensor) or is_tensor(value):
            return self._tensor(value)
        if isinstance(value, dict):
            items = pickle.MARK + b"".join(map(self, itertools.chain(*value.items()))) + pickle.SETITEMS
            if isinstance(value, StateDict) and value.versions:
                return _ORDERED_DICT + items + self({"_metadata": value.versions}) + pickle.BUILD
            return pickle.EMPTY_DICT + items
        if isinstance(value, (list, tuple)):
            items = pickle.MARK + b"".join(map(self, value))
            return items + pickle.TUPLE if isinstance(value, tuple) else pickle.EMPTY_LIST + items + pickle.APPENDS
        if isinstance(value, str):
            text = value.encode("utf-8", "surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
        return pickle.dumps(value, 2)[2:-1]  # None or a number, without the protocol's mark and the stop

    def _tensor(self, value: Any) -> bytes:
        if id(value) in self._keys:  # tied
            return pickle.LONG_BINGET + struct.pack("<I", self._keys[id(value)])
        key, tensor = self._keys.setdefault(id(value), len(self.storages)), as_stored(value)
        self.storages.append(tensor)
        shape, kind = tensor.shape, _STORAGE_CLASSES.get(tensor.dtype_name)
        strides = tuple(math.prod(max(length, 1) for length in shape[at + 1 :]) for at in range(len(shape)))
        return b"".join(
            (
                _named("torch._utils", "_rebuild_tensor_v2" if kind else "_rebuild_tensor_v3") + pickle.MARK,
                pickle.MARK + self("storage"),
                _named("torch", kind) if kind else _named("torch.storage", "UntypedStorage"),
                *map(self, (str(key), "cpu", tensor.numel if kind else tensor.nbytes)),
                pickle.TUPLE + pickle.BINPERSID,
                *map(self, (0, shape, strides, False)),
                _ORDERED_DICT + (b"" if kind else _named("torch", tensor.dtype_name)),
                pickle.TUPLE + pickle.REDUCE + pickle.LONG_BINPUT + struct.pack("<I", key),
            )
        )


class _Stream:
    """A file that cannot seek, so that zipfile puts each checksum after its data, as torch does."""

    def __init__(self, sink: Sink) -> None:
        self._sink = sink

    def write(self, data: bytes | memoryview) -> int:
        self._sink.write(data)
        return len(data)

    def flush(self) -> None:
        """The sink does that when it closes."""


def write_torch_file(contents: Contents, path: Location) -> None:
    pickler, tree = _Pickler(), as_tree(contents, keeps_versions=True)
    pickled = pickle.PROTO + b"\x02" + pickler(tree) + pickle.STOP
    size = len(pickled) + sum(tensor.nbytes for tensor in pickler.storages)
    require_room(path.parent, size)
    with Sink(path, size) as sink, zipfile.ZipFile(_Stream(sink), "w") as archive:  # type: ignore[call-overload]
        for name, data in (("data.pkl", pickled), ("byteorder", sys.byteorder), ("version", "3\n")):
            archive.writestr(zipfile.ZipInfo(f"{_ARCHIVE}/{name}"), data)
        empty: list[tuple[int, Iterator[Any]]] = [(k, iter(())) for k, t in enumerate(pickler.storages) if not t.nbytes]
        for key, parts in itertools.chain(empty, itertools.groupby(stream(pickler.storages), lambda part: part[0])):
            entry = zipfile.ZipInfo(f"{_ARCHIVE}/data/{key}")
            # 30 bytes of header, 20 for 64-bit sizes and 4 for the padding's own header.
            padding = -(sink.position + 30 + len(entry.filename) + 20 + 4) % _ALIGNMENT
            entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
            with archive.open(entry, "w", force_zip64=True) as file:
                for _, part in parts:
                    file.write(part)
