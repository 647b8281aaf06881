"""What writing torch's distributed checkpoint needs. It was private and had no nested dicts before torch 2.0."""

from __future__ import annotations

import types
from typing import Any

from anyshard.versions.release import TORCH, private

_PACKAGE = "torch.distributed.checkpoint" if TORCH >= (2, 0) else "torch.distributed._shard.checkpoint"
HAS_STATE_DICT_API = TORCH >= (2, 2)
_CLASSES = (
    *("Metadata", "MetadataIndex", "TensorProperties"),
    *("TensorStorageMetadata", "BytesStorageMetadata", "ChunkStorageMetadata"),
)


def metadata_classes() -> types.SimpleNamespace:
    classes = {name: private(f"{_PACKAGE}.metadata", name) for name in _CLASSES}
    return types.SimpleNamespace(**classes, StorageInfo=private(f"{_PACKAGE}.filesystem", "_StorageInfo"))


def flatten(tree: dict[str, Any]) -> tuple[dict[str, Any], dict[str, tuple[Any, ...]]]:
    """The values and their paths, by the keys that this release looks for. Each stops at another depth."""
    if TORCH >= (2, 0):
        return private(f"{_PACKAGE}._nested_dict", "flatten_state_dict")(tree)  # type: ignore[no-any-return]
    values, paths = {}, {}
    waiting: list[tuple[tuple[Any, ...], Any]] = [((key,), value) for key, value in tree.items()]
    for path, value in waiting:
        if isinstance(value, dict) and value and all(isinstance(key, str) for key in value):
            waiting += [((*path, key), item) for key, item in value.items()]
        else:
            values[".".join(path)], paths[".".join(path)] = value, path
    return values, paths
