"""Autograd through elementwise functions, views and reductions of parameters, with nothing whole saved for backward."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable

import torch

from anyshard.tensors import reductions, whole
from anyshard.tensors.reductions import Reduction
from anyshard.tensors.tensor import Derivation, GlobalTensor, GlobalView, make, replaced, requires_grad, storage_behind
from anyshard.versions.autograd import backward_fills_every_leaf


def term_of(tensor: GlobalTensor) -> Derivation | GlobalTensor:
    """What stands for it in a later derivation. A step in between is computed again, and need not stay in memory."""
    tensor._anyshard_view.is_bypassed = tensor._anyshard_view.derivation is not None
    return tensor._anyshard_view.derivation or tensor


def can_follow(tensor: torch.Tensor) -> bool:
    view = tensor._anyshard_view if isinstance(tensor, GlobalTensor) else None
    return not requires_grad(tensor) or (view is not None and (view.weight or view.derivation) is not None)


def _sources(term: Any, seen: set[int]) -> Iterator[Any]:
    """The derivations and global tensors in it."""
    if isinstance(term, (Derivation, GlobalTensor)) and id(term) not in seen:
        seen.add(id(term))
        yield term
        for value in (*term.args, *term.kwargs.values()) if isinstance(term, Derivation) else ():
            yield from _sources(value, seen)


class _Term:
    """A derivation at the time of its forward."""

    def __init__(self, term: Derivation | GlobalTensor) -> None:
        self._term, sources = term, list(_sources(term, set()))
        self.tensors: list[GlobalTensor] = [each for each in sources if isinstance(each, GlobalTensor)]
        self.trained = [each for each in self.tensors if each._anyshard_view.weight and requires_grad(each)]
        self.weights: list[Any] = [each._anyshard_view.weight for each in self.trained]
        self.is_elementwise = all(each.is_elementwise for each in sources if isinstance(each, Derivation))
        self._versions = self._versions_now()

    def _versions_now(self) -> list[int]:
        views = (tensor._anyshard_view for tensor in self.tensors)
        return [view.weight.version() if view.weight else view.cell.storage.writes for view in views]

    def start_backward(self) -> None:
        if self._versions != self._versions_now():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation"
            )
        for weight in self.weights:
            weight.start_backward()

    def evaluate(self, values: dict[int, torch.Tensor], is_flat: bool) -> Any:
        def value_of(term: Any) -> Any:
            if id(term) not in values:
                args, kwargs = (
                    replaced(each, value_of, (Derivation, GlobalTensor)) for each in (term.args, term.kwargs)
                )
                result = args[0] if is_flat and term.is_reshape else term.function(*args, **kwargs)
                values[id(term)] = result if term.index is None else result[term.index]
            return values[id(term)]

        return value_of(self._term)

    def whole_gradients(self, gradient: torch.Tensor, finish: Callable[[torch.Tensor], torch.Tensor]) -> list[Any]:
        """This rank's own, for the parameters' leaves."""
        creates_graph = torch.is_grad_enabled()
        wholes = whole.read((tensor._anyshard_view.cell.storage for tensor in self.tensors), "backward()")
        values = {id(t): t._anyshard_view.of(wholes[t._anyshard_view.cell.storage]) for t in self.tensors}
        with torch.enable_grad():
            for tensor in self.trained:
                value = values[id(tensor)]
                values[id(tensor)] = whole.in_graph(tensor, value) if creates_graph else value.detach().requires_grad_()
            inputs = [values[id(tensor)] for tensor in self.trained]
            result = finish(self.evaluate(values, is_flat=False))
            found = torch.autograd.grad(result, inputs, gradient, create_graph=creates_graph, allow_unused=True)
        return [each if each is None else each.to(weight.leaf().device) for each, weight in zip(found, self.weights)]

    def add_averaged_gradients(self, gradient: torch.Tensor, reduction: Reduction, result: torch.Tensor) -> bool:
        """Part by part, if all ranks are here. They derive it alike, so only `gradient` needs averaging."""
        storages: list[Any] = [storage_behind(tensor) for tensor in self.tensors]
        if torch.is_grad_enabled() or not backward_fills_every_leaf() or any(w.has_hooks for w in self.weights):
            return False
        if not all(storages) or not storages[0].synchronizer.try_meeting("backward()", storages, (reduction, self.id)):
            return False
        topology = storages[0].split.topology
        mean = topology.everyone.all_reduce(gradient.to(topology.device, torch.float64) / topology.everyone.size)
        values = {id(tensor): storage.part.detach() for tensor, storage in zip(self.tensors, storages)}
        inputs = [values[id(tensor)].requires_grad_() for tensor in self.trained]
        with torch.enable_grad():
            part = self.evaluate(values, is_flat=True)
        slope = reductions.derivative(reduction, part.detach(), result, storages[0].split.numel) * mean.to(part.device)
        for weight, found in zip(self.weights, torch.autograd.grad(part, inputs, slope, allow_unused=True)):
            if found is not None:
                weight.add_averaged(found)
        return True

    #: That of the expression of its value, if all ranks have computed it.
    id: Any = None


class _Follow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: _Term, view: GlobalView, *leaves: torch.Tensor) -> Any:
        ctx.term = term
        return make(view)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        ctx.term.start_backward()
        return None, None, *ctx.term.whole_gradients(gradient, lambda value: value)


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: _Term, job: tuple[Reduction, Any, torch.Tensor], *leaves: torch.Tensor) -> Any:
        ctx.term, (ctx.reduction, ctx.finish, ctx.result) = term, job
        return ctx.result.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[Any, ...]:
        term = ctx.term
        term.start_backward()
        if term.id is not None and term.add_averaged_gradients(gradient, ctx.reduction, ctx.result):
            return (None,) * (2 + len(term.weights))
        return None, None, *term.whole_gradients(gradient, ctx.finish)


def follow(view: GlobalView, derivation: Derivation) -> Any:
    """A tensor for `view`, whose gradient reaches the derivation's parameters."""
    view.derivation, term = derivation, _Term(derivation)
    return _Follow.apply(term, view, *(weight.leaf() for weight in term.weights))  # type: ignore[no-untyped-call]


def reduce(tensor: GlobalTensor, reduction: Reduction, finish: Callable[[Any], Any], call: str) -> Any:
    storage, term = tensor._anyshard_view.cell.storage, _Term(term_of(tensor))
    (result,), is_together = reductions.reduce(reduction, [storage], call)
    if is_together and term.is_elementwise and reductions.has_derivative(reduction):
        term.id = storage.name
    return _Reduce.apply(term, (reduction, finish, result), *(weight.leaf() for weight in term.weights))  # type: ignore[no-untyped-call]
