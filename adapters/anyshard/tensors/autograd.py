"""Autograd through elementwise functions, views and reductions of parameters, with nothing whole saved for backward.

Forward records a `Derivation`, and joins the result straight to the parameters. Backward computes the derivation again,
on the ranks' parts where it can, and else on whole tensors.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Callable, NamedTuple

import torch

from anyshard.tensors import reductions, whole
from anyshard.tensors.reductions import Reduction
from anyshard.tensors.tensor import (
    Derivation,
    GlobalTensor,
    GlobalView,
    Weight,
    make,
    replaced,
    requires_grad,
    storage_behind,
)
from anyshard.versions.autograd import backward_fills_every_leaf
from anyshard.versions.one_thread import AwaitedBackward

_Finish = Callable[[torch.Tensor], torch.Tensor]


def term_of(tensor: GlobalTensor) -> Derivation | GlobalTensor:
    """What stands for it in a later derivation. A step in between is computed again, and need not stay in memory."""
    view = tensor._anyshard_view
    view.is_bypassed = view.derivation is not None
    return tensor if view.derivation is None else view.derivation


def can_record(tensor: torch.Tensor) -> bool:
    """Whether a derivation may use it: it is a constant, a parameter, or derived from those."""
    if not requires_grad(tensor):
        return True
    if not isinstance(tensor, GlobalTensor):
        return False
    view = tensor._anyshard_view
    return view.weight is not None or view.derivation is not None


def record(view: GlobalView, derivation: Derivation) -> torch.Tensor:
    """A tensor for `view`, whose gradient reaches the derivation's parameters."""
    view.derivation = derivation
    term = _Term(derivation)
    return _Derive.apply(term, view, *term.leaves())  # type: ignore[no-untyped-call, no-any-return]


def record_reduction(tensor: GlobalTensor, reduction: Reduction, finish: _Finish, call: str) -> torch.Tensor:
    """`finish` is the same reduction, for a plain tensor."""
    storage = tensor._anyshard_view.cell.storage
    term = _Term(term_of(tensor))
    totals = reductions.compute(reduction, [storage], call)
    works_on_parts = totals.is_from_all_ranks and term.is_elementwise and reductions.has_derivative(reduction)
    total = _Total(reduction, finish, totals.values[0], storage.name if works_on_parts else None)
    return _Reduce.apply(term, total, *term.leaves())  # type: ignore[no-untyped-call, no-any-return]


class _Total(NamedTuple):
    reduction: Reduction
    finish: _Finish
    value: torch.Tensor
    #: The name that all ranks have for the tensor that was reduced. None if backward needs whole tensors.
    shared_name: int | None


def _sources(term: object, seen: set[int]) -> Iterator[Derivation | GlobalTensor]:
    """The derivations and global tensors in it."""
    if not isinstance(term, (Derivation, GlobalTensor)) or id(term) in seen:
        return
    seen.add(id(term))
    yield term
    if isinstance(term, Derivation):
        for value in (*term.args, *term.kwargs.values()):
            yield from _sources(value, seen)


