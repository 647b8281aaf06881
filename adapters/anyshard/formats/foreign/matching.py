"""Finds what the indices of a saved optimizer stand for. A wrong match has the right shapes, so none is guessed."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Optional

from anyshard.errors import ShardingError, did_you_mean, some_of
from anyshard.formats.foreign.entries import StoredEntry
from anyshard.formats.foreign.holders import StoredFlat

#: A holder for each entry of each group.
Match = list[list[StoredFlat]]
_MAX_STEPS = 500_000
_Trail = Optional[tuple["_Trail", int, StoredFlat]]


class MisfitError(ShardingError):
    """The indices cannot stand for these holders."""


def by_names(
    groups: list[list[StoredEntry]],
    names: list[list[str]],
    holders: Sequence[StoredFlat],
    known: Mapping[str, StoredFlat],
) -> Match:
    """`names` is the groups as the user passed them. For flat buffers, it gives only membership."""
    if len(names) != len(groups):
        raise MisfitError(f"It has {len(groups)} group(s), and {len(names)} were given.")
    counts = collections.Counter(name for group in names for name in group)
    if repeated := [name for name, count in counts.items() if count > 1]:
        raise MisfitError(f"The given groups have {some_of(repeated)} more than once.")
    order = {holder: position for position, holder in enumerate(holders)}
    match = []
    for index, (entries, group) in enumerate(zip(groups, names)):
        if unknown := [name for name in group if name not in known]:
            hint = did_you_mean(unknown[0], known)
            raise MisfitError(f"The given groups have {some_of(unknown)}, which the checkpoint lacks.{hint}")
        found = list(dict.fromkeys(known[name] for name in group))
        if any(holder.is_flat for holder in found):
            found.sort(key=order.__getitem__)
        if len(found) != len(entries):
            kind = "flat buffer" if any(holder.is_flat for holder in holders) else "parameter"
            raise MisfitError(f"Its group {index} has {len(entries)} {kind}(s), and the given one has {len(found)}.")
        for entry, holder in zip(entries, found):
            if not entry.fits(holder):
                raise MisfitError(
                    f"The given groups make its index {entry.label!r} {holder.key!r}, but the state there has "
                    f"{entry.describe()}."
                )
        match.append(found)
    seen: set[StoredFlat] = set()
    for holder in (holder for found in match for holder in found):
        if holder in seen:
            raise MisfitError(f"The given groups part names that are tied to, or flattened with, {holder.key!r}.")
        seen.add(holder)
    return match


def _may_be(entry: StoredEntry, holder: StoredFlat) -> bool:
    return not (holder.frozen and entry.has_state) and entry.fits(holder)


def check_possible(groups: list[list[StoredEntry]], holders: Sequence[StoredFlat]) -> None:
    for entry in (entry for group in groups for entry in group):
        if entry.has_shape and not any(map(entry.fits, holders)):
            raise MisfitError(
                f"Its index {entry.label!r} has state of {entry.describe()}, which fits no parameter. It may be one "
                "rank's piece, saved without the others'."
            )


def by_sizes(groups: list[list[StoredEntry]], holders: Sequence[StoredFlat]) -> Match | None:
    """The match, if the sizes leave no other, in whatever order the user listed the parameters."""
    found: dict[StoredEntry, StoredFlat] = {}
    for entry in (entry for group in groups for entry in group if entry.has_shape):
        fitting = [holder for holder in holders if _may_be(entry, holder)]
        if len(fitting) != 1:
            return None
        found[entry] = fitting[0]
    used = set(found.values())
    left = [holder for holder in holders if holder not in used]
    loose = [[entry for entry in group if entry not in found] for group in groups]
    if len(used) != len(found):
        return None
    if any(loose):
        # Those without state are interchangeable, if they are all that is left and share a group.
        entries = max(loose, key=len)
        if sum(map(len, loose)) != len(entries) or len(entries) != len(left):
            return None
        if len(entries) > 1 and any(entry.has_state for entry in entries):
            return None
        found.update(zip(entries, left))
    return [[found[entry] for entry in group] for group in groups]


def by_order(groups: list[list[StoredEntry]], holders: Sequence[StoredFlat]) -> Match | None:
    """The match in which each group keeps the order of `holders`, if there is exactly one."""
    lengths, steps = tuple(map(len, groups)), 0
    # By how far each group has come: in how many ways, and one of them.
    reached: dict[tuple[int, ...], tuple[int, _Trail]] = {(0,) * len(groups): (1, None)}
    for position, holder in enumerate(holders):
        needed = sum(lengths) - (len(holders) - position - 1)
        following = {cursors: value for cursors, value in reached.items() if sum(cursors) >= needed}
        for cursors, (ways, trail) in reached.items():
            steps += len(groups)
            if steps > _MAX_STEPS:
                return None
            for index, (cursor, group) in enumerate(zip(cursors, groups)):
                if cursor < len(group) and _may_be(group[cursor], holder):
                    moved = (*cursors[:index], cursor + 1, *cursors[index + 1 :])
                    following[moved] = (min(ways + following.get(moved, (0,))[0], 2), (trail, index, holder))
        reached = following
    ways, trail = reached.get(lengths, (0, None))
    if ways != 1:
        return None
    match: Match = [[] for _ in groups]
    while trail is not None:
        trail, index, holder = trail
        match[index].insert(0, holder)
    return match
