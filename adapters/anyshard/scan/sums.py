"""Finds collectives that add up, over the ranks, a norm or size of parameters or gradients.

It follows values through the variables of one function, in the order of the source.

It passes over a loss, a maximum, and a sum that is divided by the number of ranks. If all of a code base shards with
global parameters, every file is searched, and otherwise only the code that does. A model counts as local if its
`parameters` is no literal, or if it gets a config and some Python file has `parameters="local"`.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable

import libcst as cst

from anyshard.scan.syntax import Chain, chain_of, children, code_of, word_in

_COLLECTIVE = re.compile(r"_?(all_?reduce|all_?gather|reduce_sum|sum_(over|across))(?!.*(mean|avg|max|min))\w*")
#: These have other meanings too, so they count only as functions of a module with such a name.
_ROOTED_COLLECTIVES, _DISTRIBUTED = {"reduce", "gather", "gather_object"}, {"dist", "distributed", "accelerator"}
_NO_SUM = re.compile(r"""\bReduceOp\.(AVG|MAX|MIN)\b|["'](mean|avg|max|min)["']""")
_RANK_COUNT = re.compile(r"world|num_(ranks|processes|gpus|replicas)", re.IGNORECASE)
_LOSS = re.compile(r"loss", re.IGNORECASE)

_NAME_OF_WEIGHTS = re.compile(r"(\w+_)?(params?|parameters?|grads?|gradients?)")
_GIVES_NORM = re.compile(r"\w*(grad|param|weight)\w*norm\w*|get_total_norm")
_MEASURES = {"norm", "vector_norm", "_foreach_norm", "numel", "nelement", "sum", "dot"}
#: Their result is of the same kind as what they are given.
_KEEPS_KIND = {
    *("detach", "clone", "contiguous", "to", "cpu", "cuda", "float", "double", "int", "item", "type_as"),
    *("view", "reshape", "flatten", "unsqueeze", "abs", "pow", "square", "sqrt", "add", "cat", "stack"),
    *("tensor", "as_tensor", "new_tensor", "Tensor", "FloatTensor", "DoubleTensor", "LongTensor"),
    *("list", "tuple", "filter", "zip", "enumerate", "chain", "values", "items"),
}
_ADDS_TO_RECEIVER = {"append", "extend", "add_", "copy_", "fill_"}


class _ValueKind(enum.IntEnum):
    """Of a value. Of several operands, the highest decides."""

    OTHER = 0
    #: Parameters or gradients, alone or in a container.
    WEIGHTS = 1
    #: A norm or size of those.
    MEASURE = 2


def may_have_sums(text: str) -> bool:
    return bool(re.search(r"reduce|gather|sum_(over|across)", text) and re.search(r"norm|numel|nelement|\.grad", text))


def find_sums(module: cst.Module) -> list[cst.Call]:
    body = _Body(measuring_functions=set())
    body.read(module)
    return body.sums()


class _Body:
    """Of a module or of a function."""

    def __init__(self, measuring_functions: set[str]) -> None:
        self._measuring_functions = measuring_functions
        self._kinds: dict[Chain, _ValueKind] = {}
        #: Each with the variables that then hold its result.
        self._sums: dict[cst.Call, set[Chain]] = {}
        self._inner: list[_Body] = []
        self._returns_measure = False

    def sums(self) -> list[cst.Call]:
        return [*self._sums, *(call for body in self._inner for call in body.sums())]

    def read(self, node: cst.CSTNode, is_in_branch: bool = False) -> None:
        if isinstance(node, cst.FunctionDef):
            self._read_function(node)
            return
        if isinstance(node, cst.For):
            self._assign(node.target, self._kind_of(node.iter), overwrites=True)
        for child in children(node):
            self.read(child, is_in_branch or isinstance(node, cst.If))
        if isinstance(node, cst.Assign):
            kind = self._kind_of(node.value)
            for each in node.targets:
                # After `if ...: total = norm` and `else: total = 0`, it may still be a norm.
                self._assign(each.target, kind, overwrites=not is_in_branch)
                if isinstance(node.value, cst.Call) and node.value in self._sums:
                    self._sums[node.value].add(chain_of(each.target))
        elif isinstance(node, (cst.AnnAssign, cst.AugAssign, cst.NamedExpr)) and node.value is not None:
            self._assign(node.target, self._kind_of(node.value), overwrites=False)
        elif isinstance(node, cst.Return) and node.value is not None:
            self._returns_measure |= self._kind_of(node.value) is _ValueKind.MEASURE
        elif isinstance(node, cst.Call):
            self._read_call(node)
        self._note_average(node)

    def _read_function(self, function: cst.FunctionDef) -> None:
        body = _Body(self._measuring_functions)
        body.read(function.body)
        self._inner.append(body)
        if body._returns_measure and not _LOSS.search(function.name.value):
            self._measuring_functions.add(function.name.value)

    def _read_call(self, call: cst.Call) -> None:
        arguments = [each.value for each in call.args]
        if isinstance(call.func, cst.Attribute) and call.func.attr.value in _ADDS_TO_RECEIVER:
            self._assign(call.func.value, self._highest(arguments), overwrites=False)
        elif isinstance(call.func, cst.Attribute) and call.func.attr.value == "backward":
            self._assign(call.func.value, _ValueKind.OTHER, overwrites=True)  # a loss, perhaps with a penalty on norms
        elif _is_sum_over_ranks(call) and self._highest(arguments) is _ValueKind.MEASURE:
            self._sums[call] = {chain_of(each) for each in arguments}

    def _note_average(self, node: cst.CSTNode) -> None:
        """A sum that is then divided by the number of ranks is right."""
        dividend: cst.BaseExpression
        if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, (cst.Divide, cst.FloorDivide)):
            dividend, divisor = node.left, node.right
        elif isinstance(node, cst.AugAssign) and isinstance(node.operator, (cst.DivideAssign, cst.FloorDivideAssign)):
            dividend, divisor = node.target, node.value
        elif isinstance(node, cst.Call) and chain_of(node.func)[-1] in ("div", "div_") and node.args:
            dividend, divisor = node.func, node.args[-1].value
        else:
            return
        if self._sums and _RANK_COUNT.search(code_of(divisor)):
            chain = chain_of(dividend.func if isinstance(dividend, cst.Call) else dividend)
            for call, variables in list(self._sums.items()):
                if call is dividend or chain in variables or chain[:-1] in variables:
                    del self._sums[call]

    def _assign(self, target: cst.BaseExpression, kind: _ValueKind, overwrites: bool) -> None:
        if isinstance(target, (cst.Tuple, cst.List)):
            for each in target.elements:
                self._assign(each.value, kind, overwrites)
        elif isinstance(target, cst.Subscript):
            self._assign(target.value, kind, overwrites=False)
        elif (chain := chain_of(target))[0] and not _LOSS.search(chain[-1]):
            self._kinds[chain] = kind if overwrites else max(kind, self._kinds.get(chain, _ValueKind.OTHER))

    def _highest(self, nodes: Iterable[cst.CSTNode]) -> _ValueKind:
        return max(map(self._kind_of, nodes), default=_ValueKind.OTHER)

    def _kind_of(self, node: cst.CSTNode) -> _ValueKind:
        if isinstance(node, (cst.Name, cst.Attribute)):
            return self._kind_of_name(node)
        if isinstance(node, cst.Call):
            return self._kind_of_call(node)
        if isinstance(node, cst.Subscript):
            index = node.slice[0].slice
            is_group = isinstance(index, cst.Index) and word_in(index.value) == "params"
            return _ValueKind.WEIGHTS if is_group else self._kind_of(node.value)
        if isinstance(node, (cst.ListComp, cst.GeneratorExp)):
            loop: cst.CompFor | None = node.for_in
            while loop is not None:
                self._assign(loop.target, self._kind_of(loop.iter), overwrites=True)
                loop = loop.inner_for_in
            return self._kind_of(node.elt)
        if isinstance(node, (cst.List, cst.Tuple)):
            return self._highest(each.value for each in node.elements)
        if isinstance(node, cst.IfExp):
            return self._highest((node.body, node.orelse))
        if isinstance(node, cst.BinaryOperation) and not isinstance(node.operator, cst.MatrixMultiply):
            return self._kind_of_arithmetic(node)
        return _ValueKind.OTHER

    def _kind_of_arithmetic(self, node: cst.BinaryOperation) -> _ValueKind:
        left, right = self._kind_of(node.left), self._kind_of(node.right)
        if _ValueKind.WEIGHTS not in (left, right):
            return max(left, right)
        # A square is on its way to a norm. Any other product may as well be an activation.
        return _ValueKind.WEIGHTS if left is right or isinstance(node.operator, cst.Power) else _ValueKind.OTHER

    def _kind_of_name(self, node: cst.Name | cst.Attribute) -> _ValueKind:
        chain = chain_of(node)
        known = self._kinds.get(chain, _ValueKind.OTHER)
        if known is not _ValueKind.OTHER:
            return known
        if isinstance(node, cst.Attribute) and chain[-1] == "data":
            return self._kind_of(node.value)
        is_layers = isinstance(node, cst.Attribute) and chain[-1] in ("weight", "bias")
        return _ValueKind.WEIGHTS if is_layers or _NAME_OF_WEIGHTS.fullmatch(chain[-1]) else _ValueKind.OTHER

    def _kind_of_call(self, call: cst.Call) -> _ValueKind:
        name = chain_of(call.func)[-1]
        if name in ("parameters", "named_parameters"):
            return _ValueKind.WEIGHTS
        if name in self._measuring_functions or _GIVES_NORM.fullmatch(name):
            return _ValueKind.MEASURE
        if name not in _MEASURES and name not in _KEEPS_KIND:
            return _ValueKind.OTHER
        operands = [each.value for each in call.args if not each.keyword]
        if isinstance(call.func, cst.Attribute):
            is_function = chain_of(call.func)[0] in ("torch", "math", "np", "itertools") or name == "new_tensor"
            operands = operands if is_function else [call.func.value]
        kind = self._highest(operands)
        return _ValueKind.MEASURE if name in _MEASURES and kind is not _ValueKind.OTHER else kind


def _is_sum_over_ranks(call: cst.Call) -> bool:
    *owners, name = chain_of(call.func)
    is_rooted = name in _ROOTED_COLLECTIVES and not _DISTRIBUTED.isdisjoint(owners)
    if not is_rooted and not _COLLECTIVE.fullmatch(name):
        return False
    return not any(_NO_SUM.search(code_of(each.value)) for each in call.args[1:])
