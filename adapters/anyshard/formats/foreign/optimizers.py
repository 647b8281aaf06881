"""Puts a saved optimizer's state and groups under the plain model's names."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from anyshard.errors import ShardingError
from anyshard.formats.adapters import saved_name
from anyshard.formats.contents import OptimizerRecord, in_memory
from anyshard.formats.equality import same_value
from anyshard.formats.foreign import consolidated, matching
from anyshard.formats.foreign.entries import WITHOUT, StoredEntry
from anyshard.formats.foreign.fairscale_shards import backings
from anyshard.formats.foreign.holders import StoredFlat, hinted_units, members_by_unit, padded_sizes
from anyshard.formats.foreign.matching import Match, MisfitError
from anyshard.formats.foreign.rankfiles import RankFiles
from anyshard.formats.foreign.sections import unwrapped
from anyshard.formats.hints import MODEL_ORDER, Hints, dotted
from anyshard.formats.storage import Location

_UNKNOWN_PARAMETERS = "The files do not tell its frozen parameters from buffers and ties. Pass --model."


class SavedOptimizer:
    """One optimizer's `state_dict` from each rank."""

    def __init__(self, by_rank: list[dict[str, Any]], files: RankFiles) -> None:
        if len(by_rank) == 1 and "anyshard_whole_state" in by_rank[0]:  # the fairscale drop-in's, on the first rank
            by_rank = [{**by_rank[0], "state": by_rank[0]["anyshard_whole_state"]}]
        self.first, self.files = by_rank[0], files
        labels = [[list(group.get("params", ())) for group in each["param_groups"]] for each in by_rank]
        for rank, each in enumerate(labels):
            if each != labels[0]:
                raise files.disagree(rank, "their optimizers' groups")
        # A distributed checkpoint turns every key into a string.
        states = [{str(label): state for label, state in each["state"].items()} for each in by_rank]
        self.groups = [
            [StoredEntry(label, [s.get(str(label), {}) for s in states], files) for label in g] for g in labels[0]
        ]
        self.entries = [entry for group in self.groups for entry in group]
        self.strays = {label for state in states for label in state} - {str(entry.label) for entry in self.entries}
        for entry in self.entries:
            entry.check_one_save()


