"""CoreNet's command-line flags."""

from __future__ import annotations

import argparse
from typing import Any, NamedTuple

from anyshard.errors import ShardingError


class _Flag(NamedTuple):
    option: str
    default: str | None
    #: The flag's values, with the option's value for each.
    values: dict[str, str]
    help: str


_DTYPES = {name: name for name in ("bfloat16", "float16", "float32")}
_STRATEGIES = {"full_shard": "full", "no_shard": "none", "grad_op_shard": "grad_op"}
_CHOICES = {
    "sharding_strategy": _Flag("strategy", None, _STRATEGIES, "what is sharded; needed to wrap a model"),
    "backward_prefetching": _Flag("prefetch", "pre", {"pre": "pre", "post": "post"}, "when backward gathers ahead"),
    "parameter_datatype": _Flag("param_dtype", "bfloat16", _DTYPES, "the dtype that the model computes in"),
    "gradient_reduction_datatype": _Flag("reduce_dtype", "bfloat16", _DTYPES, "the dtype of gradient reductions"),
    "buffer_datatype": _Flag("buffer_dtype", "bfloat16", _DTYPES, "the dtype of buffers"),
}


def _flag(name: str) -> str:
    return f"--fsdp.{name.replace('_', '-')}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sharding")
    group.add_argument("--fsdp.backend", default="auto", help="auto (the default), fairscale, fsdp1, fsdp2 or ddp")
    for name, flag in _CHOICES.items():
        text = f"{flag.help} (default: {flag.default})" if flag.default else flag.help
        group.add_argument(_flag(name), type=str.lower, choices=list(flag.values), default=flag.default, help=text)
    group.add_argument("--fsdp.limit-all-gathers", action="store_true", help="limit the gathers that run ahead")
    group.add_argument("--fsdp.cpu-offload", action="store_true", help="keep weights and gradients on the CPU")


def options_for(namespace: argparse.Namespace) -> dict[str, Any]:
    options = {
        "backend": getattr(namespace, "fsdp.backend", "auto"),
        "limit_all_gathers": getattr(namespace, "fsdp.limit_all_gathers", False),
        "broadcast_buffers": False,
        "offload": getattr(namespace, "fsdp.cpu_offload", False),
    }
    for name, flag in _CHOICES.items():
        # CoreNet also fills the namespace from YAML files, which argparse never sees.
        value = getattr(namespace, f"fsdp.{name}", flag.default)
        if str(value).lower() not in flag.values:
            state = "not set" if value is None else repr(value)
            raise ShardingError(f"{_flag(name)} is {state}. Pass one of {', '.join(flag.values)}.")
        options[flag.option] = flag.values[str(value).lower()]
    return options
