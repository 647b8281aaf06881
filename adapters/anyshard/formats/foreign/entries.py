"""The state that the ranks saved under one index or name of an optimizer."""

from __future__ import annotations

import functools
from typing import Any

from anyshard.errors import ShardingError
from anyshard.formats.contents import StoredTensor, in_memory
from anyshard.formats.equality import same_value
from anyshard.formats.foreign.holders import StoredFlat
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.spread import Spread

WITHOUT = "For the weights alone, pass --weights-only, or no optimizer to load()."
# Adafactor's statistics have no value per element, so they say nothing about the shape.
_FACTORED = ("row_var", "col_var", "exp_avg_sq_row", "exp_avg_sq_col")


class _Column:
    """One kind of state, such as `exp_avg`, on each rank. A rank with an empty piece may have none."""

    def __init__(self, values: list[Any]) -> None:
        self.values = values
        self.present = [value for value in values if value is not None]
        self._sizes: dict[tuple[int, ...], tuple[int, ...]] = {}

    @functools.cached_property
    def is_tensor(self) -> bool:
        return bool(self.present) and all(isinstance(value, StoredTensor) and value.shape for value in self.present)

    @functools.cached_property
    def is_same(self) -> bool:
        return all(same_value(self.present[0], value) for value in self.present[1:])

    @functools.cached_property
    def is_pieces(self) -> bool:
        return all(set(value.shape[1:]) <= {1} and not isinstance(value, Spread) for value in self.present)

    def is_whole_of(self, holder: StoredFlat) -> bool:
        first = self.values[holder.ranks[0]]
        if holder.sizes is not None or first is None or first.shape != holder.shapes[holder.key]:
            return False
        return len(holder.ranks) == 1 or self.is_same

    def is_pieces_of(self, holder: StoredFlat) -> bool:
        if not self.is_pieces:
            return False
        if holder.ranks not in self._sizes:
            self._sizes[holder.ranks] = tuple(
                0 if self.values[r] is None else self.values[r].numel for r in holder.ranks
            )
        sizes = self._sizes[holder.ranks]
        return sizes == holder.sizes if holder.sizes is not None else len(sizes) > 1 and sum(sizes) == holder.numel


class StoredEntry:
    def __init__(self, label: Any, states: list[dict[str, Any]], files: RankFiles) -> None:
        self.label, self._files = label, files
        keys = dict.fromkeys(key for state in states for key in state)
        self._columns = {key: _Column([state.get(key) for state in states]) for key in keys}
        self._shaped = [
            column for key, column in self._columns.items() if key not in ("step", *_FACTORED) and column.is_tensor
        ]

    @property
    def has_state(self) -> bool:
        return bool(self._columns)

    @property
    def has_shape(self) -> bool:
        return bool(self._shaped)

    @property
    def looks_flat(self) -> bool:
        return all(len({value.shape for value in each.present}) == 1 and each.is_pieces for each in self._shaped)

    def fits(self, holder: StoredFlat) -> bool:
        return not self._shaped or any(each.is_whole_of(holder) or each.is_pieces_of(holder) for each in self._shaped)

    def describe(self) -> str:
        shapes = [value.shape for value in self._shaped[0].present]
        return f"shape {shapes[0]}" if len(set(shapes)) == 1 else f"pieces of {[shape[0] for shape in shapes[:8]]}"

    def check_one_save(self) -> None:
        column = self._columns.get("step")
        if column and not column.is_same:
            ranks = [rank for rank, value in enumerate(column.values) if value is not None]
            other = next(rank for rank in ranks if not same_value(column.values[rank], column.present[0]))
            raise self._files.disagree(other, "their optimizers' step counts", ranks[0])

    def state_of(self, holder: StoredFlat) -> dict[str, dict[str, Any]]:
        """By parameter name."""
        states: dict[str, dict[str, Any]] = {name: {} for name in holder.shapes if self._columns}
        for key, column in self._columns.items():
            first = column.present[0] if column.present else None
            if column in self._shaped and column.is_whole_of(holder):
                states[holder.key][key] = column.values[holder.ranks[0]]
            elif column in self._shaped and column.is_pieces_of(holder):
                pieces = [column.values[rank] for rank in holder.ranks]
                for name, tensor in holder.cut([piece for piece in pieces if piece is not None] or [first]).items():
                    states[name][key] = tensor
            elif not column.is_same or (key != "step" and column.is_tensor and holder.is_flat):
                raise ShardingError(
                    f"The optimizer state {key!r} of {holder.key!r} in {str(self._files.paths[0])!r} belongs to a "
                    f"rank's shard, and has no value per element, so it cannot be joined. {WITHOUT}"
                )
            else:
                for name, state in states.items():
                    is_per_element = isinstance(first, StoredTensor) and (first.shape or not holder.shapes[name])
                    state[key] = first if is_per_element and key != "step" else in_memory(first)
        return states
