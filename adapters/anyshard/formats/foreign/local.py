"""Per-rank state dicts whose layout only the model tells: FSDP1's local ones, and fairscale's without metadata."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping

from anyshard.errors import ShardingError
from anyshard.formats.contents import StoredTensor
from anyshard.formats.equality import same_bits
from anyshard.formats.foreign.assembled import Joined
from anyshard.formats.foreign.conventions import names_a_parameter
from anyshard.formats.foreign.holders import StoredFlat, first_in_unit, members_by_unit, padded_sizes
from anyshard.formats.foreign.rankfiles import has_rank
from anyshard.formats.foreign.spread import Spread
from anyshard.formats.foreign.table import NameTable
from anyshard.formats.foreign.views import StridedTensor
from anyshard.formats.hints import Hints, Outline

_FLAT = re.compile(r"_?flat_param(_[0-9]+)?")
# Each rank keeps its own, and by custom rank 0's are saved.
_STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


def flat_unit(key: str) -> str | None:
    """The unit, if `key` is that of a flat parameter."""
    unit, _, last = key.rpartition(".")
    return unit if _FLAT.fullmatch(last) else None


def read_flat(table: NameTable, hints: Hints) -> None:
    keys = {unit: key for key in table.rows if (unit := flat_unit(key)) is not None}
    if not keys:
        return
    outline = hints.outline
    named = members_by_unit([key for key in table.rows if flat_unit(key) is None], keys)
    expected = members_by_unit(outline.parameters if outline else (), keys)
    for unit, key in keys.items():
        row = table.rows.pop(key)
        absent = [name for name in expected[unit] if name not in table.keys_saved]
        has_views = isinstance(row[0], Spread) and _read_views(table, row[0], named[unit], outline)
        if has_views and absent:
            raise ShardingError(
                f"{str(table.files.paths[0])!r} lacks {absent[0]!r}. Build the model as it was when saved."
            )
        if not has_views and not (outline and absent and _unflatten(table, key, row, absent, outline)):
            whole = row[0] if isinstance(row[0], Spread) else Joined([sum(piece.numel for piece in row)], row)
            table.need_model(key, whole, outline, "the names and shapes in its flat parameters")


def _read_views(table: NameTable, flat: Spread, names: list[str], outline: Outline | None) -> bool:
    """With `use_orig_params`, each name has this rank's piece, which needs no knowledge of alignment or padding."""
    storages, found = {view.storage for view in flat.views}, False
    for name in names:
        pieces = [table.rows[name][rank] for rank in flat.ranks]
        if outline and name in outline.buffers:
            continue
        if not all(
            isinstance(piece, StridedTensor) and len(piece.shape) == 1 and piece.dtype_name == flat.dtype_name
            for piece in pieces
        ):
            continue
        sizes = tuple(piece.numel for piece in pieces)
        if outline and name in outline.parameters and sum(sizes) == math.prod(outline.shape(name)):
            if not table.tie_if_seen(name, pieces):
                holder = StoredFlat(name, {name: outline.shape(name)}, flat.ranks, sizes, frozen=flat.frozen)
                table.add(holder, pieces)
        elif (
            len(set(sizes)) > 1
            or any(isinstance(piece, StridedTensor) and piece.storage in storages for piece in pieces)
            or (outline and name in outline.parameters and outline.shape(name) != pieces[0].shape)
        ):
            table.need_model(name, Joined([sum(sizes)], pieces), outline, "the shapes of its parameters")
        else:
            continue
        found = True
        del table.rows[name]
    return found


def _unflatten(table: NameTable, key: str, row: list[StoredTensor], names: list[str], outline: Outline) -> bool:
    first = first_in_unit(outline, names)
    shapes = {name: outline.shape(name) for name in first.values()}
    numel, flat = sum(map(math.prod, shapes.values())), row[0]
    if isinstance(flat, Spread):
        ranks, pieces, frozen = flat.ranks, row[:1], flat.frozen
        if flat.numel != numel:
            return False
    else:
        ranks, pieces, frozen = table.everyone, row, False
        if tuple(piece.numel for piece in row) != padded_sizes(numel, len(row)):
            if sum(piece.numel for piece in row) < numel and len(row) > 1:
                raise ShardingError(f"{table.files.incomplete(key)} If none is missing, the model is another.")
            return False
    table.add(StoredFlat(key, shapes, ranks, padded_sizes(numel, len(ranks)), True, frozen), pieces)
    table.tensors.update({name: table.tensors[holder] for name, holder in first.items()})
    return True


