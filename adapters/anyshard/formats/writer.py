"""Writes our format. Each rank writes one share; the first rank then joins them in a new manifest.

1. The first rank refuses an anyshard.json that is no manifest. It deletes the debris of failed saves: files with our
   name patterns that the manifest does not list, and none at all if the manifest is unreadable.
2. The ranks try the place out (destination.py). Quotas and the space behind a URL cannot be asked, and fail later.
3. Each rank writes and flushes its data file, and then its part of the manifest.
4. The first rank joins the parts, flushes the manifest, and renames it into place. In a store that hides an upload
   until it is complete, it uploads it under that name. Until then the previous checkpoint is untouched.
5. The first rank deletes the previous save's files.
"""

from __future__ import annotations

import contextlib
import json
import math
import secrets
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anyshard.errors import ShardingError
from anyshard.formats import values
from anyshard.formats.contents import HeldTensor, StoredTensor
from anyshard.formats.destination import require_publishing
from anyshard.formats.drafts import DRAFT
from anyshard.formats.groups import Group, group_of, parts_in
from anyshard.formats.index import listed_files, seal
from anyshard.formats.manifest import MANIFEST, MAX_BYTES, OUR_FILE, read_json
from anyshard.formats.sink import publish, write_file
from anyshard.formats.storage import Location, Url, names_in
from anyshard.formats.tensorfile import write_tensors
from anyshard.slicing import Slicing

if TYPE_CHECKING:
    import torch

_MANIFEST_START = b'{"format":"anyshard",'


def new_save_id() -> str:
    return secrets.token_hex(8)


def _stem(save_id: str, rank: int) -> str:
    return f"anyshard-{save_id}-rank{rank}"


class Share:
    """What one rank writes. `index` is its part of the manifest."""

    def __init__(self, save_id: str, rank: int, copies: bool = False) -> None:
        self._stem, self._copies = _stem(save_id, rank), copies
        self._pending: dict[str, StoredTensor] = {}
        self._ranges: dict[str, dict[str, Any]] = {}
        self.index: dict[str, Any] = {"tensors": {}, "optimizers": {}, "extras": []}

    def add_range(
        self,
        key: str,
        shape: Sequence[int],
        start: int,
        data: StoredTensor | torch.Tensor,
        order: Slicing | None = None,
    ) -> dict[str, Any]:
        """The manifest's entry for a tensor of `shape`, of which this rank has `data` from element `start` on.

        With an `order`, the elements are counted in slice order.
        """
        if not isinstance(data, StoredTensor):
            data = HeldTensor(data.detach().to("cpu", copy=True) if self._copies else data)
        entry: dict[str, Any] = {"dtype": data.dtype_name, "shape": list(shape), "ranges": []}
        if order is not None:
            entry["slices"] = order.parts
        while key in self._pending or key == "__metadata__":
            key += "+"
        if count := math.prod(data.shape):
            self._pending[key] = data
            self._ranges[key] = {"file": f"{self._stem}.safetensors", "start": start, "stop": start + count}
            entry["ranges"] = [self._ranges[key]]
        return entry

    def encode(self, value: Any, where: str) -> Any:
        return values.encode(value, where, lambda t: self.add_range(f"{where}/{len(self._pending)}", t.shape, 0, t))

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._pending.values())

    def write(self, folder: Location) -> None:
        files = {}
        if self._pending:
            path = folder / f"{self._stem}.safetensors"
            for key, written in write_tensors(path, self._pending).items():
                self._ranges[key].update(offset=written.offset, crc32=written.checksums)
            files[path.name] = path.stat().st_size
        write_file(folder / f"{self._stem}.json", json.dumps({**self.index, "files": files}).encode())


def prepare(folder: Location) -> None:
    """Make the folder, free the space that failed saves have taken, and try out the commit."""
    if folder.exists() and not folder.is_dir():
        raise ShardingError(f"{str(folder)!r} is a file, and a checkpoint is a folder. Choose another path.")
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / MANIFEST).exists() and not _has_our_manifest(folder):
        raise ShardingError(
            f"{str(folder / MANIFEST)!r} is not a checkpoint's manifest, and a save would replace it. Move it away, or "
            "choose another folder."
        )
    clear_debris(folder)
    require_publishing(folder / MANIFEST)


def _has_our_manifest(folder: Location) -> bool:
    """It may have been reformatted. One that is too damaged to tell is known by the data files beside it."""
    path = folder / MANIFEST
    if path.is_dir():
        return False
    with path.open("rb") as file:
        if file.read(len(_MANIFEST_START)) == _MANIFEST_START:
            return True
    try:
        found = read_json(path)
    except ShardingError:
        return any(map(OUR_FILE.fullmatch, names_in(folder)))
    return isinstance(found, dict) and found.get("format") == "anyshard"


