"""The strategy for Lightning's Fabric."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from anyshard.checkpoint import loading
from anyshard.dropin.lightning_shared import checkpoints
from anyshard.dropin.lightning_shared.strategy import ShardsFirst, building
from anyshard.errors import ShardingError, some_of
from anyshard.state import sharded_states_in
from anyshard.training.optimizers import adopt


class ForFabric(ShardsFirst):
    """Takes the keywords of Fabric's `DDPStrategy` and the options of `ShardedModel`.

    With `sharded_checkpoints=True` a checkpoint is a folder, to which each rank writes its own ranges.
    """

    def module_init_context(self, empty_init: bool | None = None) -> contextlib.AbstractContextManager[None]:
        return building(self.precision.module_init_context(), empty_init)

    def module_to_device(self, module: nn.Module) -> None:
        """Sharding moves it, a unit at a time."""

    def setup_module(self, module: nn.Module) -> nn.Module:
        self._shard(module)
        return self._wrap(module)

    def setup_module_and_optimizers(self, module: nn.Module, optimizers: list[Any], *rest: Any) -> Any:
        early = [each for each in optimizers if any(p.is_meta for group in each.param_groups for p in group["params"])]
        result = super().setup_module_and_optimizers(module, optimizers, *rest)
        for optimizer in early:
            adopt(sharded_states_in(module)[0], optimizer)
        return result

    def save_checkpoint(
        self, path: Any, state: dict[str, Any], storage_options: Any = None, filter: Any = None
    ) -> None:
        if not self._saves_folders or not any(map(sharded_states_in, state.values())):
            super().save_checkpoint(path, state, storage_options, filter)
            return
        if filter:
            raise ShardingError("A sharded checkpoint has the whole model. Drop filter, or sharded_checkpoints.")
        sharded, rest = checkpoints.the_model_among(state.values()), self._convert_stateful_objects_in_state(state, {})
        for key in _of_kind(nn.Module, state):
            rest[key] = checkpoints.without_weights_of(sharded, rest[key])
        optimizers = _of_kind(Optimizer, state)
        checkpoints.save_folder(sharded, self.broadcast(path), optimizers, {**rest, **dict.fromkeys(optimizers)})

    def load_checkpoint(self, path: Any, state: Any = None, strict: bool = True, weights_only: Any = None) -> Any:
        is_folder = checkpoints.is_folder(path)
        if is_folder and not isinstance(state, dict):
            raise ShardingError(f"{str(path)!r} is sharded. Load it with fabric.load(path, {{'model': model, ...}}).")
        if is_folder:
            checkpoint = checkpoints.read_rest(path, weights_only)
        elif not self._can_map(path) or not isinstance(state, (dict, nn.Module)):
            return super().load_checkpoint(path, state, strict, weights_only)
        elif isinstance(state, nn.Module):
            self.load_module_state_dict(state, checkpoints.map_file(path, weights_only, None), strict)
            return {}
        else:
            checkpoint = checkpoints.map_file(path, weights_only, _of_kind((nn.Module, Optimizer), state))
        if strict and (missing := [key for key in state if key not in checkpoint]):
            raise KeyError(f"{str(path)!r} lacks {some_of(missing)}. To load the rest, pass strict=False.")
        wanted = {key: each for key, each in state.items() if key in checkpoint}
        if is_folder and _of_kind((nn.Module, Optimizer), wanted):
            loading.load(checkpoints.the_model_among(wanted.values()), path, _of_kind(Optimizer, wanted))
        for key, each in wanted.items():
            saved = checkpoint.pop(key)
            if isinstance(each, nn.Module) and is_folder:
                checkpoints.load_rest(each.module if isinstance(each, DistributedDataParallel) else each, saved, strict)
            elif isinstance(each, nn.Module):
                self.load_module_state_dict(each, saved, strict)
            elif isinstance(each, Optimizer):
                if not is_folder:
                    checkpoints.load_optimizer(each, saved)
            elif hasattr(each, "state_dict") and hasattr(each, "load_state_dict"):
                each.load_state_dict(saved)
            else:
                state[key] = saved
        return checkpoint


def _of_kind(kind: Any, state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in state.items() if isinstance(each, kind)}
