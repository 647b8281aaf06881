"""The strategy for Lightning's `Trainer`."""

from __future__ import annotations

import contextlib
from typing import Any

from torch import nn

from anyshard.checkpoint import loading
from anyshard.dropin.lightning_shared import checkpoints
from anyshard.dropin.lightning_shared.strategy import ShardsFirst, building, has_meta_tensors
from anyshard.errors import ShardingError
from anyshard.state import sharded_states_in

#: Under this key, a checkpoint that was read from a folder has its path.
_FOLDER = "anyshard_folder"


class ForTrainer(ShardsFirst):
    """Takes the keywords of Lightning's `DDPStrategy` and the options of `ShardedModel`.

    With `sharded_checkpoints=True` a checkpoint is a folder, to which each rank writes its own ranges. With
    `sync_each_batch=True` gradients stay sharded while they accumulate, at the cost of a reduction for each batch.
    """

    strategy_name = "anyshard"
    _layer_sync: Any

    def __init__(self, *, sync_each_batch: bool = False, **keywords: Any) -> None:
        super().__init__(**keywords)
        self._syncs_each_batch = sync_each_batch
        self._norm_sync: Any = None

    def connect(self, model: nn.Module) -> None:
        """Lightning would replace the batch norms before and after each fit, also in a model that is sharded."""
        self._norm_sync, self._layer_sync = self._norm_sync or self._layer_sync, None
        super().connect(model)

    def _shard(self, module: nn.Module) -> None:
        norms = (each for each in module.modules() if isinstance(each, nn.modules.batchnorm._BatchNorm))
        if self._norm_sync and not all(isinstance(each, nn.SyncBatchNorm) for each in norms):
            if sharded_states_in(module):
                raise ShardingError("The model is sharded already. Call convert_sync_batchnorm on it before that.")
            self._norm_sync.apply(module)
        super()._shard(module)

    def block_backward_sync(self) -> Any:
        return contextlib.nullcontext() if self._syncs_each_batch else super().block_backward_sync()

    def tensor_init_context(self, empty_init: bool | None = None) -> contextlib.AbstractContextManager[None]:
        return building(self.precision_plugin.tensor_init_context(), empty_init)

    def model_to_device(self) -> None:
        self._shard(self.lightning_module)
        for each in self.lightning_module.modules():
            if isinstance(each, self._package.LightningModule):
                each._device = self.root_device

    def _setup_model(self, model: nn.Module) -> nn.Module:
        return self._wrap(model)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if not self._saves_folders:
            super().save_checkpoint(checkpoint, filepath, storage_options)
            return
        sharded = checkpoints.the_model_among([self.lightning_module])
        rest = {**checkpoint, "state_dict": checkpoints.without_weights_of(sharded, checkpoint["state_dict"])}
        optimizers = self._optimizers_by_key() if "optimizer_states" in rest else {}
        rest.update({"optimizer_states": []} if optimizers else {})
        checkpoints.save_folder(sharded, self.broadcast(filepath), optimizers, rest)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> Any:
        if checkpoints.is_folder(checkpoint_path):
            return {**checkpoints.read_rest(checkpoint_path, weights_only), _FOLDER: checkpoint_path}
        if self._can_map(checkpoint_path):
            return checkpoints.map_file(checkpoint_path, weights_only, ("state_dict", "optimizer_states"))
        return super().load_checkpoint(checkpoint_path, weights_only)

    def load_model_state_dict(self, checkpoint: dict[str, Any], strict: bool = True) -> None:
        module = self.lightning_module
        if _FOLDER in checkpoint or has_meta_tensors(module):  # Lightning loads before it sets the model up
            self._shard(self.precision_plugin.convert_module(module))
        if _FOLDER in checkpoint:
            loading.load(checkpoints.the_model_among([module]), checkpoint[_FOLDER], None)
            checkpoints.load_rest(module, checkpoint["state_dict"], strict)
        else:
            super().load_model_state_dict(checkpoint, strict)

    def load_optimizer_state_dict(self, checkpoint: dict[str, Any]) -> None:
        if _FOLDER in checkpoint:
            sharded = checkpoints.the_model_among([self.lightning_module])
            loading.load(sharded, checkpoint[_FOLDER], self._optimizers_by_key(), with_model=False)
            return
        for optimizer, state in zip(self.optimizers, checkpoint["optimizer_states"]):
            checkpoints.load_optimizer(optimizer, state)

    def _optimizers_by_key(self) -> dict[str, Any]:
        return {str(index): optimizer for index, optimizer in enumerate(self.optimizers)}
