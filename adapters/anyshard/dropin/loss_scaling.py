"""The loss scaler that fairscale and FSDP1 code builds without a model."""

from __future__ import annotations

from typing import Any

from torch import nn

from anyshard.config import ShardConfig
from anyshard.ranks import launch, topology
from anyshard.training.scaler import GradScaler


class ShardedGradScaler(GradScaler):
    """An fp16 loss scaler on which all ranks of `process_group` agree."""

    def __init__(
        self,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
        process_group: Any = None,
    ) -> None:
        # It is often built before the process group, so the ranks are looked up at the first step.
        super().__init__(None, init_scale, growth_factor, backoff_factor, growth_interval, enabled)  # type: ignore[arg-type]
        self._config = ShardConfig(process_group=process_group)

    def unscale_(self, optimizer: Any) -> None:
        if self._enabled and self._topology is None:
            team = topology.find_team(self._config)
            device = launch.find_device(self._config, team.group, nn.Module())
            roll_call = topology.roll_call_of(team, self._config)
            self._topology = topology.arrange(team, team, team.size, device, roll_call)
        super().unscale_(optimizer)
