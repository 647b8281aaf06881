"""Makes torch's own tools right on pieces, by what they get when they read `piece.grad`.

Nothing is patched. Clipping and loss scaling get gradients whose reductions span the ranks, and an
optimizer is checked the first time that it reads one.
"""

from __future__ import annotations

import warnings
import weakref
from types import CodeType, FrameType
from typing import Any, Callable

import torch
import torch.distributed as dist

from anyshard.runtime.pieces import Weight
from anyshard.training.clipping import global_norm
from anyshard.training.optimizers import check_elementwise
from anyshard.versions.optim import GRADIENT_CLIPPER, LOSS_SCALERS

Presenter = Callable[[Weight, "torch.Tensor | None", FrameType], "torch.Tensor | None"]
_NORM_ORDER = {"norm": "p", "linalg_vector_norm": "ord"}


class _Spanning(torch.Tensor):
    """A piece's gradient, whose norm and whose overflow check cover all ranks."""

    plain: torch.Tensor
    weight: Weight

    @classmethod
    def of(cls, plain: torch.Tensor, weight: Weight) -> _Spanning:
        spanning = plain.as_subclass(cls)
        spanning.plain, spanning.weight = plain, weight
        return spanning

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs, first = getattr(func, "__name__", ""), kwargs or {}, args[0]
        if isinstance(first, cls) and name in ("detach", "abs"):
            return cls.of(func(first.plain), first.weight)
        if isinstance(first, cls) and (name in _NORM_ORDER or name == "max"):
            order = "inf" if name == "max" else args[1] if len(args) > 1 else kwargs.get(_NORM_ORDER[name], 2)
            return first._norm(float(order))
        if name == "_foreach_norm":
            return [each._norm(float(args[1])) if isinstance(each, cls) else each.norm(args[1]) for each in first]
        result = func(*map(cls._unwrap, args), **kwargs)
        if name == "_amp_foreach_non_finite_check_and_unscale_":
            for topology in {
                id(t): t for t in (g.weight.bucket.engine.topology for g in first if isinstance(g, cls))
            }.values():
                args[1].copy_(topology.everyone.all_reduce(args[1].to(topology.device), dist.ReduceOp.MAX))
        return result

    @classmethod
    def _unwrap(cls, value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [cls._unwrap(item) for item in value]
        return value.plain if isinstance(value, cls) else value

    def _norm(self, order: float) -> torch.Tensor:
        topology = self.weight.bucket.engine.topology
        return global_norm(topology, [(self.weight, self.plain)], order).to(self.plain.device)


def _as_it_is(weight: Weight, gradient: torch.Tensor | None, reader: FrameType) -> torch.Tensor | None:
    return gradient


def _for_clipper(weight: Weight, gradient: torch.Tensor | None, reader: FrameType) -> torch.Tensor | None:
    return _Spanning.of(gradient, weight) if gradient is not None and weight.is_split else gradient


def _for_scaler(weight: Weight, gradient: torch.Tensor | None, reader: FrameType) -> torch.Tensor | None:
    return None if gradient is None else _Spanning.of(gradient, weight)


class Readers:
    def __init__(self) -> None:
        self._presenters: dict[CodeType, Presenter] = {}
        self._checked: weakref.WeakSet[Any] = weakref.WeakSet()
        self._has_warned = False

    def present(self, weight: Weight, gradient: torch.Tensor | None, reader: FrameType) -> torch.Tensor | None:
        presenter = self._presenters.get(reader.f_code)
        if presenter is None:
            presenter = self._presenters[reader.f_code] = self._choose(weight, reader)
        return presenter(weight, gradient, reader)

    def _choose(self, weight: Weight, reader: FrameType) -> Presenter:
        module, function = reader.f_globals.get("__name__", ""), reader.f_code.co_name
        if module == GRADIENT_CLIPPER:
            return _for_clipper
        if module in LOSS_SCALERS:
            return _for_scaler
        if "zero_grad" in function or not self._check_optimizer(reader):
            return _as_it_is
        return self._for_torch_optimizer if module.startswith("torch.optim.") else self._for_other_optimizer

    def _check_optimizer(self, reader: FrameType) -> bool:
        """Whether the reader is a method of an optimizer."""
        # From a comprehension, the method is one frame up.
        frame = reader.f_back if reader.f_code.co_name.startswith("<") and reader.f_back else reader
        optimizer = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if not hasattr(type(optimizer), "step") or not hasattr(optimizer, "param_groups"):
            return False
        if optimizer not in self._checked:
            check_elementwise(optimizer)
            self._checked.add(optimizer)
        return True

    def _for_other_optimizer(self, _: Weight, gradient: torch.Tensor | None, reader: FrameType) -> torch.Tensor | None:
        self._check_optimizer(reader)  # subclasses share this code, and may differ in what they do with it
        return gradient

    def _for_torch_optimizer(self, weight: Weight, gradient: torch.Tensor | None, _: FrameType) -> torch.Tensor | None:
        if gradient is None and weight.trainable and weight.bucket in weight.bucket.engine.backward.awaited:
            self._warn_of_missed_backward(weight)
        # Some multi-tensor kernels skip their last launch if the last tensor is empty.
        return gradient if weight.stop > weight.start else None

    def _warn_of_missed_backward(self, weight: Weight) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"anyshard: the optimizer steps, but no backward has reached {weight.name!r} since its forward. If you "
                "call backward(inputs=...) or autograd.grad with a sharded model's parameters, they get no gradient: "
                "call a plain backward(), and freeze what should not train.",
                stacklevel=5,
            )
