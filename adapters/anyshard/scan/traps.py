"""Mistakes and surprises in code that shards."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator

import libcst as cst

from anyshard.scan import removed
from anyshard.scan.catalog import OURS_GLOBAL, OURS_LOCAL, REFUSED_ARGUMENTS, TITLES
from anyshard.scan.codebase import Codebase
from anyshard.scan.defaults import DEFAULTS
from anyshard.scan.findings import Finding
from anyshard.scan.outline import Keywords, Mention
from anyshard.scan.private import ARE_NONE, MISSING_FUNCTIONS, MISSING_MEMBERS, NAMES
from anyshard.scan.sources import Source
from anyshard.scan.sums import find_sums, may_have_sums
from anyshard.scan.syntax import Ranks, code_of, is_off

_FLAT = {"fairscale", "fsdp1"}
_PLAIN_CLIPPER = re.compile(r"torch\.nn\.utils(\.clip_grad)?\.clip_grad_norm_?")
_PLAIN_SCALER = re.compile(r"torch(\.cuda|\.cpu)?\.amp(\.grad_scaler)?\.GradScaler")
_COLLECTIVE_FUNCTION = re.compile(r"torch\.distributed\.checkpoint\..*(save|save_state_dict|get_\w*state_dict)")
_COLLECTIVE_METHODS = {"summon_full_params", "gather_full_optim_state_dict", "full_tensor"}
_COLLECTIVE_METHODS |= {"optim_state_dict", "full_optim_state_dict"}
_MODEL = re.compile(r"(?!.*(unwrapped|plain|cpu)).*(model|module|fsdp|network).*|net", re.IGNORECASE)
_OPTIMIZER = re.compile(r"(?!.*sched)(.*optim.*|opt(_\w+)?|\w+_opt)", re.IGNORECASE)
_NO_PRIVATE_NAMES = "model.gathered(), model.reshard() and model.plan are the same on every release"
_OLD_PATHS = "`anyshard run` serves its DummyProcessGroup and ProcessGroupName"
_SAVE = "model.save(path, optimizer=optimizer) on every rank"


def find_traps(codebase: Codebase) -> Iterator[Finding]:
    for source in codebase.outlines:
        file = _File(codebase, source)
        for check in (file.removed_names, file.local_state, file.refused_members, file.summed_norms):
            yield from check()
        for keywords in file.outline.keywords:
            yield from (*file.defaults(keywords), *file.refused_arguments(keywords))
        for mention in file.calls:
            if backends := codebase.backends(source, mention.place.owner):
                yield from file.rank_zero_save(mention, backends)
                for check_on_flat in (file.plain_clipping, file.plain_scaler, file.parameter_groups):
                    yield from check_on_flat(mention, backends & _FLAT)


class _File:
    def __init__(self, codebase: Codebase, source: Source) -> None:
        self._codebase, self._source, self.outline = codebase, source, codebase.outlines[source]
        self._backends = codebase.backends(source)
        self.calls = [each for each in self.outline.mentions if each.call]
        #: By what the result is assigned to, the first call that wraps.
        self._wraps = {each.place.target: each for each in reversed(self.calls) if codebase.wraps(source, each)}
        self._keywords = {id(each.callee): each.values for each in self.outline.keywords}
        self._last_names = {each.chain[-1] for each in self.outline.mentions}
        self._own_names = self.outline.defined | {each.chain[-1] for each in self.outline.mentions if each.is_assigned}
        # What the checks ask about the whole file, so that none goes through it again for each call.
        self._has_weight_decay = "weight_decay" in source.text
        self._has_sharded_scaler = any(
            symbol.name == "ShardedGradScaler" for each in self.calls for symbol in codebase.symbols(source, each)
        )
        self._may_be_unflattened = any(map(is_off, self._values_of("flatten_parameters")))
        self._may_keep_names = not all(map(is_off, self._values_of("use_orig_params")))
        clippers = (each for each in self.calls if each.chain[-1] == "clip_grad_norm_")
        self._with_other_clipper = {each.place.scope for each in clippers if not self._is(each, _PLAIN_CLIPPER)}
        self._called_by_others = collections.Counter(
            (each.place.scope, each.chain[-1]) for each in self.calls if each.place.ranks is Ranks.OTHERS
        )
        saved = (each for each in self.outline.mentions if "save" in each.place.within)
        self._saved_by_first = {(each.place.scope, each.chain) for each in saved if each.place.ranks is Ranks.FIRST}

    def _report(self, node: cst.CSTNode, kind: str, backends: Iterable[str], what: str, fix: str) -> Iterator[Finding]:
        for backend in {OURS_GLOBAL if each == OURS_LOCAL else each for each in backends}:  # both are shown as ours
            yield Finding(str(self._source.path), self.outline.line_of(node), kind, backend, what, fix)

    def _is(self, mention: Mention, pattern: re.Pattern[str]) -> bool:
        targets = self._codebase.targets(self._source, mention)
        return any(pattern.fullmatch(each.path) and not each.is_subclass for each in targets)

    def _values_of(self, keyword: str) -> list[cst.BaseExpression]:
        return [each.values[keyword] for each in self.outline.keywords if keyword in each.values]

    def plain_clipping(self, mention: Mention, backends: set[str]) -> Iterator[Finding]:
        if not self._is(mention, _PLAIN_CLIPPER):
            return
        # Code that also calls the wrapper's method has another branch for models that are not sharded.
        if mention.place.scope not in self._with_other_clipper:
            what = "torch's clip_grad_norm_ sees one rank's flat shards, so each rank clips by another, too small norm"
            yield from self._report(mention.node, "plain-clipping", backends, what, "model.clip_grad_norm_(max_norm)")

    def plain_scaler(self, mention: Mention, backends: set[str]) -> Iterator[Finding]:
        if not self._is(mention, _PLAIN_SCALER):
            return
        given = self._keywords[id(mention)]
        if not self._has_sharded_scaler and not ("enabled" in given and is_off(given["enabled"])):
            what = "torch's GradScaler sees one rank's flat shards, so after an overflow the ranks' scales diverge"
            yield from self._report(mention.node, "plain-scaler", backends, what, "model.grad_scaler()")

    def parameter_groups(self, mention: Mention, backends: set[str]) -> Iterator[Finding]:
        if mention.chain[-1] != "named_parameters" or not self._has_weight_decay:
            return
        wrap = self._wraps.get(mention.chain[:-1])
        if wrap is None or self.outline.line_of(wrap.node) >= self.outline.line_of(mention.node):
            return
        if self._may_be_unflattened:
            backends = backends - {"fairscale"}
        if self._may_keep_names:
            backends = backends - {"fsdp1"}
        what = "after wrapping, named_parameters() has only flat parameters, so groups by name or ndim match nothing"
        fix = "model.named_parameters() keeps the plain names and ndim, so such groups start to work"
        yield from self._report(mention.node, "flat-names", backends, what, fix)

    def rank_zero_save(self, mention: Mention, backends: set[str]) -> Iterator[Finding]:
        *owners, method = mention.chain
        if method == "state_dict":
            backends = backends - {OURS_GLOBAL}  # one rank may read global parameters alone
        owner = owners[-1] if owners else ""
        is_optimizer = bool(_OPTIMIZER.fullmatch(owner))
        is_wrapped = bool(owners) and tuple(owners) in self._wraps
        is_model = is_wrapped or (bool(_MODEL.fullmatch(owner)) and not is_optimizer)
        local, collective = set(), set()
        if method == "local_state_dict" or (method == "state_dict" and is_optimizer):
            local = backends
        elif method in ("state_dict", "save_pretrained") and is_model and not self._has_whole_weights(mention):
            local, collective = backends & {"fsdp2"}, backends - {"fsdp2"}
        elif method in _COLLECTIVE_METHODS or self._is(mention, _COLLECTIVE_FUNCTION):
            collective = backends
        if not (local or collective):
            return
        if self._called_by_others[mention.place.scope, method] > (mention.place.ranks is Ranks.OTHERS):
            return
        call = f"{'.'.join(filter(None, mention.chain))}()"
        if mention.place.ranks is Ranks.FIRST:
            what = f"{call} needs all ranks, and only rank 0 calls it, so the job hangs"
            yield from self._report(mention.node, "rank-0-save", collective, what, _SAVE)
        if mention.place.ranks is Ranks.FIRST or self._is_saved_by_rank_zero(mention):
            what = f"{call} holds one rank's shards, and only rank 0 saves it, so the others' are lost"
            yield from self._report(mention.node, "rank-0-save", local, what, _SAVE)

    def _has_whole_weights(self, mention: Mention) -> bool:
        assert mention.call
        is_given_them = any(each.keyword and each.keyword.value == "state_dict" for each in mention.call.args)
        is_gathered = bool({"summon_full_params", "gathered"}.intersection(mention.place.within))
        return is_given_them or is_gathered or (mention.place.ranks is Ranks.ALL and "full_tensor" in self._last_names)

    def _is_saved_by_rank_zero(self, mention: Mention) -> bool:
        """Its result goes straight into a variable, which rank 0 passes to a `save`."""
        place = mention.place
        is_direct = place.innermost in (None, "dict", "state_dict_type")
        return is_direct and (place.scope, place.target) in self._saved_by_first

    def summed_norms(self) -> Iterator[Finding]:
        what = (
            "this adds up a norm or size over the ranks, and with global parameters each rank has the whole one already"
        )
        fix = 'drop the sum, or pass parameters="local" where the model is sharded'
        owners = {each.call: each.place.owner for each in self.calls}
        may_apply = self._codebase.is_all_global or any(self._is_global(owner) for owner in set(owners.values()))
        if may_apply and may_have_sums(self._source.text):
            for call in find_sums(self.outline.module):
                if self._codebase.is_all_global or self._is_global(owners.get(call, "")):
                    yield from self._report(call, "summed-norm", [OURS_GLOBAL], what, fix)

    def _is_global(self, owner: str) -> bool:
        return self._codebase.backends(self._source, owner) == {OURS_GLOBAL}

    def removed_names(self) -> Iterator[Finding]:
        paths: list[tuple[cst.CSTNode, str]] = [(each.node, each.path) for each in self.outline.imports]
        imported = {removed.fate_of(path) for _, path in paths}
        for mention in self.outline.mentions:
            found = (each.path for each in self._codebase.targets(self._source, mention) if not each.source)
            paths += [(mention.node, path) for path in found if removed.fate_of(path) not in imported]
        for node, path in paths:
            if fate := removed.fate_of(path):
                backend = "fairscale" if "fairscale" in path else "fsdp2" if "_composable.fsdp" in path else "fsdp1"
                fix = _OLD_PATHS if backend == "fairscale" else _NO_PRIVATE_NAMES
                yield from self._report(node, "removed-name", [backend], fate, fix)
        for mention in self.outline.mentions:
            for name in (removed.ATTRIBUTES.keys() & mention.chain[1:]) - self._own_names:
                backends = self._codebase.backends(self._source, mention.place.owner) & {"fsdp1"}
                what = f"FSDP1's {name} is gone from torch {removed.ATTRIBUTES[name]}"
                yield from self._report(mention.node, "removed-name", backends, what, _NO_PRIVATE_NAMES)

    def local_state(self) -> Iterator[Finding]:
        what = "LOCAL_STATE_DICT files are bound to the rank count and the wrapping, and FSDP2 has nothing like them"
        fix = f"{_SAVE}; `anyshard convert` reads the old files"
        for mention in self.outline.mentions:
            if any(each.member == "LOCAL_STATE_DICT" for each in self._codebase.symbols(self._source, mention)):
                yield from self._report(mention.node, "local-state-dict", ["fsdp1"], what, fix)
        for word, node in self.outline.words:
            if word == "LOCAL_STATE_DICT":
                yield from self._report(node, "local-state-dict", self._backends & {"fsdp1"}, what, fix)

    def refused_members(self) -> Iterator[Finding]:
        for mention in self.outline.mentions:
            for name in NAMES.intersection(mention.chain[1:]) - ARE_NONE.intersection(mention.chain[-1:]):
                for backend in self._codebase.backends(self._source, mention.place.owner) & MISSING_MEMBERS.keys():
                    # A class may have a member of its own with that name, unless it extends the wrapper.
                    is_own = mention.chain[:2] == ("self", name) and not self._extends_wrapper(mention.place.owner)
                    if name in MISSING_MEMBERS[backend] and not is_own:
                        what, fix = f"the drop-in has no {name}", MISSING_MEMBERS[backend][name]
                        yield from self._report(mention.node, "no-equivalent", [backend], what, fix)
            if mention.call and self._is(mention, MISSING_FUNCTIONS):
                what = f"{mention.chain[-1]} needs FSDP1's flat parameters, and the drop-in has none"
                yield from self._report(mention.node, "no-equivalent", ["fsdp1"], what, "summon_full_params()")

    def _extends_wrapper(self, name: str) -> bool:
        return any(each.shards for each in self._codebase.symbols_named(self._source, name))

    def _receivers(self, keywords: Keywords) -> set[tuple[str, str]]:
        """The backends and names of what gets these keywords. A dict may go to any wrapper of the file."""
        callee = keywords.callee
        if callee is None or callee.chain[-1] in ("dict", "partial", "__init__"):
            return {(backend, "") for backend in self._backends}
        return {(each.backend, each.name) for each in self._codebase.symbols(self._source, callee) if not each.member}

    def refused_arguments(self, keywords: Keywords) -> Iterator[Finding]:
        for backend, _ in self._receivers(keywords):
            for name, fix in REFUSED_ARGUMENTS.get(backend, {}).items():
                if not is_off(value := keywords.values.get(name)) and value:
                    what = f"anyshard refuses {TITLES[backend]}'s {name}"
                    yield from self._report(value, "no-equivalent", [backend], what, fix)

    def defaults(self, keywords: Keywords) -> Iterator[Finding]:
        receivers = self._receivers(keywords) if keywords.is_complete else set()
        for default in DEFAULTS:
            if default.left_out in keywords.values or not receivers & {(default.backend, n) for n in default.callees}:
                continue
            node = keywords.values.get(default.given)
            if node and not is_off(node) and not re.search(r"\bfloat(32)?$", code_of(node)):
                what = f"without {default.left_out}, {default.effect}"
                yield from self._report(node, "default", [default.backend], what, default.ours)
