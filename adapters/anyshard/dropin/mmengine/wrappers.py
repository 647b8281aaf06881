"""Sharded models for mmengine's `Runner`."""

from __future__ import annotations

from typing import Any

from mmengine.model import BaseDataPreprocessor, MMDistributedDataParallel
from mmengine.registry import MODEL_WRAPPERS
from torch import nn

from anyshard.dropin.mmengine import runners
from anyshard.dropin.openmmlab.wrapper import Wrapper
from anyshard.state import sharded_state_of


class MMShardedModel(Wrapper):
    """For `model_wrapper_cfg`. It takes DDP's keywords, our options and `checkpoint_format`.

    Building one also makes the `Runner` and its hooks right for sharded models, as `install()` does.
    """

    def __init__(self, module: nn.Module, config: Any = None, **options: Any) -> None:
        super().__init__(module, config, **options)
        for inner in module.modules():
            if isinstance(inner, BaseDataPreprocessor):
                inner._device = sharded_state_of(self).topology.device
        runners.support()

    def train_step(self, data: Any, optim_wrapper: Any) -> Any:
        return self._run_step("train_step", data, optim_wrapper)

    def val_step(self, data: Any) -> Any:
        return self.module.val_step(data)  # type: ignore[operator]

    def test_step(self, data: Any) -> Any:
        return self.module.test_step(data)  # type: ignore[operator]


class InPlaceOfDDP(MMShardedModel):
    """`MMDistributedDataParallel` has a training step of its own, and never calls that of the model."""

    detect_anomalous_params = False

    def __init__(self, module: nn.Module, detect_anomalous_params: bool = False, **options: Any) -> None:
        super().__init__(module, **options)
        self.detect_anomalous_params = detect_anomalous_params

    train_step = MMDistributedDataParallel.train_step


MODEL_WRAPPERS.register_module(module=MMShardedModel, force=True)
