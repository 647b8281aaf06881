"""What is to be verified, and how the user's functions are called."""

from __future__ import annotations

import dataclasses
import random
import sys
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import nn

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError


@dataclasses.dataclass(frozen=True)
class Setup:
    factory: Callable[[], Any]
    loss: Callable[[Any, int, int], Any]
    optimizer: Callable[..., Any]
    config: ShardConfig
    steps: int
    #: Switches dropout off, where the two models cannot draw the same masks.
    in_eval_mode: bool = False
    #: Each imports some of the user's code.
    imports: tuple[Callable[[], object], ...] = ()

    def run_imports(self) -> None:
        """Ahead of the first seeded call, since files often seed or draw their data as they are imported."""
        _seed(0)
        for run_import in self.imports:
            run_import()

    def build(self, device: torch.device) -> nn.Module:
        _seed(0)
        module = self.factory()
        if not isinstance(module, nn.Module):
            raise ShardingError(f"The factory returned a {type(module).__name__}. It must return the plain nn.Module.")
        if any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers())):
            raise ShardingError("The model is on the meta device, and verify needs weights. Build a small real one.")
        return (module.eval() if self.in_eval_mode else module).to(device)

    def backward(self, model: nn.Module, step: int) -> float:
        """Seeded by step and rank, so that both models get the same batch and the same dropout masks."""
        _seed(1 + step * dist.get_world_size() + dist.get_rank())
        loss = self.loss(model, step, dist.get_rank())
        if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.requires_grad:
            got = f"a tensor of shape {tuple(loss.shape)}" if torch.is_tensor(loss) else f"a {type(loss).__name__}"
            raise ShardingError(
                f"The loss function returned {got}. It must return one number, as a tensor that requires a gradient."
            )
        loss.backward()  # type: ignore[no-untyped-call]
        return float(loss.detach())


def _seed(seed: int) -> None:
    torch.manual_seed(seed)
    random.seed(seed)
    if "numpy" in sys.modules:
        sys.modules["numpy"].random.seed(seed)
