"""Follows names through imports, assignments and subclasses, across files. It parses only those that can matter."""

from __future__ import annotations

import collections
import functools
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Callable, NamedTuple

from anyshard.scan import sources
from anyshard.scan.catalog import LIBRARIES, OURS_GLOBAL, OURS_LOCAL, Symbol, may_matter, symbol_at
from anyshard.scan.nesting import MAX_NESTING
from anyshard.scan.outline import Alias, Binding, FileOutline, Import, Mention, Scope
from anyshard.scan.private import NAMES
from anyshard.scan.sources import Source
from anyshard.scan.sums import may_have_sums
from anyshard.scan.syntax import Chain, word_in

_BACKEND_MODULE = re.compile(r"fairscale\b|torch\.distributed\.(fsdp|_composable)\b")
#: How many bindings may be tried for the names of a file: this many, and some more for each of its characters.
_FREE_STEPS, _STEPS_PER_CHARACTER = 100_000, 2
#: What may give a model local parameters from afar, through a config.
_LOCAL_CONFIG = re.compile(r"""\bparameters["']?\]?\s*[=:]\s*["']local["']""")
_HINTS_OF_A_TRAP = ("clip_grad_norm", "GradScaler", "state_dict", "save_pretrained")


class Referent(NamedTuple):
    """What a name may stand for: a library's dotted path, or a top-level name in `source`."""

    path: str
    source: Source | None = None
    is_subclass: bool = False

    @property
    def symbol(self) -> Symbol | None:
        return None if self.source else symbol_at(self.path)


class _TangledError(Exception):
    """Following a file's names would pass a limit."""


class _Search:
    """For what one name stands for."""

    def __init__(self, steps_left: int) -> None:
        self.steps_left, self.depth = steps_left, 0
        self.seen: set[Binding] = set()

    def spend(self, steps: int) -> None:
        self.steps_left -= steps
        if self.depth > MAX_NESTING:
            raise _TangledError(f"it has a name that leads through more than {MAX_NESTING} others")
        if self.steps_left < 0:
            raise _TangledError("its names are bound to each other in too many ways")


