"""torch's `DistributedDataParallel`, which shards its module."""

from __future__ import annotations

import abc
import functools
import gc
import inspect
from collections.abc import Mapping
from typing import Any, Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as TorchDataParallel

from anyshard.checkpoint.filling import is_checkpoint
from anyshard.config import ShardConfig
from anyshard.dropin.installation import Installation
from anyshard.dropin.interop.data_parallel import (
    SIGNATURE,
    SyncingReducer,
    arguments_by_name,
    global_state_of,
    patch_methods,
    start_wrapper,
    wrap_sharded,
)
from anyshard.dropin.interop.other_wrappers import guard_other_wrappers
from anyshard.dropin.pytorch import replicate
from anyshard.dropin.pytorch.wrapper_classes import LikeItsBase, is_a_backends, split_keywords
from anyshard.dropin.sharding import Sharding, sharding_of
from anyshard.errors import ShardingError, some_of
from anyshard.patching import Function, Patches
from anyshard.plan.ignored import ignore, is_ignored, listed_parameters
from anyshard.ranks import launch
from anyshard.state import ShardedState, sharded_states_in
from anyshard.tensors.bypasses import make_copies_plain
from anyshard.translate import ddp
from anyshard.versions import composable
from anyshard.versions.subclasses import can_swap

_OPTIONS, _WRAPPER = "_anyshard_options", "_ddp_wrapper"


class Reducer(SyncingReducer):
    def __init__(self, wrapper: TorchDataParallel) -> None:
        super().__init__(wrapper)
        self._module, self._options = replicate.module_to_shard(wrapper.module), vars(wrapper)[_OPTIONS]
        self._sharding: Sharding | None = None

    def shard(self, **options: Any) -> None:
        """Also a module that an earlier wrapper has sharded, since trainers wrap it anew for each run."""
        self._options.update(options)
        wrapper: Any = self._wrapper()
        earlier = [each for each in map(sharding_of, sharded_states_in(self._module)) if each and self._may_take(each)]
        parked = {parameter: param for each in earlier for parameter, param in each.undo().items()}
        config = ShardConfig(**{**self._options, "process_group": wrapper.process_group})
        self._sharding, self._asked_at = Sharding(self._module, config, parked, syncs_buffers=False), None
        self._model, vars(self._sharding)[_WRAPPER] = self._sharding.model, self._wrapper
        wrapper._assign_modules_buffers()
        if is_checkpoint(config.init, self._module):  # sharding afresh must keep what has been trained since
            del self._options["init"]
        if parked:
            del parked, earlier
            gc.collect()  # the old shards are in reference cycles

    def _may_take(self, earlier: Sharding) -> bool:
        """All of its model, or a part if its wrapper is gone, which would no longer average the rest."""
        if any(module is earlier.sharded.root for module in self._module.modules()):
            return _WRAPPER in vars(earlier)
        gc.collect()
        return _WRAPPER in vars(earlier) and vars(earlier)[_WRAPPER]() is None

    def reduce_in(self, dtype: torch.dtype) -> None:
        self.shard(reduce_dtype=dtype)

    def _start_forward(self) -> None:
        if self._sharding is None and any(parameter.requires_grad for parameter in self._module.parameters()):
            self.shard()  # a copy that trains
        if self._sharding is not None:
            self._sharding = self._sharding.latest
            self._model = self._sharding.model

    def _set_static_graph(self) -> None:
        if not self._options["find_unused_parameters"]:  # a static graph may have some
            self.shard(find_unused_parameters=True)


class _NoLogger:
    """torch's belongs to a real reducer, which a copy lacks."""

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *args: None


def _stays_as_it_is(sharded: ShardedState) -> bool:
    """A `ShardedModel`, or a model whose forward a second trainer has replaced, as for autocast."""
    sharding = sharding_of(sharded)
    return sharding is None or bool(sharding.replaced_methods())


