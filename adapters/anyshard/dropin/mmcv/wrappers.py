"""Sharded models for mmcv's runners."""

from __future__ import annotations

import functools
import importlib
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, Callable

import torch
from mmcv.parallel import MODULE_WRAPPERS
from torch import nn

from anyshard.backends import registry
from anyshard.config import ShardConfig
from anyshard.dropin.mmcv import runners
from anyshard.dropin.mmcv.scatter import scatter
from anyshard.dropin.openmmlab.wrapper import Wrapper
from anyshard.errors import ShardingError, did_you_mean
from anyshard.plan.build import KEEPS_PRECISION
from anyshard.plan.units import has_forward
from anyshard.state import sharded_state_of
from anyshard.translate.meshes import options_for_mesh


class MMShardedModel(Wrapper):
    """In place of `MMDistributedDataParallel`. It takes that one's keywords, our options and `checkpoint_format`.

    Building one also makes mmcv's runners and hooks right for sharded models, as `install()` does.
    """

    def __init__(self, module: nn.Module, config: Any = None, **options: Any) -> None:
        super().__init__(module, config, **options)
        runners.support()
        runners.support_own_hook_calls()

    def scatter(self, inputs: Any, kwargs: Any, device_ids: Sequence[Any] | None = None) -> tuple[Any, Any]:
        """The arguments and the keywords for each device, of which there is one. The id -1 is the CPU."""
        if device_ids and len(device_ids) > 1:
            raise ShardingError(f"scatter() was given {len(device_ids)} devices, and a rank has one. Pass one id.")
        first = device_ids[0] if device_ids else sharded_state_of(self).topology.device
        device = torch.device("cpu" if first == -1 else first)
        return (scatter(tuple(inputs or ()), device),), (scatter(dict(kwargs or {}), device),)

    def to_kwargs(self, inputs: Any, kwargs: Any, device_id: Any) -> tuple[Any, Any]:
        return self.scatter(inputs, kwargs, [device_id])

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._scatter_into(super().forward, args, kwargs)

    def train_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._scatter_into(functools.partial(self._run_step, "train_step"), args, kwargs)

    def val_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._scatter_into(functools.partial(self._run_step, "val_step"), args, kwargs)

    def _scatter_into(self, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        (args,), (kwargs,) = self.scatter(args, kwargs, self.device_ids or [-1])
        return function(*args, **kwargs)


class FSDP2Wrapper(MMShardedModel):
    """LakonLab's wrapper, on any backend. Each top-level child is a root, and only inner units cast their inputs."""

    def __init__(
        self,
        module: nn.Module,
        wrap_frozen_modules: bool = False,
        ignore_frozen_parameters: bool = False,
        param_dtype: str | torch.dtype | None = "bfloat16",
        reduce_dtype: str | torch.dtype = "float32",
        fsdp_modules: Iterable[str | type] | None = None,
        exclude_keys: Iterable[str] = (),
        hybrid_sharding: bool = True,
        backend: str = "auto",
        **fully_shard_options: Any,
    ) -> None:
        nn.Module.__init__(self)
        dtypes = ShardConfig(param_dtype=param_dtype, reduce_dtype=reduce_dtype)
        is_hybrid = hybrid_sharding and registry.find(ShardConfig(backend=backend).backend).shards
        vars(self).update(param_dtype=dtypes.param_dtype, reduce_dtype=dtypes.reduce_dtype, _unsharded=module)
        settings = {"backend": backend, "strategy": "hybrid" if is_hybrid else "full", **fully_shard_options}
        classes = tuple(map(_class_at, _listed(fsdp_modules)))
        self.to_fsdp(wrap_frozen_modules, ignore_frozen_parameters, exclude_keys, fsdp_modules=classes, **settings)

    @property
    def module(self) -> nn.Module:
        return vars(self)["_unsharded"] if "_unsharded" in vars(self) else super().module  # type: ignore[no-any-return]

    def to_fsdp(
        self,
        wrap_frozen_modules: bool = False,
        ignore_frozen_parameters: bool = False,
        exclude_keys: Iterable[str] = (),
        fsdp_modules: Iterable[type] = (),
        **fully_shard_options: Any,
    ) -> None:
        """The constructor shards by calling this, so a subclass can change what it gets."""
        if (module := vars(self).pop("_unsharded", None)) is None:
            raise ShardingError("This FSDP2Wrapper has sharded its model already. Pass its constructor the arguments.")
        children, excluded = dict(module.named_children()), _listed(exclude_keys)
        for name in (name for name in excluded if name not in children):
            hint = did_you_mean(name, children)
            warnings.warn(f"anyshard: exclude_keys has {name!r}, which is no child.{hint}", stacklevel=3)
        whole, roots = [], []
        for name, child in children.items():
            frozen = [f"{name}.{path}" for path, parameter in child.named_parameters() if not parameter.requires_grad]
            count = len(list(child.parameters()))
            if count and (name in excluded or (len(frozen) == count and not wrap_frozen_modules)):
                whole.append(name)
            elif count:
                roots += [name] * has_forward(child)
                whole += frozen * (ignore_frozen_parameters and len(frozen) < count)
        sharded = {inner for name, child in children.items() if name not in whole for inner in child.modules()}
        classes = tuple(_listed(fsdp_modules))
        units = [name for name, inner in module.named_modules() if isinstance(inner, classes) and inner in sharded]
        # What is only moved to the device computes in its own dtype, since nothing casts its inputs.
        for inner in set(module.modules()) - sharded:
            vars(inner)[KEEPS_PRECISION] = True
        options = {
            "units": units,
            "roots": roots,
            "exclude": whole,
            "param_dtype": self.param_dtype,
            "reduce_dtype": self.reduce_dtype,
            "cast_inputs": "units",
            "broadcast_buffers": False,
        }
        super().__init__(module, **{**options, **_translated(fully_shard_options)})
        if fully_shard_options.get("reshard_after_forward") is False:
            self._keep_gathered([module.get_submodule(unit.name) for unit in self.plan.units])


def _listed(names: Any) -> list[Any]:
    return [names] if isinstance(names, (str, type)) else list(names or ())


def _class_at(path: str | type) -> type:
    if isinstance(path, type):
        return path
    try:
        module, _, name = path.rpartition(".")
        return getattr(importlib.import_module(module), name)  # type: ignore[no-any-return]
    except (ImportError, AttributeError, ValueError) as error:
        raise ShardingError(
            f"fsdp_modules has {path!r}, which cannot be imported: {error}. Give a path such as 'package.module.Block'."
        ) from error


def _translated(given: dict[str, Any]) -> dict[str, Any]:
    """The keywords of torch's `fully_shard`, as our options. Our own pass through."""
    options = dict(given)
    reshards = options.pop("reshard_after_forward", None)
    if not isinstance(reshards, (bool, type(None))):
        raise ShardingError(f"reshard_after_forward={reshards!r} is not supported. Pass True or False.")
    if reshards:
        options["reshard_root"] = True
    if getattr(options.get("mesh"), "ndim", 1) > 1:
        options.update(options_for_mesh(options.pop("mesh")))
    if reshards is False and options.get("strategy", "full") == "full":
        options["strategy"] = "grad_op"
    if (policy := options.pop("offload_policy", None)) is not None:
        options["offload"] = hasattr(policy, "pin_memory")  # the base class, which means no offload, has no field
    for name, repair in _NO_EQUIVALENT.items():
        if options.pop(name, None) is not None:
            raise ShardingError(f"FSDP2Wrapper does not take {name}. {repair}")
    return options


_NO_EQUIVALENT = {
    "mp_policy": "Pass param_dtype and reduce_dtype.",
    "ignored_params": "Pass exclude_keys or ignore_frozen_parameters.",
    "shard_placement_fn": "Each rank holds one range of a flattened weight, so remove it.",
}

for _wrapper in (MMShardedModel, FSDP2Wrapper):
    # A code base that has registered its own wrapper of this name keeps it.
    if _wrapper.__name__ not in MODULE_WRAPPERS.module_dict:
        MODULE_WRAPPERS.register_module(module=_wrapper)
