"""Serves the drop-ins under fairscale's own import paths.

fairscale's modules keep their contents. Only their class changes, to one that answers other packages with the
drop-ins, so fairscale itself and our fairscale backend still find the real classes.
"""

from __future__ import annotations

import enum
import importlib
import importlib.util
import types
from typing import Any

from anyshard import guesses
from anyshard.backends import registry
from anyshard.config import ShardConfig
from anyshard.dropin.fairscale import settings, wrapper, wrapping
from anyshard.dropin.fairscale.activations import checkpoint_wrapper
from anyshard.dropin.fairscale.front import FlatParameter, FlattenParamsWrapper
from anyshard.dropin.loss_scaling import ShardedGradScaler
from anyshard.patching import Patches

_LAST_RELEASE = "0.4.13"
_GET_THE_REAL_ONES = ("fairscale", "anyshard.backends", "anyshard.versions")


class ProcessGroupName(str, enum.Enum):
    default = "default"
    reduce_scatter = "reduce_scatter"


class DummyProcessGroup:
    """Stands in for a process group in a single process."""

    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size


def _named(*objects: Any) -> dict[str, Any]:
    return {each.__name__: each for each in objects}


def _refused(repair: str, *names: str) -> dict[str, Any]:
    return {name: wrapper.unsupported(name, repair) for name in names}


_WRAP = _named(
    *(wrapping.enable_wrap, wrapping.wrap, wrapping.auto_wrap),
    *(wrapping.default_auto_wrap_policy, wrapping.config_auto_wrap_policy),
)
_DATA_PARALLEL = _named(
    wrapper.FullyShardedDataParallel, wrapper.TrainingState, wrapper.get_fsdp_instances, wrapping.auto_wrap_bn
) | _refused("Drop it: state dicts have the plain model's keys.", "no_pre_load_state_dict_hook")
_CHECKPOINT = _named(checkpoint_wrapper) | _refused(
    "checkpoint_wrapper keeps no such state. Use torch.is_grad_enabled(), which is false in the first run.",
    *("is_checkpointing", "is_recomputing", "disable_checkpointing"),
)
#: Parents come first. Some paths are those of releases before the last.
_SERVED: dict[str, dict[str, Any]] = {
    "fairscale": {},
    "fairscale.nn": _WRAP | _named(wrapper.FullyShardedDataParallel, checkpoint_wrapper, FlattenParamsWrapper),
    "fairscale.nn.data_parallel": _DATA_PARALLEL,
    "fairscale.nn.data_parallel.fully_sharded_data_parallel": _DATA_PARALLEL | _WRAP | _named(ProcessGroupName),
    "fairscale.nn.wrap": _WRAP,
    "fairscale.nn.wrap.auto_wrap": _WRAP | _refused("Use enable_wrap.", "ConfigAutoWrap"),
    "fairscale.nn.checkpoint": _CHECKPOINT,
    "fairscale.nn.checkpoint.checkpoint_activations": _CHECKPOINT,
    "fairscale.nn.misc": _named(checkpoint_wrapper, FlattenParamsWrapper),
    "fairscale.nn.misc.checkpoint_activations": _named(checkpoint_wrapper),
    "fairscale.nn.misc.flatten_params_wrapper": _named(FlattenParamsWrapper, FlatParameter),
    "fairscale.optim": {},
    "fairscale.optim.grad_scaler": _named(ShardedGradScaler),
    "fairscale.internal": {},
    "fairscale.internal.parallel": _named(ProcessGroupName),
    "fairscale.utils": {},
    "fairscale.utils.parallel": _named(ProcessGroupName),
    "fairscale.utils.testing": _named(DummyProcessGroup),
}
_PATCHES = Patches()


class _Serving(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        served = _SERVED[super().__getattribute__("__name__")]
        if name in served and not guesses.caller_is_in(*_GET_THE_REAL_ONES):
            return served[name]
        return super().__getattribute__(name)


def install(backend: str = "auto", **options: Any) -> None:
    """From now on fairscale's import paths give the drop-ins, which run with these `ShardConfig` options."""
    uninstall()
    registry.find(ShardConfig(backend=backend, **options).backend)
    settings.INSTALLED.update(options, backend=backend)
    if not importlib.util.find_spec("fairscale"):
        vars(_PATCHES.add_package("fairscale"))["__version__"] = _LAST_RELEASE
    for path in _SERVED:
        module = importlib.import_module(path) if importlib.util.find_spec(path) else _PATCHES.add_package(path)
        _PATCHES.set(module, "__class__", _Serving)


def uninstall() -> None:
    """Undo `install`. Names that were imported meanwhile stay the drop-ins."""
    settings.INSTALLED.clear()
    _PATCHES.undo()
