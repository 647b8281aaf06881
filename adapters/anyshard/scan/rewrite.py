"""Points one file at the drop-ins. Only spans of its text are replaced, so all else stays byte for byte."""

from __future__ import annotations

import itertools
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import libcst as cst

from anyshard.scan.catalog import MOVES, Symbol, symbol_at
from anyshard.scan.codebase import Codebase
from anyshard.scan.obstacles import Obstacle
from anyshard.scan.outline import Import, Mention
from anyshard.scan.sources import Source
from anyshard.scan.syntax import code_of

_LINE_END = re.compile(r"\r\n|\r|\n")


class _Edit(NamedTuple):
    start: int
    stop: int
    text: str


class Rewrite:
    """`data` is the file's new content. It may be written only if there are no `obstacles`."""

    def __init__(self, codebase: Codebase, source: Source, backends: Collection[str]) -> None:
        self.source, self.data, self._backends = source, source.data, backends
        self.obstacles: list[Obstacle] = []
        self._codebase, self._outline, self._text = codebase, codebase.outlines[source], source.text
        self._line_starts = [0, *(found.end() for found in _LINE_END.finditer(self._text))]
        edits = {*self._imports(), *(edit for each in self._outline.mentions for edit in self._chain(each))}
        text = self._text
        for edit in sorted(edits, reverse=True):
            text = text[: edit.start] + edit.text + text[edit.stop :]
        if edits:
            self.data = text.encode(source.encoding)
            if self._text.encode(source.encoding) != source.data or not Source(source.path, text=text).parse():
                self.obstacles.append(Obstacle(str(source.path), None, "its layout or encoding would not survive"))

    def _new_home(self, symbol: Symbol | None) -> str | None:
        return MOVES[symbol.backend][0] if symbol and symbol.moves and symbol.backend in self._backends else None

    def _refuse(self, node: cst.CSTNode, reason: str) -> None:
        self.obstacles.append(Obstacle(str(self.source.path), self._outline.line_of(node), reason))

    def _span(self, node: cst.CSTNode) -> tuple[int, int]:
        found = self._outline.ranges[node]
        start, stop = (self._line_starts[each.line - 1] + each.column for each in (found.start, found.end))
        return start, stop

    def _replace(self, node: cst.BaseExpression, text: str) -> _Edit:
        start, stop = self._checked_span(node, node.with_changes(lpar=(), rpar=()))
        if "#" in self._text[start:stop]:
            self._refuse(node, "move the comment out of this dotted name")
        return _Edit(start, stop, text)

    def _checked_span(self, node: cst.CSTNode, bare: cst.CSTNode) -> tuple[int, int]:
        """Positions come from libcst's own printing, which drops some rare white space, as in `except Error :`."""
        start, stop = self._span(node)
        if self._text[start:stop].split() != code_of(bare).split():
            self._refuse(node, "put this on a line of its own")
        return start, stop

    def _separator(self, statement: cst.CSTNode) -> str:
        """What goes between two statements that take the place of this one."""
        line_start = self._line_starts[self._outline.line_of(statement) - 1]
        indent = self._text[line_start : self._span(statement)[0]]
        line_end = _LINE_END.search(self._text, line_start)
        return "; " if indent.strip() else (line_end[0] if line_end else self._outline.module.default_newline) + indent

    def _imports(self) -> Iterator[_Edit]:
        for statement, group in itertools.groupby(self._outline.imports, lambda each: each.statement):
            imports = list(group)
            moved = {each.node: home for each in imports if (home := self._new_home(symbol_at(each.bound_path)))}
            if not moved:
                continue
            if not isinstance(statement, cst.ImportFrom) or statement.module is None:
                self._refuse(statement, "this path is both a module and a function; use `from ... import`")
            elif len(moved) == len(imports) and len(homes := set(moved.values())) == 1:
                yield self._replace(statement.module, *homes)
            else:
                yield self._split(statement, moved)

    def _split(self, statement: cst.ImportFrom, moved: Mapping[Any, str]) -> _Edit:
        """An import for each module in place of one. A comment stays with the name that it is beside or above."""
        assert statement.module and not isinstance(statement.names, cst.ImportStar)
        start, stop = self._checked_span(statement, statement.with_changes(semicolon=cst.MaybeSentinel.DEFAULT))
        separator, lines = self._separator(statement), _LINE_END.split(self._text[start:stop])
        homes = [moved.get(alias, code_of(statement.module)) for alias in statement.names]
        parts: dict[str, list[str]] = {home: [] for home in (*moved.values(), *homes)}
        is_block = bool(statement.lpar) and len(lines) > 1
        if is_block and separator == "; ":
            self._refuse(statement, "put this import on a line of its own")
        above: list[str] = []
        for number, line in enumerate(lines, self._outline.line_of(statement)):
            comment = line[line.index("#") :] if "#" in line else ""
            aliases = [each for each in statement.names if self._outline.line_of(each) == number]
            for alias in aliases:
                entry = " as ".join(filter(None, (alias.evaluated_name, alias.evaluated_alias)))
                beside = f"  {comment}" if comment and alias is aliases[-1] else ""
                parts[homes[statement.names.index(alias)]] += [*above, f"{entry},{beside}" if is_block else entry]
                above.clear()
            if comment and not aliases:
                above.append(comment)
        list(parts.values())[-1].extend(above)
        unit = self._outline.module.default_indent
        names = [
            "(" + "".join(separator + unit + entry for entry in part) + f"{separator})" if is_block else ", ".join(part)
            for part in parts.values()
        ]
        *others, last = (f"from {module} import {listed}" for module, listed in zip(parts, names))
        # A linter that no longer saw its mark on the others would remove a name that is imported for other files.
        mark = re.compile(r"[ \t]*# *(noqa|type:)[^\r\n]*").match(self._text, stop) if separator != "; " else None
        return _Edit(start, stop, "".join(each + (mark[0] if mark else "") + separator for each in others) + last)

    def _chain(self, mention: Mention) -> Iterator[_Edit]:
        """`fairscale.nn.wrap` and the like, which reach a name through one of the library's modules."""
        symbols = [each for each in self._codebase.symbols(self.source, mention) if self._new_home(each)]
        if not symbols or len(mention.chain) <= symbols[0].tail + 1 or mention.is_assigned:
            return
        home, library = self._new_home(symbols[0]), "fairscale" if symbols[0].backend == "fairscale" else "torch"
        bindings = mention.place.scope.look_up(mention.chain[0]) or []
        imports = [each for each in bindings if isinstance(each, Import) and each.path.split(".")[0] == library]
        module = mention._replace(chain=mention.chain[: -symbols[0].tail - 1])
        if not any(
            not each.source and each.path.split(".")[0] == library
            for each in self._codebase.targets(self.source, module)
        ):
            return  # the name is read from a module of the code base, whose own import moves
        others = [each for each in bindings if each not in imports and getattr(each, "chain", ()) != ("None",)]
        if others or not imports:
            self._refuse(mention.node, f"{mention.chain[0]} does not come straight from an import of {library}")
        elif mention.place.scope.look_up("anyshard") is not None:
            self._refuse(mention.node, "the name anyshard is taken here; use `from ... import`")
        node = mention.node
        for _ in range(symbols[0].tail):
            node = cst.ensure_type(node, cst.Attribute).value
        yield self._replace(node, f"{home}.{symbols[0].name}")
        for each in imports:
            start, _ = self._span(each.statement)
            yield _Edit(start, start, f"import {home}{self._separator(each.statement)}")
