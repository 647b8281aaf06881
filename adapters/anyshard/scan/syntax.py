"""What single expressions say."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from collections.abc import Iterator

import libcst as cst

#: `a.b.c` is ("a", "b", "c"), and `f().b` is ("", "b").
Chain = tuple[str, ...]

code_of = cst.Module([]).code_for_node

_NOT_CODE = re.compile(r"whitespace|par$|brace$|bracket$|comma|colon|equal|^dot$|operator|lines|header|footer")
_RANK = re.compile(r"rank|process_index", re.IGNORECASE)
_IS_FIRST = re.compile(r"(is_)?(main|master|primary|chief)_(process|rank)|is_\w*(main|master|zero)|(is_)?rank_?0")
_COMPARES_TO_FIRST = re.compile(r"""==["']?0["']?|<=0|<1|in[(\[{](0|-1,0|0,-1),?[)\]}]""")
_COMPARES_TO_OTHERS = re.compile(r"""!=["']?0["']?|>0|>=1|notin[(\[{](0|-1,0|0,-1),?[)\]}]""")


class Ranks(enum.Enum):
    ALL = enum.auto()
    FIRST = enum.auto()
    OTHERS = enum.auto()

    def rest(self) -> Ranks:
        return {Ranks.FIRST: Ranks.OTHERS, Ranks.OTHERS: Ranks.FIRST}.get(self, self)


def children(node: cst.CSTNode) -> Iterator[cst.CSTNode]:
    """Without white space and punctuation. Many times faster than libcst's visitors, which rebuild each node."""
    for name in _fields_with_code(type(node)):  # type: ignore[arg-type]
        value = getattr(node, name)
        if isinstance(value, (list, tuple)):
            yield from value
        elif hasattr(value, "deep_clone"):  # isinstance is slow on libcst's abstract classes
            yield value


@functools.cache
def _fields_with_code(kind: type) -> list[str]:
    return [field.name for field in dataclasses.fields(kind) if not _NOT_CODE.search(field.name)]


def split_chain(node: cst.CSTNode) -> tuple[Chain, cst.CSTNode]:
    """The chain, and the expression that it starts from."""
    names = []
    while isinstance(node, cst.Attribute):
        names.append(node.attr.value)
        node = node.value
    return (node.value if isinstance(node, cst.Name) else "", *reversed(names)), node


def chain_of(node: cst.CSTNode) -> Chain:
    return split_chain(node)[0]


def word_in(node: cst.CSTNode) -> str | None:
    """What a string literal holds, if that is a dotted name."""
    return node.raw_value if isinstance(node, cst.SimpleString) and re.fullmatch(r"[\w.]+", node.raw_value) else None


def is_off(value: cst.BaseExpression | None) -> bool:
    return value is None or chain_of(value) in (("False",), ("None",))


def ranks_that_pass(test: cst.BaseExpression) -> Ranks:
    """It goes by the names in a condition, such as `rank == 0` and `not is_main_process()`."""
    if isinstance(test, cst.UnaryOperation) and isinstance(test.operator, cst.Not):
        return ranks_that_pass(test.expression).rest()
    if isinstance(test, cst.BooleanOperation):
        return _ranks_that_pass_both(test)
    if isinstance(test, cst.Comparison):
        left, right = test.left, "".join(map(code_of, test.comparisons)).replace(" ", "")
        if _COMPARES_TO_FIRST.fullmatch(right) and _RANK.search(code_of(left)):
            return Ranks.FIRST
        return Ranks.OTHERS if _COMPARES_TO_OTHERS.fullmatch(right) and _RANK.search(code_of(left)) else Ranks.ALL
    name = chain_of(test.func if isinstance(test, cst.Call) else test)[-1].lower().lstrip("_")
    return Ranks.FIRST if _IS_FIRST.fullmatch(name) else Ranks.OTHERS if name in ("rank", "get_rank") else Ranks.ALL


def _ranks_that_pass_both(test: cst.BooleanOperation) -> Ranks:
    sides = {ranks_that_pass(test.left), ranks_that_pass(test.right)}
    if isinstance(test.operator, cst.And):
        return Ranks.FIRST if Ranks.FIRST in sides else Ranks.ALL
    # `not distributed or rank == 0` means rank 0, but `is_sharded or rank == 0` does not.
    if Ranks.FIRST in sides and re.match(r"not .*(distributed|initialized)", code_of(test.left)):
        return Ranks.FIRST
    return Ranks.OTHERS if Ranks.OTHERS in sides else Ranks.ALL
