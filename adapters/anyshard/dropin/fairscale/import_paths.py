"""Serves the drop-ins under fairscale's own import paths.

fairscale's modules keep their contents. Only their class changes, to one whose attributes are the drop-ins. So
fairscale's own code, which reads its globals, still finds the real classes, as does our backend through `vars`. A
module of fairscale that is imported later gets the real ones while it loads.
"""

from __future__ import annotations

import contextlib
import contextvars
import enum
import importlib
import importlib.util
import types
from collections.abc import Iterator
from typing import Any

from anyshard.dropin.fairscale import wrapper, wrapping
from anyshard.dropin.fairscale.activations import checkpoint_wrapper
from anyshard.dropin.fairscale.front import FlatParameter, FlattenParamsWrapper
from anyshard.dropin.installation import Installation
from anyshard.dropin.loss_scaling import ShardedGradScaler
from anyshard.patching import Patches

_LAST_RELEASE = "0.4.13"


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
_IS_LOADING_FAIRSCALE = contextvars.ContextVar("is_loading_fairscale", default=False)


class _ModuleWithDropIns(types.ModuleType):
    def __getattribute__(self, name: str) -> Any:
        drop_ins = _SERVED[super().__getattribute__("__name__")]
        if name in drop_ins and not _IS_LOADING_FAIRSCALE.get():
            return drop_ins[name]
        return super().__getattribute__(name)


@contextlib.contextmanager
def _loading_fairscale() -> Iterator[None]:
    token = _IS_LOADING_FAIRSCALE.set(True)
    try:
        yield
    finally:
        _IS_LOADING_FAIRSCALE.reset(token)


def _patch(patches: Patches) -> None:
    if not importlib.util.find_spec("fairscale"):
        vars(patches.add_package("fairscale"))["__version__"] = _LAST_RELEASE
    patches.around_imports("fairscale", _loading_fairscale)
    for path in _SERVED:
        module = importlib.import_module(path) if importlib.util.find_spec(path) else patches.add_package(path)
        patches.set(module, "__class__", _ModuleWithDropIns)


INSTALLATION = Installation(_patch, options=wrapper.INSTALLED_OPTIONS)