@dataclasses.dataclass
class Namer:
    holders: list[StoredFlat]
    #: Under every name that leads to one.
    known: dict[str, StoredFlat]
    #: Whether `holders` is in the model's order.
    is_ordered: bool
    #: What the names in an optimizer may lack.
    prefixes: list[str]
    fairscale_metadata: Any
    hints: Hints
    path: Location

    def record(self, saved: SavedOptimizer, given: list[list[str]] | None) -> OptimizerRecord:
        if saved.strays:
            raise ValueError(f"its optimizer has state for {min(saved.strays)!r}, which is in no group")
        try:
            if "param_id_map" in saved.first:
                return self._gathered(saved, given)
            match = self._by_own_names(saved) or self._by_indices(saved.groups, given)
        except MisfitError as error:
            raise ShardingError(f"The optimizer in {str(self.path)!r} cannot be matched. {error} {WITHOUT}") from None
        state: dict[str, dict[str, Any]] = {}
        for entries, holders in zip(saved.groups, match):
            for entry, holder in zip(entries, holders):
                state.update(entry.state_of(holder))
        names = [[name for holder in holders for name in holder.shapes] for holders in match]
        groups = list(map(_group, saved.first["param_groups"], names))
        is_reordered = saved.first.get("is_reordered") or any(holder.is_flat for each in match for holder in each)
        if saved.first.get("is_ungrouped"):
            groups, is_reordered = _regrouped(groups, given), True
        return OptimizerRecord(groups, state, is_ordered=not is_reordered)

    def _by_own_names(self, saved: SavedOptimizer) -> Match | None:
        labels = [group.get("param_names", group.get("params", [])) for group in saved.first["param_groups"]]
        if all(type(entry.label) is str for entry in saved.entries):
            labels = [[entry.label for entry in group] for group in saved.groups]
        if not all(type(group) is list and all(type(name) is str for name in group) for group in labels):
            return None
        found, failure = [], None
        for prefix in self.prefixes:
            names = [[dotted(prefix, unwrapped(name)) for name in group] for group in labels]
            if not any(name in self.known for group in names for name in group):
                names = [[name.removeprefix("module.") for name in group] for group in names]
            names = [[self._stored_name(name) for name in group] for group in names]
            known = dict(self.known)
            for entry, name in zip(saved.entries, (name for group in names for name in group)):
                if type(entry.label) is str and not entry.has_state:  # frozen, and left out of the weights
                    known.setdefault(name, StoredFlat(name, {name: ()}, (0,)))
            try:
                found.append(matching.by_names(saved.groups, names, self.holders, known))
            except MisfitError as error:
                failure = error
        if not found and failure and all(type(entry.label) is str for entry in saved.entries):
            raise MisfitError(str(failure).replace("The given groups", "Its groups"))
        return found[0] if len(found) == 1 else None

    def _stored_name(self, name: str) -> str:
        return saved_name(name) if name not in self.known and saved_name(name) in self.known else name

    def _by_indices(self, groups: list[list[StoredEntry]], given: list[list[str]] | None) -> Match:
        try:
            return self._match(groups, given, self.holders, self.known)
        except MisfitError as error:
            # FSDP1 without original parameters keeps flat state, whatever kind of state dict holds the weights.
            if any(holder.sizes for holder in self.holders) or not all(e.looks_flat for g in groups for e in g):
                raise
            units = hinted_units(self.hints)
            if units is None:
                raise MisfitError(f"{error} If it is of FSDP1's flat parameters, pass --model and --units.") from None
            ranks = min((holder.ranks for holder in self.holders), key=len)
            flat = [StoredFlat(unit, shapes, ranks, is_flat=True) for unit, shapes in units.items()]
            flat = [dataclasses.replace(each, sizes=padded_sizes(each.numel, len(ranks))) for each in flat]
            by_first = {self.known.get(name): holder for holder in flat for name in holder.shapes}
            known = {name: by_first[holder] for name, holder in self.known.items() if holder in by_first}
            try:
                return self._match(groups, given, flat, known)
            except MisfitError:
                raise MisfitError(f"{error} Nor is it of flat parameters with the given --units.") from None

    def _match(
        self,
        groups: list[list[StoredEntry]],
        given: list[list[str]] | None,
        holders: list[StoredFlat],
        known: dict[str, StoredFlat],
    ) -> Match:
        matching.check_possible(groups, holders)
        if given is not None:
            return matching.by_names(groups, given, holders, known)
        # Users cannot name flat buffers, so they get them in order. Parameters are often sorted or picked by hand.
        is_flat = any(holder.is_flat for holder in holders)
        match = matching.by_sizes(groups, holders)
        if match is None and (is_flat or (self.hints.groups == MODEL_ORDER and self.is_ordered)):
            match = matching.by_order(groups, holders) or matching.by_order(groups, self._trained(holders))
        if match is not None:
            return match
        repair = "Pass --groups FILE, a JSON list of lists of parameter names as the optimizer was given them"
        if is_flat:
            repair += "."
        elif self.hints.groups != MODEL_ORDER:
            repair += f", or --groups {MODEL_ORDER} if each group had them in the model's order."
        else:
            repair = f"Nor does their order{'' if self.hints.model else ' without --model'}. {repair}."
        raise MisfitError(f"It has indices in place of names, and the sizes do not settle which is which. {repair}")

    def _trained(self, holders: list[StoredFlat]) -> list[StoredFlat]:
        parameters = self.hints.outline.parameters if self.hints.outline else {}
        return [
            h for h in holders if any(name not in parameters or parameters[name].requires_grad for name in h.shapes)
        ]

    def _gathered(self, saved: SavedOptimizer, given: list[list[str]] | None) -> OptimizerRecord:
        entries, holders = saved.entries, self.holders
        if len(saved.groups) > 1:
            raise MisfitError("It has several groups. Load it with get_shard_from_optim_state_dict.")
        if self.fairscale_metadata and self.fairscale_metadata.get("unpadded"):  # our drop-in's, which lists no units
            self.fairscale_metadata = None
        if given is not None:
            if len(given) != 1 or not all(name in self.known for name in given[0]):
                raise MisfitError("It has one group of the model's parameters, and the given groups are others.")
            members = {self.known[name] for name in given[0]}
            holders = [holder for holder in holders if holder in members]
        elif self.fairscale_metadata:
            members = {self.known[name] for _, shapes, _ in backings(self.fairscale_metadata) for name in shapes}
            holders = [holder for holder in holders if holder in members]
        found = self._match_units(entries, saved.first["param_id_map"], holders)
        if not set(found.values()) <= set(holders):
            raise MisfitError("It has state for parameters that the given groups lack.")
        if given is None and len(found) == len(entries):
            holders = [holder for holder in holders if holder in set(found.values())]
        elif given is None and len(holders) != len(entries):
            raise MisfitError(_UNKNOWN_PARAMETERS)
        state = {name: each for entry, holder in found.items() for name, each in entry.state_of(holder).items()}
        import torch

        for each in state.values():
            if type(each.get("step")) is float:  # fairscale unpacked torch's tensor
                each["step"] = torch.tensor(each["step"], dtype=torch.float32, device="cpu")
        group = _group(saved.first["param_groups"][0], [holder.key for holder in holders])
        return OptimizerRecord([group], state, is_ordered=False)

    def _match_units(
        self, entries: list[StoredEntry], unit_of: dict[int, Any], holders: list[StoredFlat]
    ) -> dict[StoredEntry, StoredFlat]:
        from anyshard.plan.units import has_forward

        outline, trained = self.hints.outline, self._trained(holders)
        units: Mapping[str, Iterable[str]] | None
        if self.fairscale_metadata:
            units = {key: shapes for key, shapes, _ in backings(self.fairscale_metadata)}
        else:
            pool = trained if len(trained) == sum(entry.has_state for entry in entries) else holders
            called = None if outline is None else {"", *(p for p, each in outline.modules.items() if has_forward(each))}
            if (found := consolidated.in_any_units(entries, unit_of, pool, called)) is not None:
                return found
            units = _units_by_glob(self.hints.units, holders) if outline is None else hinted_units(self.hints)
            if units is None:
                flags = "--units" if outline else "--model, and --units if that is not enough"
                raise MisfitError(f"Its indices run unit by unit, and the files do not settle the units. Pass {flags}.")
            if (found := consolidated.in_any_units(entries, unit_of, pool, units)) is not None:
                return found
        known = [[self.known[name] for name in unit if name in self.known] for unit in units.values()]
        if outline is None and sum(map(len, known)) > len(entries):
            raise MisfitError(_UNKNOWN_PARAMETERS)
        return consolidated.in_given_units(entries, unit_of, [unit for unit in known if unit])


