"""The yardstick: the unsharded model on each rank, with its gradients averaged by plain all-reduces."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any, Callable

import torch
import torch.distributed as dist

from anyshard.nested import cast_floats
from anyshard.plan.build import cast_buffer_dtype, find_methods, make_plan
from anyshard.plan.cost import reduce_dtype_of
from anyshard.ranks.topology import Team
from anyshard.verification.measures import Tolerance, size_of, widened
from anyshard.verification.setup import Setup


class Twin:
    """It computes in the dtypes that the options ask for, so that rounding is not mistaken for a fault."""

    def __init__(self, setup: Setup, device: torch.device) -> None:
        self.setup, self.device, self.team = setup, device, Team.of(dist.group.WORLD)
        self.module, config = setup.build(device), setup.config
        self.parameters = dict(self.module.named_parameters())
        self.copy_first_rank()
        plan = make_plan(self.module, config, "none", self.team.size, 1)
        self._compute_dtypes = {slot.name: bucket.compute_dtype for bucket in plan.buckets() for slot in bucket.slots}
        self.tolerance = Tolerance.of(
            dtype for bucket in plan.buckets() for dtype in (bucket.compute_dtype, reduce_dtype_of(bucket, config))
        )
        for module in self.module.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                setattr(module, name, buffer.to(cast_buffer_dtype(module, buffer, config)))
        entries = [(self.module.get_submodule(unit.name), "forward", unit.is_root) for unit in plan.units]
        entries += [(owner, name, owner is self.module) for owner, name in find_methods(self.module, config)]
        for owner, name, is_root in entries:
            if config.param_dtype and config.cast_inputs in ("all", "root" if is_root else "units"):
                setattr(owner, name, _casting_inputs(getattr(owner, name), config.param_dtype))
        self.optimizer = setup.optimizer(list(self.parameters.values()))
        #: The size of each gradient before averaging, which is what rounding errors scale with.
        self.gradient_sizes: dict[str, float] = {}

    def copy_first_rank(self) -> None:
        for tensor in (*self.module.parameters(), *self.module.buffers()):
            if tensor.layout == torch.strided:
                self.team.broadcast(tensor, 0, self.device)

    def total(self, values: list[float], op: Any = dist.ReduceOp.SUM) -> list[float]:
        """Each value over all ranks."""
        return self.team.all_reduce(torch.tensor(values, dtype=torch.float64, device=self.device), op).tolist()

    def backward(self, step: int) -> float:
        """Gives this rank's loss, and leaves the mean gradient of all ranks in `.grad`."""
        with self._in_compute_dtypes():
            loss = self.setup.backward(self.module, step)
            local = {name: parameter.grad for name, parameter in self.parameters.items()}
            self.module.zero_grad(set_to_none=True)
        sizes = self.total([-1 if each is None else size_of(each) for each in local.values()], dist.ReduceOp.MAX)
        self.gradient_sizes = {name: size for name, size in zip(self.parameters, sizes) if size >= 0}
        for name in self.gradient_sizes:
            parameter, gradient = self.parameters[name], local.pop(name)
            mine = widened(torch.zeros_like(parameter) if gradient is None else gradient).contiguous()
            parameter.grad = self.team.all_reduce(mine.div_(self.team.size)).to(parameter.dtype)
        return loss

    def update(self) -> dict[str, float]:
        """One optimizer step. Gives how far each weight moved."""
        before = {name: self.parameters[name].detach().clone() for name in self.gradient_sizes}
        self.optimizer.step()
        self.module.zero_grad(set_to_none=True)
        return {name: size_of(old.sub_(self.parameters[name].detach())) for name, old in before.items()}

    def resumed(self) -> Twin:
        """As a plain run would restart: a new model, with rank 0's state."""
        successor = Twin(self.setup, self.device)
        successor.module.load_state_dict(self.module.state_dict())
        successor.copy_first_rank()
        successor.optimizer.load_state_dict(self.optimizer.state_dict())
        return successor

    @contextlib.contextmanager
    def _in_compute_dtypes(self) -> Iterator[None]:
        stored = {}
        for name, parameter in self.parameters.items():
            if parameter.dtype != self._compute_dtypes[name]:
                stored[parameter], parameter.data = parameter.data, parameter.data.to(self._compute_dtypes[name])
        yield
        for parameter, weight in stored.items():
            is_edited = parameter.data != weight.to(parameter.dtype)  # by the forward itself
            parameter.data = torch.where(is_edited, parameter.data.to(weight.dtype), weight)


def _casting_inputs(function: Callable[..., Any], dtype: torch.dtype) -> Callable[..., Any]:
    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = cast_floats((args, kwargs), dtype)
        return function(*args, **kwargs)

    return call
