"""Names the optimizer state that fairscale gathered. Its indices run unit by unit, and the units are not saved."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from anyshard.formats.foreign.entries import StoredEntry
from anyshard.formats.foreign.holders import StoredFlat
from anyshard.formats.foreign.matching import MisfitError

_MAX_STATES = 20_000

# The units that are open, each as its depth, its number and how many of its entries are placed; and how many began.
_State = tuple[tuple[tuple[int, int, int], ...], int]
_ENTER, _LEAVE = "enter", "leave"


def in_given_units(
    entries: list[StoredEntry], unit_of: Mapping[int, Any], units: list[list[StoredFlat]]
) -> dict[StoredEntry, StoredFlat]:
    numbered = [(number, holder) for number, unit in enumerate(units) for holder in unit]
    pairs = list(zip(entries, numbered))
    fits = all(unit_of[entry.label] in (None, number) and entry.fits(holder) for entry, (number, holder) in pairs)
    if len(numbered) != len(entries) or not fits:
        counts = list(collections.Counter(unit for unit in unit_of.values() if unit is not None).values())
        raise MisfitError(
            f"Its trained units have {_listed(counts)} parameters, and the given --units have "
            f"{_listed([len(unit) for unit in units])} or other shapes."
        )
    return {entry: holder for entry, (_, holder) in pairs if entry.has_state}


def _listed(counts: list[int]) -> str:
    return ", ".join(map(str, counts[:12])) + (", ..." if len(counts) > 12 else "")


def in_any_units(
    entries: list[StoredEntry],
    unit_of: Mapping[int, Any],
    holders: Sequence[StoredFlat],
    wrappable: Container[str] | None,
) -> dict[StoredEntry, StoredFlat] | None:
    """Tries every way to wrap those modules, or any. None unless all that fit give the same match."""
    trained = [entry for entry in entries if unit_of[entry.label] is not None]
    units = [list(unit) for _, unit in itertools.groupby(trained, lambda entry: unit_of[entry.label])]
    spare = len(holders) - len(trained)
    # Matches so far share their beginnings: each is a number, which stands for an earlier one and one more pair.
    numbers: dict[tuple[int, StoredEntry, StoredFlat], int] = {}
    reached: dict[_State, set[int]] = {((), 0): {0}}
    depth = seen = 0
    for event, path in _walk(holders):
        following: dict[_State, set[int]] = collections.defaultdict(set)
        seen += isinstance(event, StoredFlat)
        for (opened, begun), matches in reached.items():
            at, unit, placed = opened[-1] if opened else (-1, 0, 0)
            if event == _ENTER:
                following[opened, begun] |= matches
                if begun < len(units) and (wrappable is None or path in wrappable):
                    following[(*opened, (depth, begun, 0)), begun + 1] |= matches
            elif isinstance(event, StoredFlat):
                unplaced = sum(len(units[number]) - count for _, number, count in opened)
                if seen - (sum(map(len, units[:begun])) - unplaced) <= spare:
                    following[opened, begun] |= matches
                if opened and placed < len(units[unit]) and units[unit][placed].fits(event):
                    pairs = [(match, units[unit][placed], event) for match in matches]
                    longer = {numbers.setdefault(pair, len(numbers) + 1) for pair in pairs}
                    following[(*opened[:-1], (at, unit, placed + 1)), begun] |= longer
            elif at != depth - 1:
                following[opened, begun] |= matches
            elif placed == len(units[unit]):
                following[opened[:-1], begun] |= matches
        depth += (event == _ENTER) - (event == _LEAVE)
        reached = {state: set(sorted(matches)[:2]) for state, matches in following.items()}
        if len(reached) > _MAX_STATES:
            return None
    matches = reached.get(((), len(units)), set())
    if len(matches) != 1:
        return None
    links, number, found = list(numbers), matches.pop(), {}
    while number:
        number, entry, holder = links[number - 1]
        found[entry] = holder
    return found


def _walk(holders: Sequence[StoredFlat]) -> Iterator[tuple[str | StoredFlat, str]]:
    """Through the module tree that the names spell, with the path of each module that is entered."""
    here: list[str] = []
    yield _ENTER, ""
    for holder in holders:
        path = holder.key.split(".")[:-1]
        while here != path[: len(here)]:
            here.pop()
            yield _LEAVE, ""
        yield from ((_ENTER, ".".join(path[: depth + 1])) for depth in range(len(here), len(path)))
        here = path
        yield holder, ""
    yield from [(_LEAVE, "")] * (len(here) + 1)
