"""The options of a sharded model, checked and in one spelling."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import math
import os
from collections.abc import Mapping
from typing import Any, Callable

import torch

from anyshard.errors import ShardingError, brief, did_you_mean
from anyshard.sizes import parse_bytes
from anyshard.translate import fairscale, flags, fsdp1, fsdp2

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), torch.bfloat16),
    **dict.fromkeys(("fp16", "float16", "half"), torch.float16),
    **dict.fromkeys(("fp32", "float32", "float"), torch.float32),
    **dict.fromkeys(("fp64", "float64", "double"), torch.float64),
}
_CHOICES = {
    "parameters": ("global", "local"),
    "strategy": ("full", "grad_op", "hybrid", "none"),
    "cast_inputs": ("root", "units", "all", "none"),
    "frozen": ("shard", "replicate"),
    "activation_checkpointing": (None, "full", "selective"),
    "prefetch": ("pre", "post", None),
}
_SWITCHES = (
    "find_unused_parameters",
    "offload",
    "limit_all_gathers",
    "reshard_root",
    "broadcast_buffers",
    "trust_mesh",
)
#: These name parts of the whole model, so a drop-in cannot shard an inner wrap with them.
WHOLE_MODEL_OPTIONS = ("units", "min_params", "exclude", "ignore", "roots", "methods", "init", "memory_budget")


@dataclasses.dataclass(frozen=True, eq=False, init=False)
class ShardConfig:
    """Every option of `ShardedModel`. That class's help says what each one means."""

    backend: str = "auto"
    units: Any = None
    min_params: int | None = None
    strategy: str = "full"
    shard_size: int | None = None
    param_dtype: torch.dtype | None = None
    reduce_dtype: torch.dtype = torch.float32
    buffer_dtype: torch.dtype | None = None
    cast_inputs: str = "root"
    frozen: str = "shard"
    exclude: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    roots: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()
    find_unused_parameters: bool = False
    activation_checkpointing: str | None = None
    compile: bool | Mapping[str, Any] = False
    init: str | Callable[[torch.nn.Module], object] | None = None
    offload: bool = False
    prefetch: str | None = "pre"
    limit_all_gathers: bool = True
    reshard_root: bool = False
    device: torch.device | None = None
    process_group: Any = None
    mesh: Any = None
    timeout: float = 540.0  # below the 600 seconds after which NCCL ends the job without saying why
    backend_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    parameters: str = "global"
    memory_budget: int | None = None
    broadcast_buffers: bool = True
    trust_mesh: bool = False

    # Written by hand so that an unknown option is a ShardingError with close matches.
    def __init__(self, **options: Any) -> None:
        defaults: dict[str, Any] = {field.name: field.default for field in dataclasses.fields(self)}
        defaults["backend_options"] = None
        for name in options:
            if name not in defaults:
                hint = did_you_mean(name, defaults) or f" The options are {', '.join(defaults)}."
                raise ShardingError(f"Unknown option {brief(name)}.{hint}")
        for name, value in (defaults | options).items():
            object.__setattr__(self, name, _normalise(name, value))
        if self.shard_size is not None and self.strategy != "hybrid":
            raise ShardingError(f"shard_size means nothing with strategy={self.strategy!r}. Pass strategy='hybrid'.")
        if self.process_group is not None and self.mesh is not None:
            raise ShardingError("process_group and mesh both say which ranks to use. Pass one of them.")

    @property
    def exposes_shards(self) -> bool:
        """Whether the user's code holds the shards as plain tensors, and so can write or store them unseen."""
        return self.parameters == "local"

    def to_dict(self) -> dict[str, Any]:
        """The options as JSON values. Functions, process groups and meshes stay as they are."""
        return {field.name: _plain(getattr(self, field.name)) for field in dataclasses.fields(self)}

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> ShardConfig:
        return cls(**options)

    @classmethod
    def from_fairscale(cls, **arguments: Any) -> ShardConfig:
        """The keywords of fairscale's `FullyShardedDataParallel`, with its defaults. Our own options may be added."""
        return cls(**fairscale.options_for(arguments))

    @classmethod
    def from_fsdp1(cls, **arguments: Any) -> ShardConfig:
        """The keywords of torch's `FullyShardedDataParallel`, with its defaults. Our own options may be added."""
        return cls(**fsdp1.options_for(**arguments))

    @classmethod
    def from_fsdp2(cls, **arguments: Any) -> ShardConfig:
        """The keywords of `fully_shard`, with its defaults. Our own options, such as `units`, may be added."""
        return cls(**fsdp2.options_for(**arguments))

    @staticmethod
    def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        """Add CoreNet's `--fsdp.*` flags and `--fsdp.backend`."""
        flags.add_arguments(parser)
        return parser

    @classmethod
    def from_args(cls, namespace: argparse.Namespace, **options: Any) -> ShardConfig:
        """The flags that `add_arguments` added. Our own options may be added."""
        return cls(**(flags.options_for(namespace) | options))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ShardConfig) and self.to_dict() == other.to_dict()

    def __hash__(self) -> int:
        return hash((self.backend, self.strategy, self.param_dtype))


