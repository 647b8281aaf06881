"""What an index of a saved optimizer can stand for: one parameter, or a flat buffer of several."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Collection, Iterable, Sequence

from anyshard.formats.contents import StoredTensor
from anyshard.formats.foreign.assembled import Joined
from anyshard.formats.hints import Hints, Outline, Shape, is_within


@dataclasses.dataclass(frozen=True, eq=False)
class StoredFlat:
    key: str
    #: The parameters in it, back to back.
    shapes: dict[str, Shape]
    #: The files that hold one copy of it, in order.
    ranks: tuple[int, ...]
    #: How many elements each of those has, if the weights tell.
    sizes: tuple[int, ...] | None = None
    is_flat: bool = False
    frozen: bool = False

    @property
    def numel(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def cut(self, pieces: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
        flat, start = Joined([self.numel], pieces), 0
        tensors: dict[str, StoredTensor] = {}
        for name, shape in self.shapes.items():
            tensors[name] = Joined(shape, [flat], start)
            start += math.prod(shape)
        return tensors


def padded_sizes(numel: int, ranks: int) -> tuple[int, ...]:
    """fairscale and FSDP1 give every rank as many elements, and pad the end."""
    return (-(-numel // ranks),) * ranks


def members_by_unit(names: Iterable[str], units: Collection[str]) -> dict[str, list[str]]:
    """Each name goes to the innermost unit around it."""
    members: dict[str, list[str]] = {unit: [] for unit in units}
    for name in names:
        path = name
        while path:
            path = path.rpartition(".")[0]
            if path in members:
                members[path].append(name)
                break
    return members


def first_in_unit(outline: Outline, names: Iterable[str]) -> dict[str, str]:
    """For each name, the one under which a flat buffer holds it. A tie between units is two copies."""
    first: dict[str, str] = {}
    return {name: first.setdefault(outline.first_name[name], name) for name in names}


def hinted_units(hints: Hints) -> dict[str, dict[str, Shape]] | None:
    """The parameters of each unit that the caller named, in the order in which a wrapper lists them."""
    outline = hints.outline
    if outline is None or hints.units is None:
        return None
    from anyshard.config import ShardConfig
    from anyshard.plan.units import choose_units

    chosen = choose_units(outline.root, ShardConfig(units=hints.units))
    paths = [path for path, module in outline.modules.items() if not path or module in chosen]
    members = members_by_unit(outline.parameters, [path for path in paths if is_within(path, outline.scope)])
    return {
        unit: {name: outline.shape(name) for name in first_in_unit(outline, names).values()}
        for unit, names in members.items()
        if names
    }
