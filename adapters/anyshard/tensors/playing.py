"""Makes the calls of a tape: on the ranks' parts, or on tensors that torch's functions take as they are."""

from __future__ import annotations

import collections
import functools
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Callable

import torch

from anyshard.tensors import reductions
from anyshard.tensors.reductions import Reduction
from anyshard.tensors.tape import Reshape, Tape, TapeEntry, Value, call

#: It reads and writes the slots.
_Action = Callable[[list[Any]], None]


def play(entry: TapeEntry, slots: list[Any]) -> None:
    """On global tensors this is right whatever the other ranks do."""
    if isinstance(entry.function, Reduction):
        for operand, output in zip(entry.read, entry.outputs):
            slots[output.slot] = reductions.of_tensor(entry.function, slots[operand.slot])
    elif entry.is_on_lists:
        _call_on_lists(entry, range(len(entry.outputs)), slots)
    else:
        _call(entry.function, entry.operands, entry.keywords, entry.outputs[0].slot, slots)


def play_all(entries: Sequence[TapeEntry], kept: Collection[Value], slots: list[Any]) -> None:
    calls = [entry for entry in entries if entry.function is not None]
    for entry, dead in zip(calls, _deaths([(*entry.read, *entry.outputs) for entry in calls], kept)):
        play(entry, slots)
        for slot in dead:
            slots[slot] = None


class Playback:
    """For the parts.

    Each call is in the first *stage* in which its operands are known, and a sum or norm is known from the next stage
    on. So one collective serves all reductions of a stage, however many tensors those are of.
    """

    def __init__(self, tape: Tape, kept: list[Value]) -> None:
        """`kept` are the results that are needed afterwards."""
        self.kept, self.digest = kept, tape.digest()
        needed = _needed(tape.entries, kept)
        actions: list[tuple[_Action, Sequence[Value]]] = []
        for stage in _stages(tape.entries):
            totals: dict[tuple[Any, ...], list[tuple[Value, Value]]] = collections.defaultdict(list)
            for entry in stage:
                if isinstance(entry.function, Reduction):
                    for operand, output in zip(entry.read, entry.outputs):
                        totals[entry.function, operand.split.group_id, output.kind].append((operand, output))
                if (action := _on_parts(entry, needed)) is not None:
                    actions.append((action, (*entry.read, *entry.outputs)))
            for (reduction, _, _), pairs in totals.items():
                operands, outputs = zip(*pairs)
                actions.append(
                    (functools.partial(_join, reduction, [each.split for each in operands], outputs), outputs)
                )
        deaths = _deaths([used for _, used in actions], kept)
        self._actions = [(action, dead) for (action, _), dead in zip(actions, deaths)]

    def run(self, slots: list[Any]) -> None:
        """On all ranks, which may write the parts directly. The slot of an empty result stays None."""
        for action, dead in self._actions:
            action(slots)
            for slot in dead:
                slots[slot] = None


def _stages(entries: Iterable[TapeEntry]) -> list[list[TapeEntry]]:
    """The same on all ranks. Within a stage the calls keep their order."""
    stages: dict[int, list[TapeEntry]] = collections.defaultdict(list)
    known: dict[Value, int] = collections.defaultdict(int)
    last_used: dict[Value, int] = collections.defaultdict(int)
    for entry in entries:
        if entry.function is not None:
            stage = max([*map(known.__getitem__, entry.read), *map(last_used.__getitem__, entry.outputs)])
            for value in entry.read:
                last_used[value] = max(last_used[value], stage)
            for value in entry.outputs:
                known[value] = last_used[value] = stage + isinstance(entry.function, Reduction)
            stages[stage].append(entry)
    return [stages[stage] for stage in sorted(stages)]


def _needed(entries: Sequence[TapeEntry], kept: Iterable[Value]) -> set[Value]:
    """On this rank. It has no part of many tensors, and then needs no scalars for them either."""
    outside = [value for entry in entries if entry.function is None for value in entry.outputs]
    needed = {value for value in (*kept, *outside) if not value.is_empty}
    count = -1
    while count != len(needed):  # every write to a needed value runs, also one that comes after its last use
        count = len(needed)
        for entry in reversed(entries):
            if isinstance(entry.function, Reduction) or not needed.isdisjoint(entry.outputs):
                needed.update(value for value in entry.read if not value.is_empty)
    return needed


def _deaths(uses: Sequence[Sequence[Value]], kept: Iterable[Value]) -> list[list[int]]:
    """For each call, the slots that no later one uses."""
    later, deaths = set(kept), []
    for used in reversed(uses):
        deaths.append([value.slot for value in used if value not in later])
        later.update(used)
    return deaths[::-1]


def _on_parts(entry: TapeEntry, needed: set[Value]) -> _Action | None:
    if isinstance(entry.function, Reduction):
        pairs = [(part.slot, output.slot) for part, output in zip(entry.read, entry.outputs) if not part.is_empty]
        if not pairs:
            return None
        parts, outputs = zip(*pairs)
        return functools.partial(_reduce, entry.function, parts, outputs)
    if needed.isdisjoint(entry.outputs):
        return None
    if entry.is_on_lists:
        return functools.partial(
            _call_on_lists, entry, [row for row, each in enumerate(entry.outputs) if each in needed]
        )
    function = torch.clone if isinstance(entry.function, Reshape) else entry.function
    return functools.partial(_call, function, entry.operands, entry.keywords, entry.outputs[0].slot)


def _call(function: Any, operands: Sequence[int], keywords: Sequence[str], output: int, slots: list[Any]) -> None:
    """A function in place gives its first operand."""
    if keywords:
        slots[output] = call(function, list(map(slots.__getitem__, operands)), keywords)
    else:
        slots[output] = function(*map(slots.__getitem__, operands))


def _call_on_lists(entry: TapeEntry, rows: Sequence[int], slots: list[Any]) -> None:
    operands = [[slots[each[row]] for row in rows] if type(each) is list else slots[each] for each in entry.operands]
    results = call(entry.function, operands, entry.keywords)
    for row, result in () if entry.in_place else zip(rows, results):
        slots[entry.outputs[row].slot] = result


def _reduce(reduction: Reduction, operands: Sequence[int], outputs: Sequence[int], slots: list[Any]) -> None:
    for output, own in zip(outputs, reductions.of_parts(reduction, list(map(slots.__getitem__, operands)))):
        slots[output] = own


def _join(reduction: Reduction, splits: Sequence[Any], outputs: Sequence[Value], slots: list[Any]) -> None:
    own, kind = [slots[each.slot] for each in outputs], outputs[0].kind
    for output, total in zip(outputs, reductions.joined(reduction, own, splits, kind.dtype, kind.device)):
        slots[output.slot] = total