def _units_by_glob(patterns: list[str] | None, holders: list[StoredFlat]) -> dict[str, list[str]] | None:
    """Without the model, units can only be globs of module names."""
    if patterns is None:
        return None
    from anyshard.plan.units import matching as units_matching

    names = [holder.key.split(".") for holder in holders]
    paths = dict.fromkeys(".".join(name[:depth]) for name in names for depth in range(1, len(name)))
    try:
        chosen = {path for pattern in patterns for path in units_matching("--units", pattern, paths)}
    except ShardingError as error:
        raise MisfitError(f"{error} For class names, pass --model too.") from None
    return members_by_unit([holder.key for holder in holders], ["", *filter(chosen.__contains__, paths)])


def _group(saved: dict[str, Any], names: list[str]) -> dict[str, Any]:
    # "anyshard_pieces" ties a state dict to one rank's pieces, and this state is whole.
    settings = {key: value for key, value in saved.items() if key not in ("param_names", "anyshard_pieces")}
    return {**in_memory(settings), "params": names}


def _regrouped(singles: list[dict[str, Any]], given: list[list[str]] | None) -> list[dict[str, Any]]:
    """Groups of one parameter each, joined where their settings are equal, and their given groups too."""
    home = {name: index for index, group in enumerate(given or ()) for name in group}
    groups: list[dict[str, Any]] = []
    for single in singles:
        (name,) = single["params"]
        for group in groups:
            if home.get(group["params"][0]) == home.get(name) and same_value({**group, "params": [name]}, single):
                group["params"].append(name)
                break
        else:
            groups.append(single)
    return groups
