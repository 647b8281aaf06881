"""Which features a config asks for, and what a backend makes of each."""

from __future__ import annotations

from typing import Callable

from anyshard.backends.protocol import EMULATED, Backend, Level, Support
from anyshard.backends.registry import BUILT_IN, available
from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.versions import groups, transforms

_DEFAULTS = ShardConfig()


def _is(option: str, value: object) -> Callable[[ShardConfig], bool]:
    return lambda config: bool(getattr(config, option) == value)


def _is_set(option: str) -> Callable[[ShardConfig], bool]:
    return lambda config: bool(getattr(config, option) != getattr(_DEFAULTS, option))


_OPTIONS = (
    *("param_dtype", "reduce_dtype", "buffer_dtype", "cast_inputs", "frozen", "exclude", "roots", "methods"),
    *("find_unused_parameters", "init", "offload", "prefetch", "limit_all_gathers", "reshard_root"),
    *("process_group", "mesh", "compile", "parameters", "memory_budget"),
)
#: Each feature, with the test of whether a config asks for it.
FEATURES: dict[str, Callable[[ShardConfig], bool]] = {
    **{strategy: _is("strategy", strategy) for strategy in ("full", "grad_op", "hybrid", "none")},
    **{option: _is_set(option) for option in _OPTIONS},
    "full_checkpointing": _is("activation_checkpointing", "full"),
    "selective_checkpointing": _is("activation_checkpointing", "selective"),
}


def support_of(backend: type[Backend], feature: str) -> Support:
    """What `backend` makes of `feature` on this torch."""
    missing = backend.why_missing()
    if missing is not None:
        return Support(Level.REFUSED, missing, backend.requirement)
    if feature == "compile" and not transforms.can_compile():
        return Support(
            Level.IGNORED, "it needs torch 2.1 or later, on a Python that its compiler supports", "torch>=2.6"
        )
    if feature == "selective_checkpointing" and not transforms.has_selective_checkpointing():
        return Support(
            Level.EMULATED, "this torch cannot keep single results, so everything is recomputed", "torch>=2.5"
        )
    if feature == "mesh" and not groups.has_device_mesh():
        return Support(Level.REFUSED, "device meshes are public from torch 2.2", "torch>=2.2")
    return backend.support.get(feature, EMULATED)


def check(backend: type[Backend], config: ShardConfig) -> list[str]:
    """Raise for what the backend refuses. Return a note for each thing that it does otherwise than asked."""
    notes = []
    for feature, is_asked in FEATURES.items():
        support = support_of(backend, feature) if is_asked(config) else EMULATED
        if support.level is Level.REFUSED:
            able = [name for name in available() if support_of(BUILT_IN[name], feature).level is not Level.REFUSED]
            repair = f"Use one of {', '.join(able)}, or drop it." if able else "Drop it."
            raise ShardingError(f"backend={backend.name!r} refuses {feature!r}: {support.reason}. {repair}")
        if support.reason:
            notes.append(f"{feature} is {support.level.value}: {support.reason}.")
    return notes
