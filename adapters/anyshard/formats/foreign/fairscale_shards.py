"""fairscale's per-rank state dicts, laid out as its `local_metadata_dict` says."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from anyshard.errors import ShardingError
from anyshard.formats.contents import StoredTensor
from anyshard.formats.equality import same_bits
from anyshard.formats.foreign.holders import StoredFlat, padded_sizes
from anyshard.formats.foreign.sections import unwrapped
from anyshard.formats.foreign.table import NameTable
from anyshard.formats.foreign.views import as_shape
from anyshard.formats.hints import Outline, Shape, dotted


def backings(metadata: Any) -> Iterator[tuple[str, dict[str, Shape], int]]:
    """Each tensor that fairscale shards: its key, the parameters in it, and this rank's padding."""
    for unit in metadata["param_metadata"]:
        for key, entry in unit["params"].items():
            names = (unwrapped(dotted(unit["fsdp_path"], name)) for name in entry["names"])
            shapes = dict(zip(names, map(as_shape, entry["shapes"])))
            yield unwrapped(dotted(unit["fsdp_path"], key)), shapes, entry["padding"]


def is_sharded(table: NameTable, metadata: Any) -> bool:
    """fairseq saves the metadata beside consolidated weights too."""
    return any(
        key in table.rows and table.rows[key][0].shape != shapes.get(key) for key, shapes, _ in backings(metadata)
    )


def read_shards(table: NameTable, metadata: list[Any], outline: Outline | None) -> None:
    layouts = [list(backings(each)) for each in metadata]
    for rank, layout in enumerate(layouts):
        if [backing[:2] for backing in layout] != [backing[:2] for backing in layouts[0]]:
            raise table.files.disagree(rank, "their parameters")
    if len(metadata) > 1 and any(unit.get("no_broadcast_optim_state") for unit in metadata[0]["param_metadata"]):
        raise ShardingError(
            f"{str(table.files.paths[0])!r} is from a run with other experts on each rank, under the same names. "
            "Those cannot be joined into one model."
        )
    taken: dict[str, list[StoredTensor]] = {}
    for index, (key, shapes, _) in enumerate(layouts[0]):
        row = taken[key] = table.rows.pop(key)
        if table.tie_if_seen(key, row):
            continue
        if row[0].shape == shapes.get(key):  # frozen beside trained ones, or saved by one rank
            table.add(StoredFlat(key, shapes, table.everyone[:1]), row[:1])
            continue
        numel = sum(map(math.prod, shapes.values()))
        if metadata[0].get("unpadded"):  # our drop-in's pieces, in which a replica's is all padding
            sizes = tuple(piece.numel for piece, layout in zip(row, layouts) if not layout[index][2])
            if sum(sizes) != numel:
                raise table.files.incomplete(key)
            holders = tuple(rank for rank, layout in enumerate(layouts) if not layout[index][2])
            table.add(StoredFlat(key, shapes, holders, sizes), [row[rank] for rank in holders])
            continue
        ranks = _count_shards(table, key, row, numel, [layout[index][2] for layout in layouts])
        holder = StoredFlat(key, shapes, table.everyone[:ranks], padded_sizes(numel, ranks), is_flat=key not in shapes)
        table.add(holder, row[:ranks])
    for unit in metadata[0]["param_metadata"]:
        for pair in unit["shared_param_info"]:
            # fairscale gives each of the two modules the other's attribute name.
            (owner, _, alias), (borrower, _, name) = (path.rpartition(".") for path in pair)
            first, second = (unwrapped(dotted(unit["fsdp_path"], *path)) for path in ((owner, name), (borrower, alias)))
            table.tensors[second] = table.tensors[first]
            table.rows.pop(second, None)
    buffers = set(map(unwrapped, metadata[0]["buffer_names"]))
    for key in list(table.rows):
        row = table.rows[key]
        if key in buffers:
            table.tensors[key] = table.rows.pop(key)[0]
        elif table.tie_if_seen(key, row) or _tie_copy(table, key, taken, outline):
            del table.rows[key]


def _count_shards(table: NameTable, key: str, row: list[StoredTensor], numel: int, paddings: list[int]) -> int:
    """The files do not say how many ranks there were, nor whether some of them were replicas."""
    size, files = row[0].numel, len(row)
    for rank, piece in enumerate(row):
        if piece.shape != (size,):
            raise table.files.disagree(rank, f"the size of {key!r}")
    if size * files < numel:
        raise table.files.incomplete(key)
    for ranks in range(files, 0, -1):
        if files % ranks == 0 and padded_sizes(numel, ranks)[0] == size:
            expected = [min(max((rank % ranks + 1) * size - numel, 0), size) for rank in range(files)]
            if paddings == expected and all(same_bits(row[rank], row[rank % ranks]) for rank in range(ranks, files)):
                return ranks
    raise table.files.disagree(files - 1, f"the padding of {key!r} that their ranks should have")


def _tie_copy(table: NameTable, key: str, taken: dict[str, list[StoredTensor]], outline: Outline | None) -> bool:
    """The second name of a tie is not in the metadata, and a copy off the GPU loses the shared storage."""
    if outline is not None:
        twins = [name for name in taken if outline.first_name.get(name, name) == outline.first_name.get(key)]
    else:
        twins = [name for name in taken if name in table.tensors]
    twins = [name for name in twins if all(map(same_bits, taken[name], table.rows[key]))]
    if len(twins) == 1:
        table.tensors[key] = table.tensors[twins[0]]
    return len(twins) == 1
