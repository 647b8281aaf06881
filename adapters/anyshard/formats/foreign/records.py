"""Turns what the unpickler found into plain values, tensors on disk and inert descriptions of all else."""

from __future__ import annotations

import collections
import contextlib
import importlib
import struct
from pathlib import Path
from typing import Any, Callable

from anyshard.errors import ShardingError
from anyshard.formats.contents import StateDict
from anyshard.formats.dtypes import WIDTHS, dtype_named
from anyshard.formats.foreign.spread import RankPart
from anyshard.formats.foreign.unpickle import Record, fields_of
from anyshard.formats.foreign.views import Storage, StridedTensor, as_shape
from anyshard.formats.hints import dotted

#: The key under which an inert record has the name of its class.
CLASS = "__class__"
MAX_DEPTH = 60
_RECORD_DEPTH = 30
#: How many values a pickle may unfold to beyond four per byte, by referring to a container many times.
MAX_REPEATED_VALUES = 1 << 18

STORAGE_DTYPES = {
    **{"Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16"},
    **{"Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Bool": "bool"},
    **{"ComplexFloat": "complex64", "ComplexDouble": "complex128"},
    **{"QInt8": "int8", "QUInt8": "uint8", "QInt32": "int32", "Untyped": "uint8"},
}
_NUMPY_SCALARS = dict(zip(("f8", "f4", "f2", "i8", "i4", "i2", "i1", "u8", "u4", "u2", "u1", "b1"), "dfeqihbQIHB?"))


class TypedStorage:
    def __init__(self, storage: Storage, kind: Record) -> None:
        self.storage, self.dtype_name = storage, STORAGE_DTYPES[kind.kind.removesuffix("Storage")]


def size_of(size: Any) -> tuple[int, ...]:
    return as_shape(size.args[0] if isinstance(size, Record) and size.args else size)


def is_unreadable_tensor(value: Any) -> bool:
    return type(value) is dict and str(value.get(CLASS)).startswith(("torch._utils._rebuild", "torch._tensor._rebuild"))


def as_versions(metadata: Any) -> dict[str, dict[str, Any]]:
    """What any format can hold of a state dict's `_metadata`, which in torch's own modules is all of it."""
    entries = metadata.items() if isinstance(metadata, dict) else ()
    return {path: _plain_data(each) for path, each in entries if type(path) is str and isinstance(each, dict)}


def _plain_data(entries: dict[Any, Any]) -> dict[str, Any]:
    """`spectral_norm` has its versions in a dict of its own."""
    return {
        key: _plain_data(value) if isinstance(value, dict) else value
        for key, value in entries.items()
        if type(key) is str and (type(value) in (bool, int, float, str) or isinstance(value, dict))
    }


