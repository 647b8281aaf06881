"""One pass over a file, which notes what it binds and what it mentions."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Callable, NamedTuple, Union

import libcst as cst
from libcst.metadata import CodeRange, MetadataWrapper, PositionProvider

from anyshard.scan.syntax import Chain, Ranks, chain_of, children, ranks_that_pass, split_chain, word_in

_SURROUNDINGS = frozenset(("save", "summon_full_params", "gathered"))
_ON_FIRST_RANK = re.compile(r"master_only|rank_?(zero|0)_only|on_(local_)?main_process")


@dataclasses.dataclass(eq=False)
class Scope:
    parent: Scope | None = None
    is_class: bool = False
    #: Every binding of a name counts, whichever branch it is in. One that is not followed leaves an empty list.
    bindings: dict[str, list[Binding]] = dataclasses.field(default_factory=dict)

    def look_up(self, name: str) -> list[Binding] | None:
        scope: Scope | None = self
        while scope is not None:
            if name in scope.bindings and (scope is self or not scope.is_class):
                return scope.bindings[name]
            scope = scope.parent
        return None


@dataclasses.dataclass(eq=False)
class Import:
    #: What is imported, and what the name is bound to: `import a.b` binds `a`. Relative paths start with dots.
    path: str
    bound_path: str
    node: cst.ImportAlias | cst.ImportStar
    statement: cst.Import | cst.ImportFrom


@dataclasses.dataclass(eq=False)
class Alias:
    """Another name for `chain`, or a subclass of it."""

    chain: Chain
    scope: Scope
    is_subclass: bool = False


Binding = Union[Import, Alias]


class Place(NamedTuple):
    scope: Scope
    #: The top-level function or class around it.
    owner: str = ""
    ranks: Ranks = Ranks.ALL
    #: What the statement assigns to.
    target: Chain = ()
    #: The last name of the call or `with` block right around it, and those of `_SURROUNDINGS` at any distance.
    innermost: str | None = None
    within: frozenset[str] = frozenset()
    is_annotation: bool = False

    def inside(self, *names: str) -> Place:
        within = self.within if _SURROUNDINGS.isdisjoint(names) else self.within | _SURROUNDINGS.intersection(names)
        return self._replace(innermost=names[-1], within=within) if names else self


class Mention(NamedTuple):
    chain: Chain
    node: cst.BaseExpression
    place: Place
    call: cst.Call | None = None
    is_assigned: bool = False


class Keywords(NamedTuple):
    """Those of a call, or the keys of a dict, which may end up in one."""

    values: dict[str, cst.BaseExpression]
    callee: Mention | None
    #: False if it has `**more`.
    is_complete: bool


class FileOutline:
    def __init__(self, module: cst.Module) -> None:
        self.module = module
        self.scope = Scope()
        self.imports: list[Import] = []
        self.mentions: list[Mention] = []
        self.keywords: list[Keywords] = []
        #: String literals that hold a dotted name.
        self.words: list[tuple[str, cst.SimpleString]] = []
        #: The names of all functions and classes, methods included.
        self.defined: set[str] = set()
        self.classes: set[str] = set()
        self._block(module, Place(self.scope))

    @functools.cached_property
    def ranges(self) -> Mapping[cst.CSTNode, CodeRange]:
        """As slow as parsing, so only a file with findings pays for it."""
        return MetadataWrapper(self.module, unsafe_skip_copy=True).resolve(PositionProvider)

    def line_of(self, node: cst.CSTNode) -> int:
        return self.ranges[node].start.line

    def _walk(self, node: cst.CSTNode | None, place: Place) -> None:
        if node is not None:
            _HANDLERS.get(type(node), FileOutline._descend)(self, node, place)

    def _descend(self, node: cst.CSTNode, place: Place) -> None:
        for child in children(node):
            self._walk(child, place)

    def _block(self, node: cst.Module | cst.IndentedBlock, place: Place) -> None:
        for statement in node.body:
            self._walk(statement, place)
            if isinstance(statement, cst.If) and _leaves(statement) and ranks_that_pass(statement.test) is Ranks.OTHERS:
                place = place._replace(ranks=Ranks.FIRST)

    def _if(self, node: cst.If | cst.IfExp, place: Place) -> None:
        ranks = ranks_that_pass(node.test)
        self._walk(node.test, place)
        for branch, taking in ((node.body, ranks), (node.orelse, ranks.rest())):
            self._walk(branch, place if ranks is Ranks.ALL else place._replace(ranks=taking))

    def _with(self, node: cst.With, place: Place) -> None:
        for item in node.items:
            self._walk(item, place)
        entered = (chain_of(each.item.func)[-1] for each in node.items if isinstance(each.item, cst.Call))
        self._walk(node.body, place.inside(*entered))

    def _function(self, node: cst.FunctionDef | cst.Lambda, place: Place) -> None:
        inner = Place(Scope(place.scope), place.owner, place.ranks)
        if isinstance(node, cst.FunctionDef):
            inner = inner._replace(owner=self._define(node, place))
            self._walk(node.returns, place)
            if any(_ON_FIRST_RANK.fullmatch(chain_of(each.decorator)[-1]) for each in node.decorators):
                inner = inner._replace(ranks=Ranks.FIRST)
        for parameter in children(node.params):
            if isinstance(parameter, cst.Param):
                inner.scope.bindings[parameter.name.value] = list(_aliases(parameter.default, place.scope))
                self._walk(parameter.annotation, place)
                self._walk(parameter.default, place)
        self._walk(node.body, inner)

    def _class(self, node: cst.ClassDef, place: Place) -> None:
        owner = self._define(node, place)
        self.classes.add(node.name.value)
        for base in (*node.bases, *node.keywords):
            self._walk(base, place)
        place.scope.bindings[node.name.value] += [Alias(chain_of(base.value), place.scope, True) for base in node.bases]
        self._walk(node.body, Place(Scope(place.scope, is_class=True), owner, place.ranks))

    def _define(self, node: cst.FunctionDef | cst.ClassDef, place: Place) -> str:
        self.defined.add(node.name.value)
        place.scope.bindings.setdefault(node.name.value, [])
        for decorator in node.decorators:
            self._walk(decorator, place)
        return place.owner or node.name.value

    def _import(self, node: cst.Import, place: Place) -> None:
        for alias in node.names:
            path = alias.evaluated_name
            bound_path = path if alias.asname else path.partition(".")[0]
            self._bind_import(alias.evaluated_alias or bound_path, Import(path, bound_path, alias, node), place)

    def _import_from(self, node: cst.ImportFrom, place: Place) -> None:
        prefix = "." * len(node.relative) + (".".join(chain_of(node.module)) + "." if node.module else "")
        if isinstance(node.names, cst.ImportStar):
            self._bind_import("*", Import(f"{prefix}*", prefix, node.names, node), place)
            return
        for alias in node.names:
            path = prefix + alias.evaluated_name
            self._bind_import(alias.evaluated_alias or alias.evaluated_name, Import(path, path, alias, node), place)

    def _bind_import(self, name: str, imported: Import, place: Place) -> None:
        self.imports.append(imported)
        place.scope.bindings.setdefault(name, []).append(imported)

    def _global(self, node: cst.Global | cst.Nonlocal, place: Place) -> None:
        home = self.scope if isinstance(node, cst.Global) else place.scope.parent or self.scope
        for item in node.names:
            place.scope.bindings[item.name.value] = home.bindings.setdefault(item.name.value, [])

    def _assign(self, node: cst.Assign | cst.AnnAssign | cst.NamedExpr, place: Place) -> None:
        targets = [each.target for each in node.targets] if isinstance(node, cst.Assign) else [node.target]
        for target in targets:
            self._bind(target, node.value, place)
        self._walk(getattr(node, "annotation", None), place)
        first = targets[0].value if isinstance(targets[0], cst.Subscript) else targets[0]
        self._walk(node.value, place._replace(target=chain_of(first)))

    def _bind(self, target: cst.BaseExpression, value: cst.BaseExpression | None, place: Place) -> None:
        if isinstance(target, cst.Name):
            place.scope.bindings.setdefault(target.value, []).extend(_aliases(value, place.scope))
        elif isinstance(target, (cst.Tuple, cst.List)):
            values = [each.value for each in value.elements] if isinstance(value, cst.Tuple) else []
            for index, element in enumerate(target.elements):
                self._bind(element.value, values[index] if len(values) == len(target.elements) else None, place)
        elif isinstance(target, cst.Attribute):
            chain = self._mention(target, place, is_assigned=True).chain
            if chain[:-1] == ("self",):  # methods share it, so it is kept for the whole file
                self.scope.bindings.setdefault(".".join(chain), []).extend(_aliases(value, place.scope))
        else:
            self._walk(target, place)

    def _loop(self, node: cst.For | cst.CompFor, place: Place) -> None:
        self._bind(node.target, None, place)
        for child in children(node):
            self._walk(None if child is node.target else child, place)

    def _comprehension(self, node: cst.CSTNode, place: Place) -> None:
        self._descend(node, place._replace(scope=Scope(place.scope)))

    def _as_name(self, node: cst.AsName, place: Place) -> None:
        self._bind(node.name, None, place)

    def _argument(self, node: cst.Arg, place: Place) -> None:
        self._walk(node.value, place)

    def _mention(
        self, node: cst.BaseExpression, place: Place, call: cst.Call | None = None, is_assigned: bool = False
    ) -> Mention:
        chain, start = split_chain(node)
        if not chain[0]:
            self._walk(start, place)
        self.mentions.append(mention := Mention(chain, node, place, call, is_assigned))
        return mention

    def _call(self, node: cst.Call, place: Place) -> None:
        callee = self._mention(node.func, place, node)
        for argument in node.args:
            self._walk(argument, place.inside(callee.chain[-1]))
        values = {each.keyword.value: each.value for each in node.args if each.keyword}
        self.keywords.append(Keywords(values, callee, all(each.star != "**" for each in node.args)))

    def _dict(self, node: cst.Dict, place: Place) -> None:
        pairs = [each for each in node.elements if isinstance(each, cst.DictElement)]
        values = {key: each.value for each in pairs if (key := word_in(each.key))}
        self.keywords.append(Keywords(values, None, len(pairs) == len(node.elements)))
        self._descend(node, place)

    def _string(self, node: cst.SimpleString, place: Place) -> None:
        if word := word_in(node):
            self.words.append((word, node))
            if place.is_annotation and word.isidentifier():
                self.mentions.append(Mention((word,), node, place))

    def _annotation(self, node: cst.Annotation, place: Place) -> None:
        self._walk(node.annotation, place._replace(is_annotation=True))


_HANDLERS: dict[type, Callable[[FileOutline, Any, Place], object]] = {
    **dict.fromkeys((cst.Name, cst.Attribute), FileOutline._mention),
    **dict.fromkeys((cst.If, cst.IfExp), FileOutline._if),
    **dict.fromkeys((cst.FunctionDef, cst.Lambda), FileOutline._function),
    **dict.fromkeys((cst.Global, cst.Nonlocal), FileOutline._global),
    **dict.fromkeys((cst.Assign, cst.AnnAssign, cst.NamedExpr), FileOutline._assign),
    **dict.fromkeys((cst.For, cst.CompFor), FileOutline._loop),
    **dict.fromkeys((cst.ListComp, cst.SetComp, cst.DictComp, cst.GeneratorExp), FileOutline._comprehension),
    cst.IndentedBlock: FileOutline._block,
    cst.With: FileOutline._with,
    cst.ClassDef: FileOutline._class,
    cst.Import: FileOutline._import,
    cst.ImportFrom: FileOutline._import_from,
    cst.AsName: FileOutline._as_name,
    cst.Annotation: FileOutline._annotation,
    cst.Arg: FileOutline._argument,
    cst.Call: FileOutline._call,
    cst.Dict: FileOutline._dict,
    cst.SimpleString: FileOutline._string,
}


def _aliases(value: cst.BaseExpression | None, scope: Scope) -> Iterator[Alias]:
    if isinstance(value, (cst.Name, cst.Attribute)):
        yield Alias(chain_of(value), scope)
    elif isinstance(value, cst.IfExp):
        yield from (*_aliases(value.body, scope), *_aliases(value.orelse, scope))
    elif isinstance(value, cst.BooleanOperation):
        yield from (*_aliases(value.left, scope), *_aliases(value.right, scope))
    elif isinstance(value, cst.Call) and chain_of(value.func)[-1] == "partial" and value.args:
        yield from _aliases(value.args[0].value, scope)


def _leaves(statement: cst.If) -> bool:
    last: cst.CSTNode = statement.body
    while isinstance(body := getattr(last, "body", None), Sequence) and not isinstance(last, cst.BaseCompoundStatement):
        last = body[-1]
    return isinstance(last, (cst.Return, cst.Continue))
