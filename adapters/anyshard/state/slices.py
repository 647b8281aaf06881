"""What a weight needs that tensor or expert parallelism has cut, where code takes it for the whole one."""

from __future__ import annotations

from typing import Any

import torch

from anyshard.errors import ShardingError
from anyshard.state.param import ShardedParam
from anyshard.state.sharded import state_of_param
from anyshard.tensors.expressions import checksum
from anyshard.tensors.shared_memory import watch_memory
from anyshard.tensors.storage import GlobalStorage
from anyshard.versions import exchanges
from anyshard.versions.autograd import outside_autograd
from anyshard.versions.one_thread import is_accumulating


def refuse(param: ShardedParam, problem: str) -> ShardingError:
    return ShardingError(f"{param.name!r} is a DTensor, of which each rank computes with a slice. {problem}")


def slice_of_gradient(param: ShardedParam, whole: torch.Tensor) -> torch.Tensor:
    """Of one that no unit has made. Each rank has something for every slice, so they take the mean at once."""
    if not is_accumulating():
        raise refuse(param, "So autograd.grad() cannot follow its use outside a forward. Call backward().")
    topology = param.topology
    state_of_param(param).scheduler.start_gradients()
    topology.roll_call.regroup(
        f"The gradient of {param.name!r}", "Use it outside its forward on all ranks, or on none."
    )
    with outside_autograd(), exchanges.unheard():
        share = whole.to(topology.device, torch.promote_types(whole.dtype, torch.float32)) / topology.everyone.size
        return (param.own_slice(topology.everyone.all_reduce(share.contiguous())) / param.gradient_scale).to(whole)


class _WholeLeaf(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor, param: ShardedParam) -> torch.Tensor:
        ctx.param = param
        ctx.set_materialize_grads(False)
        return torch.zeros((), dtype=param.layout.compute_dtype, device=param.topology.device).expand(param.shape)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return None if gradient is None else slice_of_gradient(ctx.param, gradient), None


def whole_leaf(param: ShardedParam) -> torch.Tensor:
    """It has the whole shape and no values, and passes its gradient on to the slice."""
    return _WholeLeaf.apply(param.unsharded, param)  # type: ignore[no-untyped-call, no-any-return]


class OneWayMirror:
    """Memory that other code has kept, as `SharedMemory` that only follows: a slice, or in another dtype or place."""

    def __init__(self, param: ShardedParam, storage: GlobalStorage, memory: torch.Tensor) -> None:
        self._param, self._storage, self._memory = param, storage, watch_memory(memory)
        self._moment, self._checksum = (-1, -1), checksum(memory)
        storage.synchronizer.mirrors.add(storage, self)

    def memory(self) -> None:
        return None

    def take_in(self) -> None:
        if (memory := self._memory()) is None:
            self.part_ways()
        elif checksum(memory) != self._checksum:
            self.part_ways()
            raise ShardingError(
                f"A kept tensor that shows {self._storage.label} was edited. It is only a slice, or a copy in another "
                "dtype or on another device, so the edit would be lost. Edit the parameter or its .grad."
            )

    def follow(self) -> None:
        storage, memory = self._storage, self._memory()
        is_absent = storage.part is None and storage.whole is None  # a gradient, until its reduction
        if memory is not None and not is_absent and self._moment != storage.synchronizer.moment_of(storage):
            (whole,) = storage.synchronizer.read([storage], "Memory that is shared with a sharded tensor")
            with outside_autograd():
                memory.copy_(self._param.own_slice(whole))
            self._moment, self._checksum = storage.synchronizer.moment_of(storage), checksum(memory)

    def part_ways(self) -> None:
        self._storage.synchronizer.mirrors.remove(self._storage, self)
