"""Trained subclasses with FSDP2's gather hooks. At rest they are the plain tensor that they wrap."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import torch
from torch import nn

from anyshard.errors import ShardingError
from anyshard.plan.ignored import managed_parameters
from anyshard.plan.packed import GATHER_HOOKS, check_subclass, has_gather_hooks
from anyshard.versions import fsdp2
from anyshard.versions.subclasses import hollow, try_swapping


class _InGraph(torch.autograd.Function):
    """Gives the leaf the gradient of what the module computes with."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, shown: list[torch.Tensor]) -> torch.Tensor:
        return shown.pop().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient, None


def in_graph(leaf: torch.Tensor, shown: torch.Tensor) -> torch.Tensor:
    return _InGraph.apply(leaf, [shown])  # type: ignore[no-untyped-call, no-any-return]


@dataclasses.dataclass(frozen=True)
class GatherHooks:
    wrapper_class: Any
    inner_name: str
    #: The wrapper's others.
    attributes: dict[str, Any]
    module: nn.Module
    shape: torch.Size

    def wrap(self, plain: torch.Tensor) -> Any:
        """FSDP2 never calls `__tensor_unflatten__`, so such classes need not have one that works."""
        wrapper = hollow(self.wrapper_class, plain.shape, plain.stride(), plain.dtype, plain.device)
        vars(wrapper).update(self.attributes, **{self.inner_name: plain})
        return wrapper

    def around(self, leaf: torch.Tensor) -> torch.Tensor:
        """The whole weight in its own class, as DDP's modules have it."""
        return in_graph(leaf, self.wrap(torch.detach(leaf)))

    def before_gather(self, rows: Any, mesh: Any, dtypes: tuple[torch.dtype, torch.dtype]) -> tuple[Any, Any]:
        """`rows` are wrapped. Returns the tensors to gather, and what the other hook needs. It has two forms."""
        if len(inspect.signature(rows.fsdp_pre_all_gather).parameters) == 1:
            return rows.fsdp_pre_all_gather(mesh)  # type: ignore[no-any-return]
        stride, policy = torch.empty(self.shape, device="meta").stride(), fsdp2.api().MixedPrecisionPolicy(*dtypes)
        return rows.fsdp_pre_all_gather(mesh, self.shape, stride, self.module, policy)  # type: ignore[no-any-return]


def unwrap(weight: Any, name: str, module: nn.Module) -> None:
    """In place, so that an optimizer from before keeps it."""
    if GATHER_HOOKS in vars(weight):
        return
    (inner_name,), _ = weight.__tensor_flatten__()
    attributes = {key: value for key, value in vars(weight).items() if key not in (inner_name, "_is_param")}
    hooks = GatherHooks(type(weight), inner_name, attributes, module, weight.shape)
    if not try_swapping(weight, nn.Parameter(getattr(weight, inner_name))):
        raise ShardingError(f"torch holds on to {name!r}, so it cannot leave its class. Wrap the model before it runs.")
    weight.__class__, weight.__dict__ = nn.Parameter, {GATHER_HOOKS: hooks}


def unwrap_blanks(root: nn.Module) -> None:
    """Those on the meta device. Memory that they got before this would not reach the tensor that they wrap."""
    for name, weight in managed_parameters(root).items():
        if weight.is_meta and has_gather_hooks(weight) and GATHER_HOOKS not in vars(weight):
            check_subclass(weight, name)
            unwrap(weight, name, root.get_submodule(name.rpartition(".")[0]))
