"""What the strategies for `Trainer` and Fabric share: Lightning's DDP strategy, on a module that is sharded first."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anyshard.config import ShardConfig
from anyshard.dropin.interop.data_parallel import SIGNATURE
from anyshard.dropin.lightning_shared.empty import building_empty
from anyshard.dropin.pytorch.wrapper_classes import split_keywords
from anyshard.errors import ShardingError, some_of
from anyshard.model import shard
from anyshard.plan.ignored import DDP_IGNORE_LIST, ignored_names
from anyshard.state import find_param, parameters_of, sharded_states_in
from anyshard.tensors.tensor import GlobalTensor
from anyshard.translate import ddp

if TYPE_CHECKING:
    Stock = Any
else:
    Stock = object  # `registering` adds Lightning's class


class ShardsFirst(Stock):  # type: ignore[misc]
    #: The one of Lightning's packages that the class is for.
    _package: Any

    def __init__(self, *, sharded_checkpoints: bool = False, **keywords: Any) -> None:
        keywords, self._options = split_keywords(keywords)
        super().__init__(**keywords)
        self._saves_folders = sharded_checkpoints
        unknown = {name: value for name, value in self._ddp_kwargs.items() if name not in SIGNATURE.parameters}
        self._options.update(unknown)
        ShardConfig(**self._options)  # which refuses a mistake before any rank is launched

    def _shard(self, module: nn.Module) -> None:
        """Unless it is sharded, or parts of it are. The rest then stays whole, as under DDP."""
        device, states = self.root_device, sharded_states_in(module)
        if not states:
            defaults = {**ddp.options_for(self._ddp_kwargs), "init": _reset if has_meta_tensors(module) else None}
            shard(module, **{**defaults, "device": device, **self._options})
        elif any(sharded.config.exposes_shards for sharded in states):
            raise ShardingError("Lightning needs global parameters. Drop parameters='local' where you shard or load.")
        elif ignored := [name for name in self._options if any(_differs(name, self._options, each) for each in states)]:
            raise ShardingError(f"The model is sharded already. Pass {some_of(ignored)} where you shard or load it.")
        # For what is neither parameter nor buffer, such as the state of metrics.
        module._apply(lambda each: each if isinstance(each, GlobalTensor) or find_param(each) else each.to(device))

    def _wrap(self, module: nn.Module) -> nn.Module:
        """With no side stream, unlike Lightning."""
        named = module.named_parameters(remove_duplicate=False)
        sharded_names = {name for name, parameter in named if find_param(parameter)}
        if any(each.requires_grad and not find_param(each) for each in parameters_of(module).values()):
            vars(module)[DDP_IGNORE_LIST] = sorted(ignored_names(module) | sharded_names)
        device_ids = None if self.root_device.type == "cpu" else [self.root_device.index]
        return DistributedDataParallel(module, device_ids=device_ids, **self._ddp_kwargs)

    def _can_map(self, path: Any) -> bool:
        """Another plugin may have another format."""
        return type(self.checkpoint_io) is self._package.plugins.io.TorchCheckpointIO and os.path.isfile(path)


def _differs(name: str, options: Mapping[str, Any], sharded: Any) -> bool:
    return bool(getattr(ShardConfig(**options), name) != getattr(sharded.config, name))


def has_meta_tensors(module: nn.Module) -> bool:
    return any(each.is_meta for each in itertools.chain(parameters_of(module).values(), module.buffers()))


def _reset(module: Any) -> None:
    """As Lightning's own sharding strategies fill a model from the meta device."""
    if hasattr(module, "reset_parameters"):
        module.reset_parameters()


@contextlib.contextmanager
def building(precision: contextlib.AbstractContextManager[Any], is_empty: bool | None) -> Iterator[None]:
    """Lightning's DDP strategy would build all of the model on the GPU."""
    with precision, building_empty() if is_empty else contextlib.nullcontext():
        yield
