"""The small module that a backend wraps in place of the user's, and what the wrappers share."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any, Callable

import torch
from torch import nn

from anyshard.backends.protocol import Holder, HolderSpec
from anyshard.backends.replicas import Replicas
from anyshard.versions.one_thread import AwaitedBackward
from anyshard.versions.release import private


class _Supply(torch.autograd.Function):
    """A scalar whose backward hands a ready gradient to the flat parameter."""

    @staticmethod
    def forward(ctx: Any, flat: torch.Tensor, gradients: list[torch.Tensor]) -> torch.Tensor:
        ctx.gradients = gradients
        ctx.awaited = AwaitedBackward()  # the wrapper's hooks must run on our thread, with our streams
        return flat.new_zeros(())

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> tuple[torch.Tensor, None]:
        ctx.awaited.arrive()
        # Popped, so that autograd holds the only reference and takes the tensor without a copy.
        return ctx.gradients.pop(), None


class FlatModule(nn.Module):
    def __init__(self, flat: torch.Tensor) -> None:
        super().__init__()
        self.flat = nn.Parameter(flat)

    def forward(self, action: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
        return action(self.flat)


def run_backward(wrapper: nn.Module, gradients: list[torch.Tensor], target: torch.Tensor | None = None) -> None:
    """One forward and backward of `wrapper`, in which its flat parameter gets the given gradient."""
    with torch.enable_grad():
        wrapper(lambda flat: _Supply.apply(flat if target is None else target, gradients)).backward()  # type: ignore[no-untyped-call]


def can_reduce_in_place(stored: torch.dtype, spec: HolderSpec) -> bool:
    """Whether no cast need follow a reduction on the CPU, nor a division that keeps a sum from overflowing."""
    is_plain = spec.topology.device.type == "cpu" and not spec.offload and not spec.options
    return is_plain and stored == spec.reduce_dtype and stored in (torch.float32, torch.bfloat16)


def beside(shard: torch.Tensor, gradient: torch.Tensor) -> torch.Tensor:
    """In the shard's dtype and on its device, with no wait of the host."""
    return gradient.to(shard.dtype).to(shard.device, non_blocking=True)


class SharedStreams:
    """Every wrapper is a root and makes streams of its own. CUDA caches memory per stream, so share one set."""

    def __init__(self) -> None:
        self._first: dict[str, Any] | None = None

    def join(self, owner: object) -> None:
        if self._first is None:
            self._first = {name: value for name, value in vars(owner).items() if name.endswith(("stream", "streams"))}
        vars(owner).update(self._first)


def do_nothing(*args: Any, **kwargs: Any) -> None:
    pass


@contextlib.contextmanager
def replacing(owner: Any, name: str, stand_in: Callable[..., Any] = do_nothing) -> Iterator[None]:
    """A method of one of the wrapper's own objects."""
    private(owner, name)
    vars(owner)[name] = stand_in
    try:
        yield
    finally:
        del vars(owner)[name]


class WrapperHolder(Holder):
    """A flat module inside a sharding wrapper that is its own root."""

    wrapper: Any
    replicas: Replicas
    can_keep = True
    #: The object whose method frees the gathered tensor after a reduction, and that method's name.
    _freer: tuple[Any, str]

    def __init__(self, spec: HolderSpec, cpu_support: Callable[[bool], Any]) -> None:
        self.spec = spec
        self._on_gpu = spec.topology.device.type == "cuda"
        self.device_support = contextlib.nullcontext() if self._on_gpu else cpu_support(spec.offload)
        self.replicas = spec.among(spec.topology.replicas)
        self._gather_stream: Any = None

    def _first_forward(self) -> torch.Tensor:
        """It makes the wrapper's streams and buffers, and may move the shard. Later steps call only what it calls."""
        with self.device_support, torch.no_grad():
            return self.wrapper(lambda flat: flat.data)  # type: ignore[no-any-return]

    def gather(self) -> torch.Tensor:
        self._gather_stream = torch.cuda.current_stream() if self._on_gpu else None
        with self.device_support:
            return self._all_gather()

    def free(self) -> None:
        with self.device_support, self._sparing_memory() if self.keeps_memory else contextlib.nullcontext():
            self._reshard()

    def reduce(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        with self.device_support, self._sparing_memory() if self.keeps_memory else contextlib.nullcontext():
            gradient = self._reduce_scatter(gradients)
        return beside(self.shard, self.replicas.average(gradient))

    def reduce_and_keep(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        with replacing(*self._freer):
            reduced = self.reduce(gradients)
        with self.device_support:
            self._all_gather()  # it has the values, and only points its parameter at them again
        return reduced

    def _all_gather(self) -> torch.Tensor:
        raise NotImplementedError

    def _reshard(self) -> None:
        raise NotImplementedError

    def _sparing_memory(self) -> contextlib.AbstractContextManager[None]:
        """Within it the wrapper reshards as usual, except that the gathered storage keeps its size."""
        raise NotImplementedError

    def _reduce_scatter(self, gradients: list[torch.Tensor]) -> torch.Tensor:
        raise NotImplementedError

    def _on_gather_stream(self) -> contextlib.AbstractContextManager[Any]:
        """For a hook that frees the weights. Freed on another stream, they would stay taken until the GPU is there."""
        return torch.cuda.stream(self._gather_stream) if self._on_gpu else contextlib.nullcontext()


def give_gradient(parameter: torch.Tensor, gradient: torch.Tensor) -> None:
    """`parameter.grad = gradient`, in any dtype."""
    parameter.grad = parameter.data
    parameter.grad.data = gradient


def take_gradient(parameter: torch.Tensor) -> torch.Tensor:
    gradient, parameter.grad = parameter.grad, None
    assert gradient is not None
    return gradient
