"""Writes our format. Each rank writes one share; the first rank then joins them in a new manifest."""

from __future__ import annotations

import contextlib
import json
import math
import os
import secrets
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint import values
from anyshard.checkpoint.contents import StoredTensor
from anyshard.checkpoint.manifest import MANIFEST, OUR_FILE, read_manifest, seal
from anyshard.checkpoint.tensorfile import Pending, write_tensors
from anyshard.config import dtype_name
from anyshard.errors import ShardingError


def new_save_id() -> str:
    return secrets.token_hex(8)


def _stem(save_id: str, rank: int) -> str:
    return f"anyshard-{save_id}-rank{rank}"


class Share:
    """What one rank writes. `index` is its part of the manifest."""

    def __init__(self, save_id: str, rank: int, copies: bool = False) -> None:
        self._stem, self._copies = _stem(save_id, rank), copies
        self._pending: dict[str, Pending] = {}
        self._ranges: dict[str, dict[str, Any]] = {}
        self.index: dict[str, Any] = {"tensors": {}, "optimizers": {}, "extras": []}

    def add_range(
        self, key: str, shape: Sequence[int], start: int, data: StoredTensor | torch.Tensor
    ) -> dict[str, Any]:
        """The manifest's entry for a tensor of `shape`, of which this rank has `data` from element `start` on."""
        if isinstance(data, torch.Tensor):
            pending = Pending.of(data.detach().to("cpu", copy=True) if self._copies else data)
        else:
            pending = Pending(data.dtype, data.shape, data.parts)
        entry = {"dtype": dtype_name(data.dtype), "shape": list(shape), "ranges": []}
        while key in self._pending or key == "__metadata__":
            key += "+"
        if count := math.prod(data.shape):
            self._pending[key] = pending
            self._ranges[key] = {"file": f"{self._stem}.safetensors", "start": start, "stop": start + count}
            entry["ranges"] = [self._ranges[key]]
        return entry

    def encode(self, value: Any, where: str) -> Any:
        return values.encode(value, where, lambda t: self.add_range(f"{where}/{len(self._pending)}", t.shape, 0, t))

    def write(self, folder: Path) -> None:
        files = {}
        if self._pending:
            path = folder / f"{self._stem}.safetensors"
            for key, written in write_tensors(path, self._pending).items():
                self._ranges[key].update(offset=written.offset, crc32=written.checksums)
            files[path.name] = path.stat().st_size
        (folder / f"{self._stem}.json").write_text(json.dumps({**self.index, "files": files}), encoding="utf-8")


def prepare(folder: Path) -> None:
    """Make the folder, and free the space that failed saves have taken."""
    if folder.exists() and not folder.is_dir():
        raise ShardingError(f"{str(folder)!r} is a file, and a checkpoint is a folder. Choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
    clear_debris(folder)


def clear_debris(folder: Path) -> None:
    """Delete files with our names that the manifest does not list. With an unreadable manifest, keep all."""
    with contextlib.suppress(ShardingError, OSError):
        listed = read_manifest(folder)["files"] if (folder / MANIFEST).exists() else {}
        for path in folder.iterdir():
            if OUR_FILE.fullmatch(path.name) and path.name not in listed:
                path.unlink()


def commit(folder: Path, save_id: str, ranks: int) -> None:
    """Make the save visible, by one rename."""
    joined: dict[str, Any] = {"files": {}, "tensors": {}, "optimizers": {}, "extras": []}
    for rank in range(ranks):
        path = folder / f"{_stem(save_id, rank)}.json"
        if not path.exists():
            raise ShardingError(
                f"Rank 0 cannot see what rank {rank} wrote in {str(folder)!r}. Save to a folder that all ranks share."
            )
        _join(joined, json.loads(path.read_text(encoding="utf-8")))
    _check_whole(joined)
    draft = folder / f"anyshard-{save_id}-manifest.json"
    with draft.open("x", encoding="utf-8") as file:
        file.write(seal(joined))
        file.flush()
        os.fsync(file.fileno())
    flush_names(folder)
    draft.replace(folder / MANIFEST)
    flush_names(folder)
    clear_debris(folder)


def flush_names(folder: Path) -> None:
    with contextlib.suppress(OSError):  # some file systems cannot flush a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _join(joined: dict[str, Any], index: dict[str, Any]) -> None:
    joined["files"].update(index.pop("files"))
    joined["extras"] += index.pop("extras")
    _join_ranges(joined["tensors"], index.pop("tensors"))
    for key, optimizer in index.pop("optimizers").items():
        into = joined["optimizers"].setdefault(key, {**optimizer, "state": {}})
        for name, state in optimizer["state"].items():
            first = into["state"].setdefault(name, {"values": state["values"], "tensors": {}})
            _join_ranges(first["tensors"], state["tensors"])
    joined.update(index)


def _join_ranges(into: dict[str, Any], entries: dict[str, Any]) -> None:
    for name, entry in entries.items():
        into.setdefault(name, {**entry, "ranges": []})["ranges"] += entry["ranges"]


def _check_whole(joined: dict[str, Any]) -> None:
    for optimizer in joined["optimizers"].values():
        for name, state in optimizer["state"].items():
            for key, entry in state["tensors"].items():
                if sum(part["stop"] - part["start"] for part in entry["ranges"]) != math.prod(entry["shape"]):
                    raise ShardingError(
                        f"Only some ranks have the optimizer state {key!r} of {name!r}, so the save would not be "
                        "whole. Step the optimizer on every rank."
                    )
