"""Finds out how an optimizer behaves by running a fresh one of its kind on a small tensor of our own."""

from __future__ import annotations

import contextlib
import inspect
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from anyshard.versions.optim import without_compiling


def arguments_of(optimizer: Any) -> dict[str, Any]:
    """For its constructor. One that wraps another, as SAM does, takes that one's class."""
    accepted = list(inspect.signature(type(optimizer)).parameters.values())[1:]
    defaults = getattr(optimizer, "defaults", {})
    inner = [type(each) for each in vars(optimizer).values() if isinstance(each, torch.optim.Optimizer)]
    named = [each for each in accepted if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)]
    missing = [each.name for each in named if each.default is each.empty and each.name not in defaults]
    arguments = {each.name: defaults[each.name] for each in named if each.name in defaults}
    if inner and missing:
        arguments.update({missing[0]: inner[0], **{key: defaults[key] for key in defaults.keys() & {"lr"}}})
    return arguments


@contextlib.contextmanager
def leaving_no_trace(device: torch.device, seed: int = 0) -> Iterator[None]:
    """An error ends the block quietly, since some optimizers cannot be tried."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus), warnings.catch_warnings(), without_compiling():
        warnings.simplefilter("ignore")
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        with contextlib.suppress(Exception):
            yield
