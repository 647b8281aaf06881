"""A sharded model that takes the place of a DistributedDataParallel subclass."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Mapping
from typing import Any, Callable, NoReturn

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from anyshard.config import ShardConfig
from anyshard.dropin.openmmlab.options import refuse_local_parameters, set_checkpoint_format, split_options
from anyshard.errors import MissingMemberError, ShardingError
from anyshard.model import ShardedModel
from anyshard.patching import Patches
from anyshard.state import sharded_state_of

_DDP = inspect.signature(DistributedDataParallel).parameters
_DDP_MEANING = ("module", "broadcast_buffers", "find_unused_parameters", "process_group", "device_ids", "dim")
# These tune DDP's own buckets and checks, or say what holds anyway.
_DDP_IGNORED = (
    *("output_device", "bucket_cap_mb", "check_reduction", "gradient_as_bucket_view", "static_graph", "init_sync"),
    *("skip_all_reduce_unused_params", "bucket_cap_mb_list", "batched_grad_copy", "lazy_bucket_allocation"),
)


class Wrapper(ShardedModel):
    """Takes DDP's keywords beside our options."""

    #: Code that drives DDP's reducer by hand checks it for None.
    reducer = None
    dim = 0

    def __init__(
        self,
        module: nn.Module,
        config: ShardConfig | Mapping[str, Any] | None = None,
        *,
        device_ids: list[Any] | None = None,
        dim: int = 0,
        **options: Any,
    ) -> None:
        given = {**(vars(config) if isinstance(config, ShardConfig) else config or {}), **options}
        given = _with_one_name_for_buffers(given)
        checkpoint_format, options = split_options({n: v for n, v in given.items() if n not in _DDP_IGNORED})
        refuse_local_parameters(options.get("parameters"))
        if device_ids and len(device_ids) > 1:
            raise ShardingError(
                f"device_ids={device_ids} asks for several GPUs in one process. Start one rank per GPU."
            )
        # mmengine passes the local rank even where there is no GPU.
        if device_ids and torch.cuda.is_available() and options.get("device") is None:
            options["device"] = device_ids[0]
        super().__init__(module, **options)
        set_checkpoint_format(sharded_state_of(self), checkpoint_format)

    @property
    def broadcast_buffers(self) -> bool:
        return sharded_state_of(self).broadcasts_buffers

    @broadcast_buffers.setter
    def broadcast_buffers(self, is_on: bool) -> None:
        sharded_state_of(self).broadcasts_buffers = is_on

    @property
    def output_device(self) -> int | None:
        """The GPU's index, or None on the CPU, as on DDP."""
        device = sharded_state_of(self).topology.device
        return device.index if device.type == "cuda" else None

    @property
    def device_ids(self) -> list[int] | None:
        return None if self.output_device is None else [self.output_device]

    def _run_step(self, name: str, *args: Any, **kwargs: Any) -> Any:
        """A method of the module that DDP's subclass starts as it starts a forward."""
        self._runtime.share_buffers()
        return getattr(self.module, name)(*args, **kwargs)


def _with_one_name_for_buffers(keywords: dict[str, Any]) -> dict[str, Any]:
    """DDP's newer name for `broadcast_buffers` goes first."""
    syncs = keywords.pop("forward_sync_buffers", None)
    return keywords if syncs is None else {**keywords, "broadcast_buffers": syncs}


def _refusals(ours: type[Wrapper]) -> dict[str, Any]:
    """For those public members of DDP that need its reducer, or what its constructor sets."""
    lacking = [name for name in vars(DistributedDataParallel) if not name.startswith("_") and not hasattr(ours, name)]

    def refuse(name: str, *args: Any) -> NoReturn:
        raise MissingMemberError("This wrapper in place of DistributedDataParallel", name)

    def look_up(wrapper: Any, name: str) -> Any:
        """Python comes here after any `AttributeError` from a property."""
        return refuse(name) if name in lacking else ours.__getattr__(wrapper, name)

    refusals = {name: functools.partial(refuse, name) for name in lacking}
    return {"__getattr__": look_up, **{name: property(each, each) for name, each in refusals.items()}}


def ddp_keywords(*args: Any, **kwargs: Any) -> dict[str, Any]:
    """A call of DDP's constructor, as keywords of `Wrapper`."""
    named = _with_one_name_for_buffers({**dict(zip(_DDP, args)), **kwargs})
    unknown = [name for name, value in named.items() if name not in (*_DDP_MEANING, *_DDP_IGNORED) and value]
    if unknown:
        raise ShardingError(
            f"The model is sharded in place of DistributedDataParallel, whose {unknown[0]!r} has no equivalent. "
            "Remove it, and see the options of ShardedModel."
        )
    return {name: value for name, value in named.items() if name in _DDP_MEANING and value is not None}


def take_over(
    patches: Patches,
    stock: type,
    ours: type[Wrapper],
    keywords: Callable[..., dict[str, Any]],
    options: Mapping[str, Any],
) -> None:
    """From now on `stock(...)` gives `ours`, also through subclasses and references that were taken earlier."""
    bridge = type(stock)(ours.__name__, (ours, stock), {**_refusals(ours), "__module__": ours.__module__})

    @functools.cache
    def sharded(cls: type) -> type:
        return bridge if cls is stock else type(cls)(cls.__name__, (cls, bridge), {"__module__": cls.__module__})

    def construct(_: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        if isinstance(self, Wrapper):  # our own constructor, on its way up to that of nn.Module
            nn.Module.__init__(self)
        else:
            self.__class__ = sharded(self.__class__)
            ours.__init__(self, **{**keywords(*args, **kwargs), **options})

    patches.wrap(stock, "__init__", construct)
