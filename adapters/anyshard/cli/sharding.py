"""The flags with which `plan` and `verify` learn how the model is sharded and trained."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import Any, Callable

import click
import torch

from anyshard.cli.factory import find_function, names_a_function
from anyshard.cli.options_file import read_options_file
from anyshard.dropin.openmmlab.options import split_options
from anyshard.errors import ShardingError, did_you_mean

_FLAGS = (
    click.option("--units", metavar="UNIT", multiple=True, help="A class name or glob of modules. Repeat it for more."),
    click.option("--strategy", metavar="NAME", help="full (the default), grad_op, hybrid or none."),
    click.option("--shard-size", type=int, metavar="N", help="For hybrid: the ranks that share one copy."),
    click.option("--param-dtype", metavar="DTYPE", help="The dtype to compute in, such as bf16."),
    click.option("--reduce-dtype", metavar="DTYPE", help="The dtype to average gradients in. By default fp32."),
    click.option("--parameters", metavar="KIND", help="global, the default, or local."),
    click.option(
        "--config",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        help="A JSON or YAML file with options of ShardedModel. Flags override it.",
    ),
    click.option(
        "--optimizer",
        metavar="NAME",
        default="AdamW",
        help="A class in torch.optim, by default AdamW. Or file.py:function, which takes the parameters.",
    ),
)


def sharding_flags(command: Callable[..., None]) -> Callable[..., None]:
    return functools.reduce(lambda decorated, flag: flag(decorated), reversed(_FLAGS), command)


def given_options(config: Path | None, **flags: Any) -> dict[str, Any]:
    given = {name: value for name, value in flags.items() if value not in (None, ())}
    return {**(read_options_file(config) if config else {}), **given}


def read_options(config: Path | None, **flags: Any) -> dict[str, Any]:
    """Those of `ShardedModel`."""
    return split_options(given_options(config, **flags))[1]


def find_optimizer(spec: str) -> Callable[..., Any]:
    """Something to call with the parameters. The user's file is imported only by that call."""
    if names_a_function(spec):
        return functools.partial(call_by_name, spec)
    classes = {
        name: cls
        for name, cls in vars(torch.optim).items()
        if isinstance(cls, type) and torch.optim.Optimizer in cls.__mro__[1:]
    }
    found = next((cls for name, cls in classes.items() if name.lower() == spec.lower()), None)
    if found is None:
        hint = did_you_mean(spec, classes) or f" It has {', '.join(classes)}."
        raise ShardingError(f"--optimizer {spec!r} is neither in torch.optim nor file.py:function.{hint}")
    # Old releases give SGD no default rate.
    return functools.partial(found, lr=1e-3) if found is torch.optim.SGD else found


def call_by_name(spec: str, *arguments: Any) -> Any:
    return find_function(spec)(*arguments)
