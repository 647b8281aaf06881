"""A sharded model beside its twin. Both start each step from the same weights, so that rounding cannot pile up."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from anyshard.errors import some_of
from anyshard.model import ShardedModel
from anyshard.state import param_of, part_of
from anyshard.tensors.whole import value_of
from anyshard.verification.measures import Tolerance, noise_floors, size_of, squared_error, widened
from anyshard.verification.twin import Twin

_CALL = "verify()"


@dataclasses.dataclass(frozen=True)
class Comparison:
    """One loss, gradient, weight or buffer. Sizes are root mean squares, and the same on all ranks."""

    what: str
    name: str | None
    error: float
    size: float
    allowed: float
    advice: str = ""

    @property
    def differs(self) -> bool:
        return not self.error <= self.allowed

    @property
    def relative_error(self) -> float:
        return self.error / self.size if self.size else math.inf if self.error else 0.0


class Pair:
    def __init__(self, twin: Twin, backend: str) -> None:
        self.twin, setup = twin, twin.setup
        self.model = ShardedModel(setup.build(twin.device), setup.config, backend=backend, device=twin.device)
        self.optimizer = self.model.optimizer(setup.optimizer)
        self._places = {slot.name: (bucket, slot) for bucket in self.model.plan.buckets() for slot in bucket.slots}

    def train(self, step: int) -> tuple[float, list[Comparison]]:
        """The mean loss and all comparisons of a step. Gradients come first, since they can name a parameter."""
        twin = self.twin
        # In this order, the gathered weights are gone before the twin's gradients take their memory.
        loss, expected = twin.setup.backward(self.model, step), twin.backward(step)
        gap = abs(loss - expected) if math.isfinite(loss) else math.inf
        error, size = twin.total([gap, abs(expected)], dist.ReduceOp.MAX)
        comparisons = [*self._compare_gradients(), Comparison("loss", None, error, size, twin.tolerance.allowed(size))]
        self.optimizer.step()
        self.model.zero_grad(set_to_none=True)
        return twin.total([loss])[0] / twin.team.size, [*comparisons, *self.compare_weights(twin.update())]

    def _compare_gradients(self) -> Iterator[Comparison]:
        twin, errors = self.twin, []
        shards = {name: each for name, each in self.model.named_parameters() if name in self._places}
        names = [name for name, shard in shards.items() if shard.requires_grad or name in twin.gradient_sizes]
        for name in names:
            parameter, (bucket, slot) = twin.parameters[name], self._places[name]
            mine, gradient = slice(*bucket.span(slot, twin.team.rank)), shards[name].grad
            whole = widened(torch.zeros_like(parameter)).reshape(-1)
            expected = whole[mine].clone() if parameter.grad is None else parameter.grad.reshape(-1)[mine]
            if gradient is not None:
                whole[mine] = part_of(param_of(shards[name]), value_of(gradient, _CALL)).to(whole)
            copies = twin.team.size // bucket.shard_size
            errors.append(squared_error(whole[mine], expected) / copies / max(slot.numel, 1))
            if parameter.grad is not None:
                # The twin steps with the sharded gradient: Adam makes a full step of a gradient that is only noise.
                if twin.team.rank >= bucket.shard_size:
                    whole.zero_()
                parameter.grad = twin.team.all_reduce(whole).view(slot.shape).to(parameter.dtype)
        floors = noise_floors(twin.gradient_sizes)
        for name, error in zip(names, twin.total(errors)):
            size = floors.get(name, 0.0)
            yield Comparison("gradient", name, math.sqrt(error), size, twin.tolerance.allowed(size))

    def compare_weights(self, updates: dict[str, float] | None = None) -> list[Comparison]:
        """Buffers too. Afterwards the twin has the sharded model's. `updates` is how far a step has moved each."""
        twin, state = self.twin, self._plain_state()
        plain = twin.module.state_dict(keep_vars=True)
        if odd := sorted(plain.keys() ^ state.keys()):
            return [Comparison("weight", odd[0], math.inf, 0, 0, f"Only one state dict has {some_of(odd)}.")]
        tensors: dict[str, Any] = {key: value for key, value in plain.items() if isinstance(value, torch.Tensor)}
        names = {parameter: name for name, parameter in twin.parameters.items()}
        errors = [math.sqrt(squared_error(state[key], t) / max(t.numel(), 1)) for key, t in tensors.items()]
        errors = twin.total(errors, dist.ReduceOp.MAX)
        sizes = twin.total(list(map(size_of, tensors.values())), dist.ReduceOp.MAX)
        comparisons = []
        for (key, tensor), error, size in zip(tensors.items(), errors, sizes):
            if tensor not in names:
                allowed = Tolerance.of([tensor.dtype, twin.tolerance.dtype]).allowed(size)
                comparisons.append(Comparison("buffer", key, error, size, allowed * tensor.is_floating_point()))
                continue
            allowed = Tolerance.of([tensor.dtype]).allowed_in_weight(size, (updates or {}).get(names[tensor], 0.0))
            comparisons.append(Comparison("weight", key, error, size, allowed))
        twin.module.load_state_dict(state)
        return comparisons

    def _plain_state(self) -> dict[str, Any]:
        """Each global tensor is gathered once, however often it is then read."""
        state: dict[str, Any] = self.model.state_dict()
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                state[key] = value_of(value, _CALL).to("cpu", copy=True)
        return state
