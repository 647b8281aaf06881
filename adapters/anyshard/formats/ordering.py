"""The order of the names in an optimizer's groups. torch's `load_state_dict` goes by it, and ignores the names."""

from __future__ import annotations

from typing import Any

from anyshard.errors import some_of
from anyshard.formats.contents import Contents, OptimizerRecord
from anyshard.formats.hints import MODEL_ORDER, Hints


def order_groups(contents: Contents, hints: Hints) -> str | None:
    """As the user gives them, or else as the plain optimizer had them. Returns what remains in doubt."""
    doubts, first = [], contents.first_names()
    in_model = _model_order(contents, hints)
    for key, record in contents.optimizers.items():
        given = None if hints.groups is None or isinstance(hints.groups, str) else hints.groups.get(key)
        if given is not None and _follow(record, given, first):
            continue
        if in_model is None:
            if not record.is_ordered:
                doubts.append("The files do not say in which order the plain optimizer had its parameters.")
            continue
        for group in record.groups:
            ordered = sorted(group["params"], key=lambda name: in_model.get(name, len(in_model)))
            if not record.is_ordered or hints.groups == MODEL_ORDER:
                group["params"] = ordered
            elif moved := [name for name, other in zip(group["params"], ordered) if name != other]:
                doubts.append(f"The saved optimizer has {some_of(moved, 3)} in another order than the model.")
        record.is_ordered = True
    return doubts[0] if doubts else None


def _follow(record: OptimizerRecord, given: list[list[str]], first: dict[str, str]) -> bool:
    """Whether the given groups are the saved ones."""
    unmatched, groups = list(record.groups), list[dict[str, Any]]()
    for names in given:
        places = {first.get(name, name): place for place, name in enumerate(names)}
        same = next((each for each in unmatched if {first.get(n, n) for n in each["params"]} == places.keys()), None)
        if same is None:
            return False
        unmatched = [each for each in unmatched if each is not same]
        by_place = {places[first.get(name) or name]: name for name in same["params"]}
        groups.append({**same, "params": [by_place[place] for place in sorted(by_place)]})
    record.groups, record.is_ordered = groups + unmatched, True
    return True


def _model_order(contents: Contents, hints: Hints) -> dict[str, int] | None:
    """A state dict's `_metadata` lists the modules in order, and a module's own parameters come before its children."""
    names = list(hints.outline.parameters if hints.outline else contents.tensors)
    if hints.outline is None:
        modules = {path: place for place, path in enumerate(contents.versions)}
        trained = (name for record in contents.optimizers.values() for each in record.groups for name in each["params"])
        if not all(name.rpartition(".")[0] in modules for name in trained):
            return None
        names.sort(key=lambda name: modules.get(name.rpartition(".")[0], len(modules)))
    first, places = contents.first_names(), dict[str, int]()
    return {name: places.setdefault(first.get(name, name), place) for place, name in enumerate(names)}