def read_rest(table: NameTable, hints: Hints) -> None:
    """What is left is whole on every rank, unless the files may have padded pieces that nothing marks."""
    is_marked = (
        len(table.everyone) == 1
        or any(isinstance(row[0], Spread) for row in table.rows.values())
        or any(flat_unit(key) is not None for key in table.keys_saved)
    )
    if len(table.everyone) == 1:
        _doubt_lone_pieces(table, hints.outline)
    for key, row in table.rows.items():
        first = row[0]
        if table.tie_if_seen(key, first.views if isinstance(first, Spread) else row):
            continue
        if not is_marked and _read_unmarked(table, key, row, hints.outline):
            continue
        table.tensors[key] = first
        _compare_copies(table, key, first.copies if isinstance(first, Spread) else dict(enumerate(row)), hints.outline)
        table.holders.append(
            StoredFlat(key, {key: first.shape}, first.ranks if isinstance(first, Spread) else table.everyone)
        )


def _compare_copies(table: NameTable, key: str, copies: Mapping[int, StoredTensor], outline: Outline | None) -> None:
    """Buffers may differ between ranks, and parameters may not."""
    first = min(copies, default=0)
    other = next((rank for rank, copy in copies.items() if not same_bits(copies[first], copy)), None)
    if other is None or key.endswith("_extra_state"):
        return
    is_known = outline is not None and outline.shape_of(key) is not None
    if (outline and key in outline.buffers) or key.endswith(_STATISTICS) or "float" not in copies[first].dtype_name:
        table.drifted.append(key)
    elif is_known or names_a_parameter(key):
        raise table.files.differing(other, key, first)
    else:
        table.need_model(key, copies[first], outline, f"whether {key!r}, which differs between ranks, is a buffer")


def _doubt_lone_pieces(table: NameTable, outline: Outline | None) -> None:
    """A save that goes round the wrapper's hooks, as mmcv's does, has one rank's flattened pieces and no mark."""
    flattened = {key: row[0] for key, row in table.rows.items() if len(row[0].shape) == 1}
    has_matrix = any(len(row[0].shape) > 1 for key, row in table.rows.items() if key.endswith("weight"))
    is_shard = has_rank(table.files.paths[0].name)
    for key, piece in flattened.items():
        if outline is None:
            is_doubtful = key.endswith("weight") and not has_matrix and (is_shard or not piece.numel)
        else:
            is_doubtful = key in outline.parameters and not has_matrix and outline.shape(key) != piece.shape
        if is_doubtful:
            table.need_model(key, table.rows.pop(key)[0], outline, "whether it has only one rank's pieces")


def _read_unmarked(table: NameTable, key: str, row: list[StoredTensor], outline: Outline | None) -> bool:
    if key.endswith(_STATISTICS) or (outline and key in outline.buffers):
        return False
    sizes, shape = (
        tuple(piece.numel for piece in row),
        outline.shape(key) if outline and key in outline.parameters else None,
    )
    is_1d = all(len(piece.shape) == 1 for piece in row)
    if (
        shape is not None
        and is_1d
        and (sizes == padded_sizes(math.prod(shape), len(row)) or sum(sizes) == math.prod(shape))
    ):
        if row[0].shape == shape and all(same_bits(row[0], piece) for piece in row):
            return False
        table.add(StoredFlat(key, {key: shape}, table.everyone, sizes), row)
        return True
    other = next((rank for rank, piece in enumerate(row) if not same_bits(row[0], piece)), None)
    if other is None:
        return False
    if not is_1d or shape == row[0].shape:
        raise table.files.disagree(other, f"{key!r}, which is not marked as a shard")
    table.need_model(key, Joined([sum(sizes)], row), outline, "whether its tensors are shards, nor their shapes")
    return True
