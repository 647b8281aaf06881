"""Python values as JSON, with no pickle. What JSON lacks is an object with a tag under "$"."""

from __future__ import annotations

import base64
import collections
import math
import pathlib
from collections.abc import Mapping
from typing import Any, Callable

from anyshard.errors import ShardingError
from anyshard.formats.contents import StoredTensor
from anyshard.formats.dtypes import dtype_named, name_of
from anyshard.formats.memory import is_instance, is_tensor, memory_of, plain

MAX_DEPTH = 64
_INLINE_BYTES = 64
_SEQUENCES: dict[str, Any] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_MAPPINGS: dict[str, Any] = {"counter": collections.Counter, "dict": dict}


def encode(value: Any, where: str, store: Callable[[Any], Any], depth: int = 0) -> Any:
    """`store` takes a large tensor, and returns the JSON value that finds it again."""
    if depth > MAX_DEPTH:
        raise ShardingError(f"{where[:80]} is nested more than {MAX_DEPTH} deep, or contains itself.")

    def inner(item: Any, key: object) -> Any:
        return encode(item, f"{where}[{key!r}]", store, depth + 1)

    if is_instance(value, "numpy", "ndarray", "generic") and value.dtype.kind in "biufc":
        if is_instance(value, "numpy", "generic"):
            return inner(value.item(), ())
        import torch

        data = inner(torch.from_numpy(value.flatten().view("uint8")), ())
        return {"$": "ndarray", "dtype": value.dtype.str, "shape": list(value.shape), "data": data}
    if isinstance(value, float) and not math.isfinite(value):
        return {"$": "float", "value": repr(value)}
    if value is None or isinstance(value, (bool, int, float, str)):
        return value
    if isinstance(value, StoredTensor):
        return {"$": "stored", "at": store(value)}
    if is_tensor(value) and str(value.layout) == "torch.strided" and not value.is_meta:
        if value.numel() * value.element_size() > _INLINE_BYTES:
            return {"$": "stored", "at": store(value)}
        data = base64.b64encode(memory_of(plain(value))).decode()
        return {"$": "tensor", "dtype": name_of(value.dtype), "shape": list(value.shape), "data": data}
    if isinstance(value, list):
        return [inner(item, index) for index, item in enumerate(value)]
    for tag, kind in _SEQUENCES.items():
        if isinstance(value, kind):
            return {"$": tag, "items": [inner(item, index) for index, item in enumerate(value)]}
    if isinstance(value, Mapping):
        tag = "counter" if isinstance(value, collections.Counter) else "dict"
        if tag == "dict" and all(isinstance(key, str) and key != "$" for key in value):
            return {key: inner(item, key) for key, item in value.items()}
        return {"$": tag, "items": [[inner(key, key), inner(item, key)] for key, item in value.items()]}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, complex):
        return {"$": "complex", "value": repr(value)}
    if is_instance(value, "torch", "dtype"):
        return {"$": "dtype", "value": name_of(value)}
    if isinstance(value, pathlib.PurePath):
        return {"$": "path", "value": str(value)}
    raise ShardingError(
        f"{where} is a {type(value).__name__}, which cannot be saved without pickle. Save numbers, strings, tensors, "
        "arrays and containers of them: an object's state_dict() or vars(), for example."
    )


_SCALARS: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "bytes": base64.b64decode,
    "dtype": dtype_named,
    "path": pathlib.Path,
}


def decode(tree: Any, fetch: Callable[[Any], Any], depth: int = 0) -> Any:
    if depth > MAX_DEPTH + 2:
        raise ValueError(f"a value is nested more than {MAX_DEPTH} deep")

    def inner(item: Any) -> Any:
        return decode(item, fetch, depth + 1)

    if isinstance(tree, list):
        return [inner(item) for item in tree]
    if not isinstance(tree, dict):
        return tree
    tag = tree.get("$")
    if tag is None:
        return {key: inner(item) for key, item in tree.items()}
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](map(inner, tree["items"]))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({inner(key): inner(item) for key, item in tree["items"]})
    if tag == "stored":
        return fetch(tree["at"])
    if tag == "tensor":
        import torch

        data, dtype = bytearray(base64.b64decode(tree["data"])), dtype_named(tree["dtype"])
        flat = torch.frombuffer(data, dtype=dtype).clone() if data else torch.empty(0, dtype=dtype)
        return flat.view(tree["shape"])
    if tag == "ndarray":
        return inner(tree["data"]).numpy().view(tree["dtype"]).reshape(tree["shape"])
    return _SCALARS[tag](tree["value"])
