"""The small module that a backend wraps in place of the user's, and what the wrappers share."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

import torch
from torch import nn

from anyshard.backends.protocol import Holder, HolderSpec
from anyshard.topology import Team


class _Supply(torch.autograd.Function):
    """A scalar whose backward hands a ready gradient to the flat parameter."""

    @staticmethod
    def forward(ctx: Any, flat: torch.Tensor, gradients: list[torch.Tensor]) -> torch.Tensor:
        ctx.gradients = gradients
        return flat.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        # Popped, so that autograd holds the only reference and takes the tensor without a copy.
        return ctx.gradients.pop(), None


class Carrier(nn.Module):
    def __init__(self, flat: torch.Tensor) -> None:
        super().__init__()
        self.flat = nn.Parameter(flat)

    def forward(self, action: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return action(self.flat)


def run_backward(wrapper: nn.Module, gradients: list[torch.Tensor], target: torch.Tensor | None = None) -> None:
    """One forward and backward of `wrapper`, in which its flat parameter gets the given gradient."""
    with torch.enable_grad():
        wrapper(lambda flat: _Supply.apply(flat if target is None else target, gradients)).backward()  # type: ignore[no-untyped-call]


def average(gradient: torch.Tensor, team: Team, spec: HolderSpec) -> torch.Tensor:
    if team.size == 1:
        return gradient
    # Divided first, so that an fp16 sum cannot overflow.
    return team.all_reduce(gradient.to(spec.topology.device, spec.reduce_dtype).div_(team.size))


class SharedStreams:
    """Every wrapper is a root and makes streams of its own. CUDA caches memory per stream, so share one set."""

    def __init__(self) -> None:
        self._first: dict[str, Any] | None = None

    def join(self, owner: object) -> None:
        if self._first is None:
            self._first = {name: value for name, value in vars(owner).items() if name.endswith(("stream", "streams"))}
        vars(owner).update(self._first)


class WrapperHolder(Holder):
    """A carrier inside a sharding wrapper that is its own root."""

    wrapper: Any

    def __init__(self, spec: HolderSpec, cpu_support: Callable[[bool], Any]) -> None:
        self.spec = spec
        on_cpu = spec.topology.device.type == "cpu"
        self.device_support = cpu_support(spec.offload) if on_cpu else contextlib.nullcontext()

    def _first_forward(self) -> torch.Tensor:
        """It makes the wrapper's streams and buffers, and may move the shard. Later steps call only what it calls."""
        with self.device_support, torch.no_grad():
            return self.wrapper(lambda flat: flat.data)  # type: ignore[no-any-return]

    def reduce(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        with self.device_support:
            gradient = self._reduce_scatter(gradients)
        return average(gradient, self.spec.topology.replicas, self.spec).to(self.shard)

    def _reduce_scatter(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        raise NotImplementedError

    def _take_gradient(self, parameter: torch.Tensor) -> torch.Tensor:
        gradient, parameter.grad = parameter.grad, None
        assert gradient is not None
        # An offloaded gradient arrives in one buffer that the next reduction overwrites.
        return gradient.clone() if hasattr(parameter, "_cpu_grad") and parameter._cpu_grad is not None else gradient
