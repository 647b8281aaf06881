"""One round of a backend on a few elements. A torch that we do not know fails here, with the model still whole."""

from __future__ import annotations

import dataclasses

import torch

from anyshard.backends.protocol import Backend, HolderSpec
from anyshard.backends.registry import BUILT_IN, available
from anyshard.errors import ShardingError
from anyshard.versions.release import MovedNameError


def rehearse(backend: Backend, spec: HolderSpec) -> None:
    """Raise if the backend lacks a name that we rely on. The error lists the backends that pass the same round."""
    failure = _failure_of(backend, spec)
    if failure is None:
        return
    plain = dataclasses.replace(spec, offload=False, options={})
    working = [name for name in available() if name != backend.name and _failure_of(BUILT_IN[name](), plain) is None]
    repair = (
        f"These backends still work: {', '.join(working)}. Pass one of them" if working else "Install another torch"
    )
    raise ShardingError(
        f"backend={backend.name!r} does not run on torch {torch.__version__}: {str(failure).rstrip('.')}. {repair}, "
        "or run `anyshard doctor`."
    ) from failure


def _failure_of(backend: Backend, spec: HolderSpec) -> Exception | None:
    ones = torch.ones(spec.topology.shard.size, dtype=torch.float32, device=spec.topology.device)
    try:
        holder = backend.hold(ones.clone(), spec)
        holder.gather()
        holder.reduce([ones])
    except (MovedNameError, AssertionError, AttributeError, ImportError, TypeError) as error:
        return error
    return None
