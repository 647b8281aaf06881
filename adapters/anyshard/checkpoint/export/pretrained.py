"""A safetensors file, and the folder that transformers loads."""

from __future__ import annotations

import json
import shutil
from collections.abc import Mapping
from pathlib import Path

import torch

from anyshard.checkpoint.contents import Contents
from anyshard.checkpoint.foreign.pretrained import INDEX_SUFFIX, TIES
from anyshard.checkpoint.manifest import reading
from anyshard.checkpoint.tensorfile import DTYPE_CODES, Pending, write_tensors
from anyshard.config import dtype_name
from anyshard.errors import ShardingError, some_of

MAX_FILE_BYTES = 5 * 10**9
CONFIG = "config.json"
_COMPANIONS = ("*config.json", "tokenizer*", "vocab.*", "merges.txt", "*_tokens*.json", "chat_template.*", "*.model")


def _pending(contents: Contents) -> dict[str, Pending]:
    """A tied weight goes under each of its names, so that a strict `load_state_dict` succeeds."""
    tensors = {name: Pending(each.dtype, each.shape, each.parts) for name, each in contents.tensors.items()}
    tensors |= {
        name: Pending.of(each) for name, each in contents.module_state.items() if isinstance(each, torch.Tensor)
    }
    if left := [name for name in contents.module_state if name not in tensors]:
        contents.notes.append(
            f"{some_of(left)} are left out, as safetensors holds only tensors. A .pt file keeps them."
        )
    if odd := [name for name, each in tensors.items() if dtype_name(each.dtype) not in DTYPE_CODES]:
        raise ShardingError(f"safetensors has no {tensors[odd[0]].dtype}, the dtype of {odd[0]!r}. Write a .pt file.")
    return tensors


def _write(path: Path, tensors: Mapping[str, Pending], ties: Mapping[str, str]) -> None:
    ties = {name: first for name, first in ties.items() if name in tensors and first in tensors}
    write_tensors(path, tensors, {TIES: json.dumps(ties)} if ties else None, checksums=False)


def write_safetensors(contents: Contents, path: Path) -> None:
    _write(path, _pending(contents), contents.ties())


def write_pretrained(contents: Contents, folder: Path, max_file_bytes: int = MAX_FILE_BYTES) -> None:
    folder.mkdir()
    parts: list[dict[str, Pending]] = [{}]
    total = used = 0
    for name, pending in _pending(contents).items():
        if used and used + pending.nbytes > max_file_bytes:
            parts.append({})
            used = 0
        parts[-1][name] = pending
        total, used = total + pending.nbytes, used + pending.nbytes
    if len(parts) == 1:
        _write(folder / "model.safetensors", parts[0], contents.ties())
        return
    homes: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        file = f"model-{number:05}-of-{len(parts):05}.safetensors"
        _write(folder / file, part, contents.ties())
        homes.update(dict.fromkeys(part, file))
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    (folder / f"model.safetensors{INDEX_SUFFIX}").write_text(json.dumps(index, indent=2), encoding="utf-8")


def add_config(folder: Path, contents: Contents, model: object, source: Path | None, dtype: torch.dtype | None) -> None:
    """From the transformers model, or else from beside the source's weights, where the tokenizer is too."""
    for home in (source / "huggingface", source) if source else ():  # verl has that subfolder
        if (home / CONFIG).is_file():
            for companion in {path for pattern in _COMPANIONS for path in home.glob(pattern) if path.is_file()}:
                shutil.copyfile(companion, folder / companion.name)
    changes = {}
    if hasattr(config := getattr(model, "config", None), "save_pretrained"):
        config.save_pretrained(folder)  # type: ignore[union-attr]
        changes["architectures"] = [type(model).__name__]
    if not (folder / CONFIG).exists():
        contents.notes.append(f"The folder has no {CONFIG}. Copy yours there, or pass a transformers model as --model.")
        return
    with reading(folder / CONFIG):
        settings = {**json.loads((folder / CONFIG).read_bytes()), **changes}
    if dtype is not None:
        settings.update({key: dtype_name(dtype) for key in ("dtype", "torch_dtype") if key in settings})
    (folder / CONFIG).write_text(json.dumps(settings, indent=2), encoding="utf-8")