class Codebase:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.sources = list(sources.find(root))
        self.outlines: dict[Source, FileOutline] = {}
        self._keys = {source: _key_of(source.path) for source in self.sources}
        self._modules = {key: source for source, key in reversed(self._keys.items())}  # x.py wins over x.pyi
        packages = {key for source, key in self._keys.items() if source.path.stem == "__init__"}
        self._import_roots = sorted({key[:-1] for key in packages if key[:-1] not in packages})
        self._targets: dict[tuple[Scope, Chain], list[Referent]] = {}
        self._steps_left: dict[Source, int] = {}
        self._located: dict[tuple[Source, str], tuple[Source, Chain] | None] = {}
        #: The backends that a file shards with, and those that a top-level function wraps with.
        self._sharding: dict[Source, set[str]] = {}
        self._wrapping: dict[tuple[Source, str], set[str]] = {}
        #: The backends of the sharding code that calls a top-level function or class.
        self._called_from: dict[tuple[Source, str], set[str]] = {}
        self._has_local_config = any(_LOCAL_CONFIG.search(source.text) for source in self.sources)
        #: Whether anything shards, and all that does gives global parameters.
        self.is_all_global = False
        wanted = {source for source in self.sources if may_matter(source.text) or not root.is_dir()}
        while wanted:
            self.outlines.update({each: FileOutline(module) for each in wanted if (module := each.parse())})
            self._targets.clear()
            self._steps_left.clear()
            self._survey()
            wanted = {each for each in (*self._importers(), *self._helpers()) if self._is_unread(each)}

    def targets(self, source: Source, mention: Mention) -> list[Referent]:
        key = (mention.place.scope, mention.chain)
        if key not in self._targets:
            self._targets[key] = self._search(source, functools.partial(self._resolve, source, *key))
        return self._targets[key]

    def imported(self, source: Source, imported: Import) -> list[Referent]:
        return self._search(source, functools.partial(self._follow, source, imported.path))

    def symbols(self, source: Source, mention: Mention) -> list[Symbol]:
        return _symbols(self.targets(source, mention))

    def symbols_named(self, source: Source, name: str) -> list[Symbol]:
        """What a top-level name stands for, or is a subclass of."""
        start = functools.partial(self._resolve, source, self.outlines[source].scope, (name,))
        return _symbols(self._search(source, start))

    def backends(self, source: Source, owner: str = "") -> set[str]:
        """What may have sharded the models that this part of a file handles."""
        return self._sharding.get(source, set()) | self._called_from.get((source, owner), set())

    def wraps(self, source: Source, mention: Mention) -> set[str]:
        """The backends, if this calls a wrapper, or a function of the code base that does."""
        targets = self.targets(source, mention) if mention.call else []
        direct = self._shard_with(mention, (symbol for symbol in _symbols(targets) if not symbol.member))
        return direct.union(*(self._wrapping.get((each.source, each.path), ()) for each in targets if each.source))

    def locate(self, importer: Source, path: str) -> tuple[Source, Chain] | None:
        """The file that an import leads to, and the names that are read from it."""
        if (importer, path) not in self._located:
            self._located[importer, path] = next(self._candidates(importer, path), None)
        return self._located[importer, path]

    def _shard_with(self, mention: Mention, symbols: Iterable[Symbol]) -> set[str]:
        backends = set()
        for symbol in symbols:
            if symbol.shards:
                backends.add(self._our_kind(mention, symbol) if symbol.backend == "anyshard" else symbol.shards)
        return backends

    def _our_kind(self, mention: Mention, symbol: Symbol) -> str:
        """Where it cannot be told, it counts as local."""
        arguments = mention.call.args if mention.call else ()
        keywords = {each.keyword.value: each.value for each in arguments if each.keyword}
        if "parameters" in keywords:
            return OURS_GLOBAL if word_in(keywords["parameters"]) == "global" else OURS_LOCAL
        has_config = "config" in keywords or len(arguments) - len(keywords) > 1 or any(each.star for each in arguments)
        shows_all_options = mention.call and mention.chain[-1] == symbol.name and not has_config
        if symbol.shards == OURS_LOCAL or (self._has_local_config and not shows_all_options):
            return OURS_LOCAL
        return OURS_GLOBAL

    def _search(self, source: Source, start: Callable[[_Search], Iterator[Referent]]) -> list[Referent]:
        """Past a limit the file counts as skipped, and its names stand for nothing."""
        search = _Search(self._steps_left.get(source, _FREE_STEPS + _STEPS_PER_CHARACTER * len(source.text)))
        try:
            found = [] if source.problem else list(dict.fromkeys(start(search)))
        except _TangledError as error:
            found, source.problem = [], str(error)
        self._steps_left[source] = search.steps_left
        return found

    def _candidates(self, importer: Source, path: str) -> Iterator[tuple[Source, Chain]]:
        folder = self._keys[importer] if importer.path.stem == "__init__" else self._keys[importer][:-1]
        level, parts = len(path) - len(path.lstrip(".")), tuple(path.lstrip(".").split("."))
        if level:
            roots = [folder[: len(folder) + 1 - level]]
        else:  # where a script of this folder, or of one above it, would look; then where packages are
            roots = [folder[:length] for length in range(len(folder), 0, -1)] + self._import_roots
        for root in roots:
            for length in range(len(parts), -1 if level else 0, -1):
                found = self._modules.get(root + parts[:length])
                if found and (level or found is not importer):
                    yield found, parts[length:]

    def _resolve(self, source: Source, scope: Scope, chain: Chain, search: _Search) -> Iterator[Referent]:
        top, length = self.outlines[source].scope, 2 if chain[0] == "self" else 1
        name, rest = ".".join(chain[:length]), chain[length:]
        bindings = scope.look_up(name)
        if bindings is None:
            # A builtin looks the same as a name from a star import, so a library's must be one that is known.
            starred = self._bound(source, top.bindings.get("*", []), chain, search)
            yield from (each for each in starred if not each.symbol or each.symbol.is_listed)
            return
        if bindings is top.bindings.get(name):
            yield Referent(name, source)
        yield from self._bound(source, bindings, rest, search)

    def _bound(self, source: Source, bindings: list[Binding], rest: Chain, search: _Search) -> Iterator[Referent]:
        for binding in bindings:
            search.spend(1 + len(rest))
            if binding in search.seen:
                continue
            search.seen.add(binding)
            search.depth += 1
            if isinstance(binding, Import):
                separator = "" if binding.bound_path.endswith(".") or not rest else "."
                yield from self._follow(source, binding.bound_path + separator + ".".join(rest), search)
            else:
                yield from self._through(source, binding, rest, search)
            search.depth -= 1

    def _through(self, source: Source, alias: Alias, rest: Chain, search: _Search) -> Iterator[Referent]:
        for target in self._resolve(source, alias.scope, alias.chain + rest, search):
            # After `strategy = ShardingStrategy.FULL_SHARD`, the variable is a value and not a name for the class.
            if not target.symbol or target.symbol.tail <= len(rest):
                yield target._replace(is_subclass=target.is_subclass or alias.is_subclass)

    def _follow(self, importer: Source, path: str, search: _Search) -> Iterator[Referent]:
        search.spend(len(path) // 16)
        found = None if path.partition(".")[0] in LIBRARIES else self.locate(importer, path)
        if found is None:
            yield Referent(path)
            return
        source, chain = found
        if chain and source in self.outlines:
            yield from self._resolve(source, self.outlines[source].scope, chain, search)
        elif chain:
            yield Referent(chain[0], source)

    def _survey(self) -> None:
        mentions = [(source, each) for source, outline in self.outlines.items() for each in outline.mentions]
        self._sharding, self._wrapping, self._called_from = {}, {}, {}
        # Noted apart and stored after, so that only one call is followed and not all callers of callers.
        wrapping: dict[tuple[Source, str], set[str]] = collections.defaultdict(set)
        for source, mention in mentions:
            # Code that builds a class which wraps is often a switch between strategies, and handles no model.
            if mention.place.owner not in self.outlines[source].classes and (backends := self.wraps(source, mention)):
                wrapping[source, mention.place.owner] |= backends
        self._wrapping = dict(wrapping)
        for source, mention in mentions:
            named = self._shard_with(mention, self.symbols(source, mention))
            if backends := named | self.wraps(source, mention):
                self._sharding.setdefault(source, set()).update(backends)
        for source, outline in self.outlines.items():
            if any(
                word_in(each.values["type"]) == "MMShardedModel" for each in outline.keywords if "type" in each.values
            ):
                self._sharding.setdefault(source, set()).add(OURS_GLOBAL)
        self.is_all_global = set().union(*self._sharding.values()) == {OURS_GLOBAL}
        for source, mention in mentions:
            for target in self.targets(source, mention) if mention.call and source in self._sharding else ():
                if target.source and not target.is_subclass:  # a subclass may override what its base does
                    self._called_from.setdefault((target.source, target.path), set()).update(self._sharding[source])

    def _is_unread(self, source: Source) -> bool:
        return source not in self.outlines and not source.problem

    def _importers(self) -> Iterator[Source]:
        """The files that may take a backend's name, or a function that wraps, from a parsed one."""
        for home, outline in self.outlines.items():
            names = {name for name in outline.scope.bindings if self._is_of_interest(home, name)}
            if not names:
                continue
            # An import names the module, unless it is a relative one from within that package.
            key = self._keys[home]
            for source in filter(self._is_unread, self.sources):
                may_import = key[-1] in source.text or self._keys[source][: len(key)] == key
                if may_import and ("import *" in source.text or not source.words.isdisjoint(names)):
                    yield source

    def _is_of_interest(self, home: Source, name: str) -> bool:
        scope = self.outlines[home].scope
        if name == "*":
            stars = [self.locate(home, each.path) for each in scope.bindings[name] if isinstance(each, Import)]
            return any(found and found[0] in self._sharding for found in stars)
        targets = self._search(home, functools.partial(self._resolve, home, scope, (name,)))
        if any(not each.source and _BACKEND_MODULE.match(each.path) for each in targets):
            return True
        return bool(_symbols(targets)) or any((each.source, each.path) in self._wrapping for each in targets)

    def _helpers(self) -> Iterator[Source]:
        """The files with functions that sharding code calls, and the packages that pass those on."""
        for source, _ in self._called_from:
            has_hint = any(hint in source.text for hint in _HINTS_OF_A_TRAP) or not NAMES.isdisjoint(source.words)
            if source.path.stem == "__init__" or has_hint or may_have_sums(source.text):
                yield source
        if self.is_all_global:  # then a sum is wrong wherever it is
            yield from (source for source in self.sources if self._is_unread(source) and may_have_sums(source.text))


def _symbols(targets: Iterable[Referent]) -> list[Symbol]:
    return list(dict.fromkeys(symbol for target in targets if (symbol := target.symbol)))


def _key_of(path: Path) -> Chain:
    """The path of the module, from the root of the file system."""
    folder = Path(os.path.abspath(path)).parent.parts
    return folder if path.stem == "__init__" else (*folder, path.stem)
