"""Loss scaling for fp16, on which all ranks agree. torch's own turns itself off on the CPU in old releases."""

from __future__ import annotations

import math
from typing import Any

import torch
import torch.distributed as dist

from anyshard import nested
from anyshard.errors import ShardingError
from anyshard.ranks.topology import Topology
from anyshard.versions import optim


class GradScaler:
    """Has the methods, the defaults and the state dict of `torch.amp.GradScaler`."""

    def __init__(
        self,
        topology: Topology,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        self._topology, self._enabled, self._scale, self._good_steps = topology, enabled, float(init_scale), 0
        self._growth_factor, self._backoff_factor, self._growth_interval = (
            growth_factor,
            backoff_factor,
            growth_interval,
        )
        self._overflows: dict[int, bool] = {}
        self._stepped: set[int] = set()

    def is_enabled(self) -> bool:
        return self._enabled

    def get_scale(self) -> float:
        return self._scale if self._enabled else 1.0

    def scale(self, outputs: Any) -> Any:
        if not self._enabled:
            return outputs
        # In fp32 at least: the first scale is past the largest fp16 number.
        return nested.replace_in_place(
            nested.snapshot(outputs), lambda loss: loss.to(torch.promote_types(loss.dtype, torch.float32)) * self._scale
        )

    @torch.no_grad()
    def unscale_(self, optimizer: Any) -> None:
        if not self._enabled:
            return
        if id(optimizer) in self._overflows:
            raise ShardingError("This optimizer's gradients are unscaled already. Call update() first.")
        found = (parameter.grad for group in optimizer.param_groups for parameter in group["params"])
        gradients = [gradient for gradient in found if gradient is not None and gradient.numel()]
        overflow = torch.zeros((), device=self._topology.device)
        if gradients:
            overflow += (~torch.stack(optim.norms(gradients, math.inf)).isfinite().all()).to(overflow)
            optim.scale_(gradients, torch.tensor(1 / self._scale))
        self._overflows[id(optimizer)] = bool(self._topology.everyone.all_reduce(overflow, dist.ReduceOp.MAX))

    def step(self, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
        if self._enabled:
            if id(optimizer) in self._stepped:
                raise ShardingError("This optimizer has stepped already. Call update() first.")
            if id(optimizer) not in self._overflows:
                self.unscale_(optimizer)
            self._stepped.add(id(optimizer))
        return None if self._overflows.get(id(optimizer)) else optimizer.step(*args, **kwargs)

    def update(self, new_scale: float | torch.Tensor | None = None) -> None:
        if new_scale is not None:
            self._scale = float(new_scale)
        elif any(self._overflows.values()):
            self._scale, self._good_steps = self._scale * self._backoff_factor, 0
        elif self._overflows:
            self._good_steps = (self._good_steps + 1) % self._growth_interval
            if self._good_steps == 0 and self._scale * self._growth_factor < torch.finfo(torch.float32).max:
                self._scale *= self._growth_factor
        self._overflows.clear()
        self._stepped.clear()

    def state_dict(self) -> dict[str, Any]:
        return {key: getattr(self, name) for key, name in _STATE.items()} if self._enabled else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for key, name in _STATE.items() if self._enabled else ():
            setattr(self, name, state[key])


_STATE = {
    **{key: f"_{key}" for key in ("scale", "growth_factor", "backoff_factor", "growth_interval")},
    "_growth_tracker": "_good_steps",
}