def is_ours(name: str) -> bool:
    return bool(OUR_FILE.fullmatch(name) or DRAFT.fullmatch(name))


def clear_debris(folder: Location) -> None:
    """Delete files with our names that the manifest does not list. With an unreadable manifest, keep all."""
    with contextlib.suppress(ShardingError, OSError):
        names = names_in(folder)
        listed = listed_files(folder) if MANIFEST in names else {}
        for name in names:
            if is_ours(name) and name not in listed:
                (folder / name).unlink()


def remove(folder: Location) -> None:
    """Delete a checkpoint. Its folder stays if that has other files."""
    (folder / MANIFEST).unlink()  # first, so that half a checkpoint never passes for one
    clear_debris(folder)
    if not isinstance(folder, Url):
        with contextlib.suppress(OSError):
            folder.rmdir()


def commit(folder: Location, save_id: str, ranks: int, group: Group | None = None) -> None:
    """Make the save visible, by one rename or one upload. With a `group`, the folder is that one's part."""
    joined: dict[str, Any] = {"files": {}, "tensors": {}, "optimizers": {}, "extras": []}
    if group is not None:
        joined["group"] = group._asdict()
    for rank in range(ranks):
        path = folder / f"{_stem(save_id, rank)}.json"
        try:
            _join(joined, json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise ShardingError(
                f"{str(path)!r} was written, and is gone. Let only one job at a time save to that folder."
            ) from None
    _check_whole(joined)
    if len(manifest := seal(joined)) > MAX_BYTES:
        raise ShardingError(
            f"The manifest of {ranks} ranks would take more than {MAX_BYTES:,} bytes, and could not be loaded. Shard "
            "over fewer ranks, with strategy='hybrid', and keep long lists out of extra."
        )
    publish(folder / MANIFEST, manifest)
    clear_debris(folder)
    _remove_replaced(folder if group is None else folder.parent, group)


def _remove_replaced(folder: Location, group: Group | None) -> None:
    """What other sets of ranks have saved there before. If this fails, a load finds both, and refuses."""
    for part in parts_in(folder):
        with contextlib.suppress(ShardingError, OSError):  # another group may be removing it too
            if group is None or _is_replaced(group_of(part), group):
                remove(part)
    with contextlib.suppress(ShardingError, OSError):
        if group is not None and (folder / MANIFEST).exists() and _has_our_manifest(folder):
            remove(folder)


def _is_replaced(old: Group, new: Group) -> bool:
    """A sibling's own next save replaces it."""
    if old.job == new.job or old.name == new.name:
        return False
    return old.job_size != new.job_size or not set(old.ranks).isdisjoint(new.ranks)


def _join(joined: dict[str, Any], index: dict[str, Any]) -> None:
    for key in ("files", "names", "module_state"):
        joined.setdefault(key, {}).update(index.pop(key, {}))
    for key in ("extras", "omitted"):
        joined.setdefault(key, []).extend(index.pop(key, ()))
    _join_ranges(joined["tensors"], index.pop("tensors"))
    for key, optimizer in index.pop("optimizers").items():
        if key in joined["optimizers"] and optimizer.get("groups"):
            _join_groups(joined["optimizers"][key]["groups"], optimizer["groups"])
        into = joined["optimizers"].setdefault(key, {**optimizer, "state": {}})
        for name, state in optimizer["state"].items():
            first = into["state"].setdefault(name, {"values": state["values"], "tensors": {}})
            _join_ranges(first["tensors"], state["tensors"])
    joined.update(index)


def _join_groups(into: list[dict[str, Any]], groups: list[dict[str, Any]]) -> None:
    """A later rank lists only the parameters that are its own."""
    unlisted = {"params": None, "param_names": None}
    if [group | unlisted for group in groups] != [group | unlisted for group in into]:
        raise ShardingError(
            "The ranks' optimizers differ in their groups or settings, and a checkpoint has one list of those. Give "
            "each the same groups, in which a rank's own parameters may differ."
        )
    for first, group in zip(into, groups):
        first["params"] += group["params"]
        first.pop("param_names", None)


def _join_ranges(into: dict[str, Any], entries: dict[str, Any]) -> None:
    for name, entry in entries.items():
        for part in entry["ranges"]:
            part["crc32"] = tuple(part["crc32"])  # Python would search a million lists for cycles, again and again
        if name in into:
            into[name]["ranges"] += entry["ranges"]
        else:
            into[name] = entry


def _check_whole(joined: dict[str, Any]) -> None:
    for optimizer in joined["optimizers"].values():
        for name, state in optimizer["state"].items():
            for key, entry in state["tensors"].items():
                if sum(part["stop"] - part["start"] for part in entry["ranges"]) != math.prod(entry["shape"]):
                    raise ShardingError(
                        f"Only some ranks have the optimizer state {key!r} of {name!r}, so the save would not be "
                        "whole. Step the optimizer on every rank."
                    )