def _construct(stock: Function, wrapper: Any, *args: Any, **kwargs: Any) -> None:
    kwargs, own = split_keywords(kwargs)
    arguments = arguments_by_name(*args, **kwargs)
    module = arguments.pop("module")
    if not isinstance(module, nn.Module):
        raise ShardingError(f"DistributedDataParallel wraps an nn.Module, and got {module!r}. Pass the model.")
    if (sharded := global_state_of(module)) is not None and _stays_as_it_is(sharded):
        if own:
            raise ShardingError(f"The model is sharded already. Pass {some_of(own)} where it is sharded.")
        wrap_sharded(stock, wrapper, sharded, module, **arguments)
        return
    ignore(listed_parameters(module))  # now, since torch's constructor runs before the model is sharded
    parameters = [parameter for parameter in module.parameters() if not is_ignored(parameter)]
    place = next((parameter.device for parameter in parameters if not parameter.is_meta), None)
    options = {"device": place, **ddp.options_for(arguments), **INSTALLATION.options, **own}
    config = ShardConfig(**options)
    if "broadcast_buffers" in INSTALLATION.options:  # torch's own forward does that
        is_renamed = arguments.get("forward_sync_buffers") is not None
        arguments["forward_sync_buffers" if is_renamed else "broadcast_buffers"] = config.broadcast_buffers
    device = config.device or launch.init()
    _join_streams(torch.device(device))
    start_wrapper(stock, wrapper, module, arguments, device)
    vars(wrapper)[_OPTIONS] = options
    _patch_copies()
    wrapper.reducer = Reducer(wrapper)
    wrapper.reducer.shard()
    _join_streams(torch.device(device))


def _join_streams(device: torch.device) -> None:
    """torch advises wrapping on a side stream for CUDA graphs. Lightning always does, and waits for nothing."""
    if device.type == "cuda" and torch.cuda.current_stream(device) != torch.cuda.default_stream(device):
        torch.cuda.synchronize(device)


def _set_state(stock: Function, wrapper: Any, state: Mapping[str, Any]) -> None:
    if _OPTIONS not in state:
        stock(wrapper, state)
        return
    nn.Module.__setstate__(wrapper, state)
    vars(wrapper).update(process_group=dist.group.WORLD, logger=_NoLogger(), reducer=Reducer(wrapper))
    if not can_swap():  # sharding it later would need new parameters, which its optimizer would not know
        make_copies_plain(wrapper.module)


@functools.cache
def _patch_copies() -> None:
    patch_methods()
    Patches().wrap(TorchDataParallel, "__setstate__", _set_state)


class _LikeItsAbstractBase(LikeItsBase, abc.ABCMeta):
    pass


class DistributedDataParallel(TorchDataParallel, metaclass=_LikeItsAbstractBase):
    """Takes torch's arguments, and by keyword any option of `ShardConfig`, such as `backend`."""

    def __init__(self, module: nn.Module, *args: Any, **kwargs: Any) -> None:
        _construct(inspect.unwrap(TorchDataParallel.__init__), self, module, *args, **kwargs)

    __init__.__signature__ = SIGNATURE  # type: ignore[attr-defined]


def _construct_unless_a_backends(stock: Function, wrapper: Any, module: nn.Module, *args: Any, **kwargs: Any) -> None:
    # An outer `fully_shard` leaves a replicated module out of its model, and no other model can lie within that.
    is_left_out = replicate.is_replicates(module) and any(map(is_ignored, module.parameters()))
    if is_a_backends(module) or is_left_out:
        stock(wrapper, module, *args, **kwargs)
    else:
        _construct(stock, wrapper, module, *args, **kwargs)


def _patch(patches: Patches) -> None:
    guard_other_wrappers()  # first, so that it guards what is left of torch's
    _patch_copies()
    patches.wrap(TorchDataParallel, "__init__", _construct_unless_a_backends)
    patches.after_import(composable.REPLICATE, functools.partial(replicate.patch, patches))


INSTALLATION = Installation(_patch)
