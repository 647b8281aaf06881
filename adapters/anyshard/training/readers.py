"""Makes torch's own tools right on pieces, by what they get when they read `piece.grad`.

Nothing is patched. Clipping and loss scaling get gradients whose reductions span the ranks, and an
optimizer is checked the first time that it reads one. torch's multi-tensor kernels never get an empty
piece: up to 2.1 they skip their last launch if the last tensor is empty.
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
from anyshard.training.optimizers import check_optimizer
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
        if name != "_amp_foreach_non_finite_check_and_unscale_":
            return func(*map(cls._unwrap, args), **kwargs)
        if filled := [gradient for gradient in cls._unwrap(first) if gradient.numel()]:
            func(filled, *args[1:], **kwargs)
        for engine in dict.fromkeys(each.weight.bucket.engine for each in first if isinstance(each, cls)):
            args[1].copy_(engine.topology.everyone.all_reduce(args[1].to(engine.topology.device), dist.ReduceOp.MAX))
        return None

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


def _for_zero_grad(weight: Weight, gradient: torch.Tensor | None, reader: FrameType) -> torch.Tensor | None:
    return gradient if weight.stop > weight.start or reader.f_locals.get("set_to_none") else None


def _method_of(reader: FrameType) -> FrameType:
    """From a comprehension, the function is one frame up."""
    return reader.f_back if reader.f_code.co_name.startswith("<") and reader.f_back else reader


def _optimizer_in(reader: FrameType) -> Any:
    frame = _method_of(reader)
    owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
    is_optimizer = hasattr(type(owner), "step") and hasattr(owner, "param_groups") and hasattr(owner, "state")
    return owner if is_optimizer else None


class Readers:
    def __init__(self) -> None:
        self._presenters: dict[CodeType, Presenter] = {}
        #: Each optimizer's list of groups when it was checked. Loading a state dict replaces that list.
        self._checked: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._has_warned = False

    def present(self, weight: Weight, gradient: torch.Tensor | None, reader: FrameType) -> torch.Tensor | None:
        presenter = self._presenters.get(reader.f_code)
        if presenter is None:
            presenter = self._presenters[reader.f_code] = self._choose(reader)
        return presenter(weight, gradient, reader)

    def _choose(self, reader: FrameType) -> Presenter:
        module = reader.f_globals.get("__name__", "")
        if module == GRADIENT_CLIPPER or "get_total_norm" in _method_of(reader).f_code.co_names:
            return _for_clipper
        if module in LOSS_SCALERS:
            return _for_scaler
        if "zero_grad" in reader.f_code.co_name:
            return _for_zero_grad if module.startswith("torch.optim.") else _as_it_is
        if _optimizer_in(reader) is None:
            return _as_it_is
        return self._for_torch_optimizer if module.startswith("torch.optim.") else self._for_optimizer

    def _for_optimizer(self, weight: Weight, gradient: torch.Tensor | None, reader: FrameType) -> torch.Tensor | None:
        engine, optimizer = weight.bucket.engine, _optimizer_in(reader)
        engine.refuse_while_gathered("An optimizer")
        if optimizer is not None and self._checked.get(optimizer) is not optimizer.param_groups:
            check_optimizer(optimizer)
            self._checked[optimizer] = optimizer.param_groups
        if gradient is None and weight.trainable and weight.bucket in engine.backward.awaited:
            self._warn_of_missed_backward(weight)
        return gradient

    def _for_torch_optimizer(
        self, weight: Weight, gradient: torch.Tensor | None, reader: FrameType
    ) -> torch.Tensor | None:
        self._for_optimizer(weight, gradient, reader)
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
