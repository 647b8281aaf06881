"""A safetensors file, and the weights in a folder of transformers or diffusers."""

from __future__ import annotations

import json
from collections.abc import Mapping

from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import Contents, StoredTensor, as_stored
from anyshard.formats.destination import require_room
from anyshard.formats.export.folder import OutputFolder
from anyshard.formats.foreign.pretrained import INDEX_SUFFIX
from anyshard.formats.foreign.tensorfiles import TIES, VERSIONS, WRITER
from anyshard.formats.memory import is_tensor
from anyshard.formats.sink import write_file
from anyshard.formats.storage import Location
from anyshard.formats.tensorfile import code_of, write_tensors

MAX_FILE_BYTES = 5 * 10**9
#: What a file of ours has after its header's length.
SIGNATURE = f'{{"__metadata__":{{"{WRITER}":'.encode()


def _tensors(contents: Contents) -> dict[str, StoredTensor]:
    """A tied weight goes under each of its names, so that a strict `load_state_dict` succeeds."""
    tensors = contents.tensors | {name: as_stored(t) for name, t in contents.module_state.items() if is_tensor(t)}
    if left := [name for name in contents.module_state if name not in tensors]:
        contents.notes.append(
            f"{some_of(left)} are left out, as safetensors holds only tensors. A .pt file keeps them."
        )
    if odd := [name for name, each in tensors.items() if code_of(each) is None]:
        raise ShardingError(f"safetensors cannot hold {odd[0]!r}, a {tensors[odd[0]].dtype_name}. Write a .pt file.")
    return tensors


def _write(path: Location, tensors: Mapping[str, StoredTensor], contents: Contents) -> None:
    ties = {name: first for name, first in contents.ties().items() if name in tensors and first in tensors}
    ours = {key: json.dumps(value) for key, value in ((TIES, ties), (VERSIONS, contents.versions)) if value}
    write_tensors(path, tensors, {WRITER: "anyshard"} | contents.metadata | ours, checksums=False)


def write_safetensors(contents: Contents, path: Location) -> None:
    tensors = _tensors(contents)
    require_room(path.parent, sum(tensor.nbytes for tensor in tensors.values()))
    _write(path, tensors, contents)


def write_pretrained(contents: Contents, folder: OutputFolder, stem: str, max_file_bytes: int = MAX_FILE_BYTES) -> None:
    parts: list[dict[str, StoredTensor]] = [{}]
    total = used = 0
    for name, tensor in _tensors(contents).items():
        if used and used + tensor.nbytes > max_file_bytes:
            parts.append({})
            used = 0
        parts[-1][name] = tensor
        total, used = total + tensor.nbytes, used + tensor.nbytes
    require_room(folder.path, total)
    if len(parts) == 1:
        _write(folder.new_file(f"{stem}.safetensors"), parts[0], contents)
        return
    homes: dict[str, str] = {}
    for number, part in enumerate(parts, 1):
        file = f"{stem}-{number:05}-of-{len(parts):05}.safetensors"
        _write(folder.new_file(file), part, contents)
        homes.update(dict.fromkeys(part, file))
    index = {"metadata": {"total_size": total}, "weight_map": homes}
    write_file(folder.new_file(f"{stem}.safetensors{INDEX_SUFFIX}"), json.dumps(index, indent=2).encode())