class _Term:
    """A derivation at the time of its forward."""

    def __init__(self, term: Derivation | GlobalTensor) -> None:
        sources = list(_sources(term, set()))
        self._term = term
        self._tensors = [each for each in sources if isinstance(each, GlobalTensor)]
        self._trained: list[GlobalTensor] = []
        self.weights: list[Weight] = []
        for tensor in self._tensors:
            weight = tensor._anyshard_view.weight
            if weight is not None and requires_grad(tensor):
                self._trained.append(tensor)
                self.weights.append(weight)
        self.is_elementwise = all(each.is_elementwise for each in sources if isinstance(each, Derivation))
        self._versions = self._versions_now()
        self._awaited = AwaitedBackward()

    def leaves(self) -> list[torch.Tensor]:
        return [weight.whole_leaf() for weight in self.weights]

    def _versions_now(self) -> list[int]:
        views = (tensor._anyshard_view for tensor in self._tensors)
        return [view.weight.version() if view.weight else view.cell.storage.writes for view in views]

    def start_backward(self) -> None:
        if self._versions != self._versions_now():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an inplace operation"
            )
        self._awaited.arrive()
        for weight in self.weights:
            weight.start_backward()

    def _evaluate(self, values: dict[int, torch.Tensor], is_flat: bool) -> torch.Tensor:
        """`values` has that of each global tensor, by the object's `id`."""

        def value_of(term: Any) -> torch.Tensor:
            if id(term) not in values:
                args, kwargs = replaced((term.args, term.kwargs), value_of, (Derivation, GlobalTensor))
                result = args[0] if is_flat and term.is_reshape else term.function(*args, **kwargs)
                values[id(term)] = result if term.index is None else result[term.index]
            return values[id(term)]

        return value_of(self._term)

    def whole_gradients(self, gradient: torch.Tensor, finish: _Finish | None = None) -> list[torch.Tensor | None]:
        """This rank's own, for the parameters' leaves."""
        creates_graph = torch.is_grad_enabled()
        views = {id(tensor): tensor._anyshard_view for tensor in self._tensors}
        wholes = whole.read((view.cell.storage for view in views.values()), "backward()")
        values = {key: view.of(wholes[view.cell.storage]) for key, view in views.items()}
        with torch.enable_grad():
            for tensor in self._trained:
                value = values[id(tensor)]
                values[id(tensor)] = whole.in_graph(tensor, value) if creates_graph else value.detach().requires_grad_()
            inputs = [values[id(tensor)] for tensor in self._trained]
            result = self._evaluate(values, is_flat=False)
            if finish is not None:
                result = finish(result)
            found = torch.autograd.grad(result, inputs, gradient, create_graph=creates_graph, allow_unused=True)
        return [None if each is None else each.to(weight.leaf().device) for each, weight in zip(found, self.weights)]

    def try_adding_averaged_gradients(self, gradient: torch.Tensor, total: _Total) -> bool:
        """Part by part, if all ranks are here. They derive it alike, so only `gradient` needs averaging."""
        if total.shared_name is None or torch.is_grad_enabled() or not backward_fills_every_leaf():
            return False
        if any(weight.has_hooks for weight in self.weights):
            return False
        storages = [storage for storage in map(storage_behind, self._tensors) if storage is not None]
        if len(storages) < len(self._tensors):
            return False
        if not storages[0].synchronizer.is_reducing:  # under `no_sync` a rank may run its backward alone
            return False
        if not storages[0].synchronizer.try_meeting("backward()", storages, (total.reduction, total.shared_name)):
            return False
        split = storages[0].split
        everyone = split.topology.everyone
        mean = everyone.all_reduce(gradient.to(split.topology.device, torch.float64) / everyone.size)
        values = {id(tensor): storage.part.detach() for tensor, storage in zip(self._tensors, storages)}
        inputs = [values[id(tensor)].requires_grad_() for tensor in self._trained]
        with torch.enable_grad():
            part = self._evaluate(values, is_flat=True)
        slope = reductions.derivative(total.reduction, part.detach(), total.value, split.numel) * mean.to(part.device)
        for weight, found in zip(self.weights, torch.autograd.grad(part, inputs, slope, allow_unused=True)):
            if found is not None:
                weight.add_averaged(found)
        return True


class _Derive(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: _Term, view: GlobalView, *leaves: torch.Tensor) -> Any:
        ctx.term = term
        return make(view)

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ctx.term.start_backward()
        return None, None, *ctx.term.whole_gradients(gradient)


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: _Term, total: _Total, *leaves: torch.Tensor) -> torch.Tensor:
        ctx.term, ctx.total = term, total
        return total.value.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        term = ctx.term
        term.start_backward()
        if term.try_adding_averaged_gradients(gradient, ctx.total):
            return (None,) * (2 + len(term.weights))
        return None, None, *term.whole_gradients(gradient, ctx.total.finish)