class Settler:
    """Settles the values of one pickle, of `size` bytes."""

    def __init__(self, size: int) -> None:
        self._budget = 4 * size + MAX_REPEATED_VALUES
        self._open: set[int] = set()
        self._described: set[Record] = set()

    def __call__(self, value: Any) -> Any:
        self._budget -= 1 + (len(value) >> 8 if type(value) in (str, bytes) else 0)
        if self._budget < 0:
            raise ValueError(f"it repeats more than {MAX_REPEATED_VALUES:,} values")
        if type(value) not in (dict, list, tuple, set, frozenset, Record, TypedStorage):
            return value
        if id(value) in self._open:
            return {CLASS: value.name if type(value) is Record else type(value).__name__}
        if len(self._open) >= MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
        self._open.add(id(value))
        try:
            return self._container(value)
        finally:
            self._open.remove(id(value))

    def _container(self, value: Any) -> Any:
        if type(value) is dict:
            return {self._key(key): self(item) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(map(self, value))
        if type(value) is TypedStorage:
            return StridedTensor(value.storage, "uint8", [value.storage.size])
        return self._record(value) if type(value) is Record else type(value)(map(self._key, value))

    def _key(self, key: Any) -> Any:
        settled = self(key)
        try:
            hash(settled)
        except TypeError:
            return repr(settled)
        return settled

    def _record(self, record: Record) -> Any:
        if record.args is None:
            is_dtype = record.name == f"torch.{record.kind}" and record.kind in WIDTHS
            return dtype_named(record.kind) if is_dtype else {CLASS: record.name}
        if (tensor := _tensor(record)) is not None:
            return tensor
        if "_parameters" in record.fields and "_modules" in record.fields:
            return self._module(record)
        if record.kind == "OrderedDict" and record.args:  # as Python 2 wrote it
            return {self._key(key): self(item) for key, item in record.args[0]}
        if record.kind == "OrderedDict" and "_metadata" in record.fields:
            state = StateDict(self(record.entries or {}))
            state.versions = as_versions(self(record.fields["_metadata"]))
            return state
        if record.entries is not None or record.kind in ("OrderedDict", "defaultdict"):
            return self(record.entries or {})
        if record.items is not None:
            return self(record.items)
        if build := _KNOWN.get(record.name.replace("__builtin__", "builtins").replace("._local", "")):
            with contextlib.suppress(TypeError):
                return build(*map(self, record.args))
        if record.name.startswith("numpy.") and (array := self._numpy(record)) is not None:
            return array
        return self._describe(record)

    def _describe(self, record: Record) -> dict[str, Any]:
        """Configs refer to their parents and to each other, so each is spelled out once, and only so deep."""
        description: dict[str, Any] = {CLASS: record.name}
        if record not in self._described and len(self._open) < _RECORD_DEPTH:
            self._described.add(record)
            if record.args:
                description["args"] = self(list(record.args))
            if record.state is not None:
                description["state"] = self(record.fields or record.state)
        return description

    def _module(self, module: Record) -> dict[str, Any]:
        """The state dict of a module that was pickled whole."""
        fields = module.fields
        transient = self(fields.get("_non_persistent_buffers_set", ()))
        own = {**fields_of(fields["_parameters"]), **fields_of(fields["_buffers"])}
        state = {name: self(each) for name, each in own.items() if each is not None and name not in transient}
        for name, child in fields_of(fields["_modules"]).items():
            state.update({dotted(name, key): each for key, each in (self(child) or {}).items()})
        return state

    def _numpy(self, record: Record) -> Any:
        assert record.args is not None
        if record.kind == "scalar" and (code := _NUMPY_SCALARS.get(record.args[0].args[0])):
            return struct.unpack(record.args[0].state[1].replace("|", "<") + code, self._bytes(record.args[1]))[0]
        if record.kind == "_reconstruct":
            _, shape, dtype, is_fortran, data = record.state
        elif record.kind == "_frombuffer" and len(record.args) == 4:
            data, dtype, shape, order = record.args
            is_fortran = order == "F"
        else:
            return None
        if dtype.args[0] in _NUMPY_SCALARS:
            with contextlib.suppress(ImportError):
                flat = importlib.import_module("numpy").frombuffer(self._bytes(data), dtype.state[1] + dtype.args[0])
                return flat.reshape(as_shape(shape), order="F" if is_fortran else "C").copy()
        return None

    def _bytes(self, data: Any) -> Any:
        return data.encode("latin-1") if isinstance(data, str) else self(data)


_KNOWN: dict[str, Callable[..., Any]] = {
    "torch.Size": tuple,
    "builtins.set": set,
    "builtins.frozenset": frozenset,
    "builtins.complex": complex,
    "builtins.bytes": lambda: b"",
    "_codecs.encode": lambda text, encoding: str.encode(text, "latin-1"),
    "collections.Counter": lambda counts: collections.Counter({**counts}),
    "pathlib.PosixPath": Path,
}


def _tensor(record: Record) -> StridedTensor | RankPart | None:
    """None for what is no tensor, or is sparse, quantised, without data or of another subclass."""
    if not record.name.startswith("torch._") or not record.args:
        return None
    kind, args, state = record.kind, record.args, None
    if kind.startswith("_rebuild_parameter"):
        inner = args[0]
        return _tensor(inner) if type(inner) is Record and not inner.kind.startswith("_rebuild_parameter") else None
    if kind.startswith("_rebuild_from_type"):
        kind, subclass, args, state = args[0].kind, args[1].kind, args[2], args[3]
        if subclass in ("DTensor", "ShardedTensor"):
            return (_dtensor if subclass == "DTensor" else _sharded_tensor)(args, state)
    if kind not in ("_rebuild_tensor", "_rebuild_tensor_v2", "_rebuild_tensor_v3"):
        return None
    typed, offset, shape, strides = args[:4]
    dtype, flags = (args[6].kind, args[7:]) if kind.endswith("v3") else (typed.dtype_name, args[6:])
    if flags and any(fields_of(flags[0]).values()):  # conjugated or negated lazily
        return None
    return StridedTensor(typed.storage, dtype, size_of(shape), offset, strides)


def _local(record: Record) -> StridedTensor:
    view = _tensor(record)
    if not isinstance(view, StridedTensor):
        raise ShardingError("The checkpoint shards a tensor subclass, which cannot be read without running its code.")
    return view


def _dtensor(args: tuple[Any, ...], state: Any) -> RankPart:
    fields = fields_of(state)
    spec, shape = fields["_spec"].fields, size_of(args[2])
    coordinates: dict[int, int] = {}
    for placement, coordinate in zip(spec["placements"], spec["mesh"].fields["_coordinate_on_dim"]):
        if placement.kind != "Replicate":
            dimension = range(len(shape))[placement.fields["dim"]] if placement.kind == "Shard" else None
            if dimension is None or dimension in coordinates:
                raise ShardingError(
                    f"The checkpoint has a DTensor placed as {[each.kind for each in spec['placements']]}. In per-rank "
                    "files, only Replicate and one Shard per dimension can be joined. Use a distributed checkpoint."
                )
            coordinates[dimension] = coordinate
    position = as_shape(coordinates.get(dimension, 0) for dimension in range(len(shape)))
    return RankPart(shape, args[1].kind, position, [(None, _local(fields["_local_tensor"]))])


def _sharded_tensor(args: tuple[Any, ...], state: Any) -> RankPart:
    shards, metadata, group = state[:3]
    dtype, _, requires_grad = metadata.fields["tensor_properties"].state[:3]
    boxes = [(size_of(s.fields["metadata"].fields["shard_offsets"]), _local(s.fields["tensor"])) for s in shards]
    rank, ranks = as_shape(group.fields[key] for key in ("local_rank", "local_world_size"))
    return RankPart(size_of(metadata.fields["size"]), dtype.kind, (rank,), boxes, ranks, not requires_grad)
