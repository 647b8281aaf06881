"""What a scan reports, and the plainest kind of it: each use of a backend."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from anyshard.scan.catalog import CLIENTS, COMPANIONS, MOVES, STAYS, Symbol, member_equivalent, symbol_at
from anyshard.scan.codebase import Codebase
from anyshard.scan.sources import Source
from anyshard.scan.syntax import word_in

USE = "use"


class Finding(NamedTuple):
    file: str
    line: int
    #: `USE`, or the name of a trap.
    kind: str
    backend: str
    #: The name that is used, or what goes wrong.
    what: str
    equivalent: str


def find_uses(codebase: Codebase) -> list[Finding]:
    uses = [use for source in codebase.outlines for use in _uses_in(codebase, source)]
    if all(use.what in COMPANIONS for use in uses if use.backend == "fairscale"):
        uses = [use for use in uses if use.backend != "fairscale"]
    imported = {each.path.rpartition(".")[0] for outline in codebase.outlines.values() for each in outline.imports}
    imported.update(each.path for outline in codebase.outlines.values() for each in outline.imports)
    for backend, (drop_in, _) in MOVES.items():
        if drop_in in imported and all(use.equivalent.startswith(STAYS) for use in uses if use.backend == backend):
            uses = [use for use in uses if use.backend != backend]
    return uses


def _uses_in(codebase: Codebase, source: Source) -> Iterator[Finding]:
    outline = codebase.outlines[source]
    found = [(each.node, target.symbol) for each in outline.imports for target in codebase.imported(source, each)]
    named = [(each.node, symbol) for each in outline.mentions for symbol in codebase.symbols(source, each)]
    # Configs name classes by their paths, and OpenMMLab's by their names in a registry.
    quoted = [(node, symbol_at(word)) for word, node in outline.words]
    types = [each.values["type"] for each in outline.keywords if "type" in each.values]
    registered = [(node, symbol_at(f"mmengine.model.{word_in(node)}")) for node in types]
    # Within those code bases the import leads to their own file, and so has not been named above.
    replaced = [(each.node, symbol_at(each.path)) for each in outline.imports if each.path.startswith(CLIENTS)]
    for node, symbol in (*found, *named, *quoted, *registered, *replaced):
        if symbol and symbol.backend != "anyshard":
            yield _use(source, outline.line_of(node), symbol)
    for mention in outline.mentions:
        if mention.call and len(mention.chain) > 1 and not codebase.symbols(source, mention):
            method = mention.chain[-1]
            for backend in codebase.backends(source, mention.place.owner):
                if equivalent := member_equivalent(backend, method):
                    yield Finding(str(source.path), outline.line_of(mention.node), USE, backend, method, equivalent)


def _use(source: Source, line: int, symbol: Symbol) -> Finding:
    name = f"{symbol.name}.{symbol.member}" if symbol.member else symbol.name
    return Finding(str(source.path), line, USE, symbol.backend, name, symbol.equivalent)
