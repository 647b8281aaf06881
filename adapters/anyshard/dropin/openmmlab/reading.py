"""Reads checkpoints for the stock loaders, without running anything that is in them."""

from __future__ import annotations

import ast
import collections
import contextlib
import os
import shutil
import tempfile
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Callable

import torch

from anyshard.checkpoint.unread import Unread
from anyshard.dropin.openmmlab.folders import read_folder
from anyshard.dropin.openmmlab.writing import is_folder
from anyshard.errors import ShardingError
from anyshard.formats.contents import StoredTensor
from anyshard.formats.foreign.archive import read_archive
from anyshard.formats.foreign.records import Settler, is_unreadable_tensor
from anyshard.formats.foreign.spread import RankPart
from anyshard.formats.foreign.unpickle import Record
from anyshard.patching import Function, Overlay, Patches
from anyshard.state import sharded_states_in

_SHARDED_LOADS: list[object] = []


class _StoredConfig(str):
    """The config in a checkpoint's meta. On resume, stock code would run it as Python."""


class _KeepingVersions(Settler):
    """Modules convert old keys by the versions in a state dict's `_metadata`."""

    def _record(self, record: Record) -> Any:
        value = super()._record(record)
        if record.kind == "OrderedDict" and "_metadata" in record.fields:
            value = collections.OrderedDict(value)
            vars(value)["_metadata"] = self(record.fields["_metadata"])
        return value


def patch_loaders(patches: Patches, checkpoints: Any, config: type) -> None:
    """`checkpoints` is the `runner.checkpoint` module of mmcv or of mmengine."""
    patches.set(checkpoints, "torch", Overlay(torch, load=_torch_load))
    patches.set(checkpoints, "load_url", _load_url)
    patches.wrap(checkpoints, "load_from_local", _load_from_local)
    patches.wrap(checkpoints, "load_state_dict", _load_state_dict)
    stock = config.fromstring  # type: ignore[attr-defined]

    def from_string(cfg_str: str, file_format: str) -> Any:
        return config(_literals(cfg_str)) if isinstance(cfg_str, _StoredConfig) else stock(cfg_str, file_format)

    patches.set(config, "fromstring", staticmethod(from_string))


@contextlib.contextmanager
def loading_into(model: object) -> Iterator[None]:
    """Tensors that are read in this block go into `model`. If that is sharded, they stay on disk until used."""
    _SHARDED_LOADS.extend(states := sharded_states_in(model))
    try:
        yield
    finally:
        del _SHARDED_LOADS[len(_SHARDED_LOADS) - len(states) :]


def _load_state_dict(stock: Function, module: Any, *args: Any, **kwargs: Any) -> Any:
    """Stock code reports a mismatch on rank 0 only."""
    states = [sharded for sharded in sharded_states_in(module) if sharded.summoned is None]
    with states[0].topology.roll_call.sharing_errors("Loading a checkpoint") if states else contextlib.nullcontext():
        return stock(module, *args, **kwargs)


def _load_from_local(stock: Function, filename: Any, map_location: Any = None) -> Any:
    path = Path(filename).expanduser()
    return _load(path, map_location) if is_folder(path) else stock(filename, map_location)


def _load_url(url: str, model_dir: str | None = None, map_location: Any = None, progress: bool = True) -> Any:
    """Uses the cache of torch.hub, whose own loader runs the file's code."""
    folder = Path(model_dir or os.path.join(torch.hub.get_dir(), "checkpoints"))
    path = folder / os.path.basename(urllib.parse.urlparse(url).path)
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.hub.download_url_to_file(url, str(path), progress=progress)
    return _load(path, map_location)


def _torch_load(source: Any, map_location: Any = None, **ignored: Any) -> Any:
    """What `torch.load` means to the stock loaders."""
    if isinstance(source, (str, os.PathLike)):
        return _load(Path(source), map_location)
    with tempfile.NamedTemporaryFile(suffix=".pth") as file:
        shutil.copyfileobj(source, file)
        file.flush()
        return _load(Path(file.name), map_location)


def _load(path: Path, map_location: Any) -> Any:
    path = path.resolve()  # latest.pth may move on while tensors are still unread
    tree = read_folder(path) if path.is_dir() else read_archive(path, settler=_KeepingVersions)
    device = map_location if isinstance(map_location, (str, torch.device)) and not _SHARDED_LOADS else "cpu"
    is_lazy = bool(_SHARDED_LOADS) and path.is_dir()

    def fetch(stored: StoredTensor) -> torch.Tensor:
        return Unread.of(stored) if is_lazy and stored.numel > 1 else stored.whole().to(device)

    checkpoint = _with_tensors(tree, fetch, path)
    meta = checkpoint.get("meta") if isinstance(checkpoint, dict) else None
    if isinstance(meta, dict) and isinstance(meta.get("config"), str):
        meta["config"] = _StoredConfig(meta["config"])
    return checkpoint


def _with_tensors(value: Any, fetch: Callable[[StoredTensor], torch.Tensor], path: Path) -> Any:
    if isinstance(value, RankPart):
        raise ShardingError(
            f"{str(path)!r} has only one rank's pieces of its tensors: a stock runner saved it from a sharded model, "
            "on rank 0 alone. The rest is lost, so use another checkpoint."
        )
    if is_unreadable_tensor(value):
        raise ShardingError(
            f"{str(path)!r} has a sparse, quantised or subclassed tensor, which cannot be read without running the "
            "file's code. If you trust it, open it with torch.load and save it with dense tensors."
        )
    if isinstance(value, dict):
        for key, item in value.items():
            value[key] = _with_tensors(item, fetch, path)
    elif type(value) in (list, tuple):
        return type(value)(_with_tensors(item, fetch, path) for item in value)
    return fetch(value) if isinstance(value, StoredTensor) else value


def _literals(text: str) -> dict[str, Any]:
    """The top-level settings that are plain data, which in a config that a runner dumped is all of them."""

    def evaluate(node: ast.expr) -> Any:
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) in ("dict", "range"):
            keywords = {str(keyword.arg): evaluate(keyword.value) for keyword in node.keywords}
            return {"dict": dict, "range": range}[node.func.id](*map(evaluate, node.args), **keywords)  # type: ignore[attr-defined]
        if isinstance(node, (ast.List, ast.Tuple)):
            return (list if isinstance(node, ast.List) else tuple)(map(evaluate, node.elts))
        return ast.literal_eval(node)

    settings = {}
    with contextlib.suppress(SyntaxError, RecursionError):
        for statement in ast.parse(text).body:
            if isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Name):
                with contextlib.suppress(ValueError, TypeError):
                    settings[statement.targets[0].id] = evaluate(statement.value)
    return settings
