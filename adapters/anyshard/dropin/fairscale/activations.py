"""fairscale's activation checkpointing."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Callable, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from torch.utils.checkpoint import checkpoint

_Module = TypeVar("_Module", bound=nn.Module)


def checkpoint_wrapper(module: _Module, offload_to_cpu: bool = False) -> _Module:
    """Makes `module` compute its activations again in backward. `offload_to_cpu` keeps its inputs there meanwhile."""
    # A partial over the module, unlike a closure, follows it through deepcopy and pickle.
    vars(module)["forward"] = functools.partial(_run, module, vars(module).get("forward"), offload_to_cpu)
    return module


class _Nesting:
    """Nested values with their tensors taken out."""

    def take(self, value: Any) -> list[torch.Tensor]:
        leaves, self._structure = tree_flatten(value)
        self._leaves = [_Nesting if torch.is_tensor(leaf) else leaf for leaf in leaves]
        return [leaf for leaf in leaves if torch.is_tensor(leaf)]

    def fill(self, tensors: Any) -> Any:
        supply = iter(tensors)
        return tree_unflatten([next(supply) if leaf is _Nesting else leaf for leaf in self._leaves], self._structure)


def _run(module: nn.Module, own: Callable[..., Any] | None, offloads: bool, /, *args: Any, **kwargs: Any) -> Any:
    forward = own or functools.partial(type(module).forward, module)
    inputs, outputs, runs = _Nesting(), _Nesting(), 0
    tensors = inputs.take((args, kwargs))
    # Not through parameters(), which within a sharded model's call would gather each of them.
    weights = (weight for member in module.modules() for weight in dict.values(member._parameters))
    if not torch.is_grad_enabled() or not any(each is not None and each.requires_grad for each in (*tensors, *weights)):
        return forward(*args, **kwargs)

    def body(_: torch.Tensor, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        nonlocal runs
        runs += 1
        args, kwargs = inputs.fill(tensors)
        with _scratch_buffers(module) if runs > 1 else contextlib.nullcontext():
            return tuple(outputs.take(forward(*args, **kwargs)))

    # The reentrant kind, as fairscale's is: only that lets go of its inputs on every release. It records a graph
    # only if an input needs a gradient.
    anchor = torch.empty(0, requires_grad=True)
    pins = any(tensor.is_cuda for tensor in tensors)
    with torch.autograd.graph.save_on_cpu(pin_memory=pins) if offloads else contextlib.nullcontext():
        results = checkpoint(body, anchor, *tensors, use_reentrant=True)
    return outputs.fill(results)


@contextlib.contextmanager
def _scratch_buffers(module: nn.Module) -> Iterator[None]:
    """Otherwise batch statistics would move twice."""
    kept = [
        (m._buffers, name, value) for m in module.modules() for name, value in m._buffers.items() if value is not None
    ]
    for buffers, name, value in kept:
        buffers[name] = value.clone()
    try:
        yield
    finally:
        for buffers, name, value in kept:
            buffers[name] = value
