"""Writes what `torch.save` would, with only a part of one tensor in memory."""

from __future__ import annotations

import dataclasses
import io
import math
import os
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint.contents import Contents, StoredTensor
from anyshard.checkpoint.export.tree import as_tree
from anyshard.checkpoint.foreign.records import STORAGE_DTYPES
from anyshard.checkpoint.tensorfile import Pending, memory_of, plain
from anyshard.config import dtype_name
from anyshard.versions.release import private

_ALIGNMENT = 64  # torch.load(mmap=True) uses the bytes where they lie
_STORAGE_CLASSES = {name: f"{kind}Storage" for kind, name in reversed(STORAGE_DTYPES.items())}


@dataclasses.dataclass
class _StorageReference:
    fields: tuple[Any, ...]


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=2)
        self.storages: list[Pending] = []

    def persistent_id(self, value: Any) -> Any:
        return value.fields if isinstance(value, _StorageReference) else None

    def reducer_override(self, value: Any) -> Any:
        """A tied tensor comes here once: the pickler remembers it."""
        if not isinstance(value, (StoredTensor, torch.Tensor)):
            return NotImplemented
        pending = (
            Pending.of(value) if isinstance(value, torch.Tensor) else Pending(value.dtype, value.shape, value.parts)
        )
        key, shape, kind = str(len(self.storages)), pending.shape, _STORAGE_CLASSES.get(dtype_name(pending.dtype))
        self.storages.append(pending)
        length = math.prod(shape) if kind else pending.nbytes
        storage = _StorageReference(("storage", getattr(torch, kind or "UntypedStorage"), key, "cpu", length))
        arguments: tuple[Any, ...] = (
            storage,
            0,
            shape,
            torch.empty(shape, device="meta").stride(),
            False,
            OrderedDict(),
        )
        if kind:
            return private(torch, "_utils._rebuild_tensor_v2"), arguments
        return private(torch, "_utils._rebuild_tensor_v3"), (*arguments, pending.dtype)


def write_torch_file(contents: Contents, path: Path) -> None:
    pickled = io.BytesIO()
    pickler = _Pickler(pickled)
    pickler.dump(as_tree(contents))
    with path.open("xb") as file:
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in (("data.pkl", pickled.getvalue()), ("byteorder", sys.byteorder), ("version", "3\n")):
                archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
            for key, pending in enumerate(pickler.storages):
                entry = zipfile.ZipInfo(f"archive/data/{key}")
                # 30 bytes of header, 20 for 64-bit sizes and 4 for the padding's own header.
                padding = -(file.tell() + 30 + len(entry.filename) + 20 + 4) % _ALIGNMENT
                entry.extra = struct.pack("<2sH", b"FB", padding) + bytes(padding)
                with archive.open(entry, "w", force_zip64=True) as stream:
                    for part in pending.parts():
                        stream.write(memory_of(plain(part)))
        file.flush()
        os.fsync(file.fileno())