def class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _plain(value: Any) -> Any:
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, torch.device):
        return str(value)
    if isinstance(value, type):
        return class_path(value)
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return dict(value) if isinstance(value, Mapping) else value


def _refuse(name: str, value: object, expected: str, hint: str = "") -> ShardingError:
    return ShardingError(f"{name}={brief(value)} is not valid: it must be {expected}.{hint}")


def _normalise(name: str, value: Any) -> Any:
    if name in _CHOICES:
        return _choice(name, value)
    if name.endswith("_dtype"):
        return _dtype(name, value)
    if name in ("exclude", "ignore", "roots", "methods"):
        return _sequence(name, () if value is None else value, (str,), "a list of names")
    if name in ("min_params", "shard_size"):
        return _count(name, value)
    if name in _SWITCHES and not isinstance(value, bool):
        raise _refuse(name, value, "True or False")
    special = _SPECIAL.get(name)
    return special(value) if special else value


def _choice(name: str, value: Any) -> str | None:
    choices = _CHOICES[name]
    spelled = value.lower() if isinstance(value, str) else value
    if spelled == "none" and None in choices:
        return None
    if spelled not in choices:
        hint = did_you_mean(value, filter(None, choices))
        raise _refuse(name, value, "one of " + ", ".join(map(repr, choices)), hint)
    return spelled  # type: ignore[no-any-return]


def _dtype(name: str, value: Any) -> torch.dtype | None:
    if value is None:
        return torch.float32 if name == "reduce_dtype" else None
    dtype = _DTYPES.get(str(value).lower().removeprefix("torch.")) if not isinstance(value, (list, dict)) else None
    if dtype is None:
        raise _refuse(name, value, "'bf16', 'fp16', 'fp32', 'fp64' or such a torch dtype", did_you_mean(value, _DTYPES))
    return dtype


def _sequence(name: str, value: Any, kinds: tuple[type, ...], expected: str) -> tuple[Any, ...]:
    items = [value] if isinstance(value, kinds) else value
    if not isinstance(items, (list, tuple, set, frozenset)) or not all(isinstance(item, kinds) for item in items):
        raise _refuse(name, value, expected)
    # A set's order differs between processes.
    return tuple(items if isinstance(items, (list, tuple)) else sorted(items, key=_plain))


def _count(name: str, value: Any) -> int | None:
    if value is None:
        return None
    number = _number(value)
    if not number >= 1 or number % 1 != 0:
        raise _refuse(name, value, "a whole number from 1 up")
    return int(number)


def _number(value: Any) -> float:
    """NaN if it is none. PyYAML reads 1e8 as text."""
    if isinstance(value, (str, int, float)) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    return math.nan


def _backend(value: Any) -> str:
    if not isinstance(value, str):
        raise _refuse("backend", value, "a name such as 'fsdp2'")
    return value.lower()


def _units(value: Any) -> Any:
    # FSDP1's policy objects: torch 2.0's hold a function, and not all later ones can be called.
    if not isinstance(value, (type, torch.nn.Module)):
        value = getattr(value, "policy", value)
    if (
        value is None
        or hasattr(value, "_run_policy")
        or (callable(value) and not isinstance(value, (type, torch.nn.Module)))
    ):
        return value
    return _sequence("units", value, (str, type), "a list of classes, class names, class paths or globs, or a function")


def _compile(value: Any) -> Any:
    if not isinstance(value, (bool, Mapping)):
        raise _refuse("compile", value, "True, False or a dict of torch.compile options")
    return value if isinstance(value, bool) else dict(value) or True


def _init(value: Any) -> Any:
    if isinstance(value, (str, os.PathLike)):
        return os.fspath(value)
    if value is not None and not callable(value):
        raise _refuse("init", value, "a checkpoint's path, a function or a method's name")
    return value


def _device(value: Any) -> torch.device | None:
    try:
        device = None if value is None else torch.device(value.lower() if isinstance(value, str) else value)
    except (RuntimeError, TypeError) as error:
        raise _refuse("device", value, "'cpu', 'cuda' or 'cuda:N'") from error
    if device is not None and device.type not in ("cpu", "cuda"):
        raise _refuse("device", value, "'cpu', 'cuda' or 'cuda:N'")
    return device


def _timeout(value: Any) -> float:
    if not _number(value) > 0:
        raise _refuse("timeout", value, "a number of seconds above 0")
    return _number(value)


def _memory_budget(value: Any) -> int | None:
    size = parse_bytes(value) if isinstance(value, str) else value
    if value is not None and (type(size) is not int or size < 1):
        raise _refuse("memory_budget", value, "a size such as '20GiB', or an int of bytes")
    return size  # type: ignore[no-any-return]


def _backend_options(value: Any) -> dict[str, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise _refuse("backend_options", value, "a dict")
    return dict(value or {})


_SPECIAL: dict[str, Callable[[Any], Any]] = {
    "backend": _backend,
    "units": _units,
    "compile": _compile,
    "init": _init,
    "device": _device,
    "timeout": _timeout,
    "memory_budget": _memory_budget,
    "backend_options": _backend_options,
}
