"""Two rounds of a backend on a few elements. A torch that we do not know fails here, with the model still whole."""

from __future__ import annotations

import dataclasses
import functools

import torch

from anyshard.backends.protocol import Backend, Holder, HolderSpec
from anyshard.backends.registry import BUILT_IN, available
from anyshard.config import ShardConfig
from anyshard.errors import MovedNameError, ShardingError
from anyshard.ranks.topology import Topology
from anyshard.versions import gloo
from anyshard.versions.storages import storage_id, storage_of

#: Added to 1, it vanishes in fp16 and bf16.
_LOST_IN_16_BITS = 2**-12
_ELEMENTS_PER_RANK = 2


def rehearse(backend: Backend, topology: Topology, config: ShardConfig) -> None:
    spec = HolderSpec(topology, torch.float32, torch.float32, config.offload, config.backend_options)
    if topology.shard.size > 1:
        _check_rounds(backend, spec)
    is_used = (topology.shard if backend.shards else topology.everyone).size > 1
    if is_used and type(backend) not in BUILT_IN.values():
        dtypes = config.param_dtype or torch.float32, config.reduce_dtype
        _check_plug_in(backend, HolderSpec(topology, *dtypes, config.offload, config.backend_options))


def _check_rounds(backend: Backend, spec: HolderSpec) -> None:
    """Raise if the backend lacks a name that we rely on, or gives wrong values. The error lists those that pass."""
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


def _check_plug_in(backend: Backend, spec: HolderSpec) -> None:
    """Raise on every rank if another package's holder overlooks a part of `spec`. It would train on, and be wrong."""
    topology, everyone = spec.topology, spec.topology.everyone
    holder = backend.hold(torch.ones(topology.shard.size, dtype=torch.float32, device=topology.device), spec)
    whole = holder.gather()
    if whole.dtype != spec.compute_dtype:
        raise _overlooked(backend, "param_dtype", f"it gathered {whole.dtype}")
    if spec.offload and holder.shard.device.type != "cpu":
        raise _overlooked(backend, "offload", f"its shard is on {holder.shard.device}")
    asked = ["strategy='hybrid'"] * (topology.replicas.size > 1 and backend.shards)
    asked += ["reduce_dtype"] * (spec.reduce_dtype != spec.compute_dtype)
    mean = holder.reduce([torch.full_like(whole, _LOST_IN_16_BITS if everyone.rank else 1)]).to(topology.device)
    expected = (1 + (everyone.size - 1) * _LOST_IN_16_BITS) / everyone.size
    error = everyone.all_reduce((mean.float() / expected - 1).abs(), torch.distributed.ReduceOp.MAX).item()
    if asked and not error <= max(_LOST_IN_16_BITS / 2, 8 * torch.finfo(spec.reduce_dtype).eps):
        raise _overlooked(backend, " or ".join(asked), f"its mean of a gradient was off by {error:.2%}")


def _overlooked(backend: Backend, option: str, evidence: str) -> ShardingError:
    return ShardingError(
        f"backend={backend.name!r} does not honour {option}: in a trial {evidence}. Drop that option, or use one of "
        f"{', '.join(available())}."
    )


class _WrongValueError(Exception):
    pass


def _failure_of(backend: Backend, spec: HolderSpec) -> Exception | None:
    try:
        found = _run_rounds(backend, spec)
    except (MovedNameError, AssertionError, AttributeError, ImportError, TypeError) as error:
        return error
    # Only now, so that the ranks make the same collectives whatever each has found.
    topology = spec.topology
    is_wrong = torch.tensor([not each for each in found.values()], dtype=torch.float32, device=topology.device)
    is_wrong = topology.everyone.all_reduce(is_wrong, torch.distributed.ReduceOp.MAX)
    return next((_WrongValueError(f"in a trial {what}") for what, flag in zip(found, is_wrong.tolist()) if flag), None)


def _run_rounds(backend: Backend, spec: HolderSpec) -> dict[str, bool]:
    """For each thing that can go wrong, whether it has gone right. The second round follows an edit of the shard."""
    topology, team = spec.topology, spec.topology.shard
    weights = torch.arange(1.0, 1 + _ELEMENTS_PER_RANK * team.size, dtype=torch.float32, device=topology.device)
    holder = backend.hold(weights.clone(), spec)
    first = holder.gather()
    gathers = torch.equal(first, weights)
    holder.free()
    holder.shard.neg_()
    second = holder.gather()
    keeps_storage = storage_id(first) == storage_id(second)
    gathers &= storage_of(second).nbytes() > 0 and torch.equal(second, -weights)
    reduce = functools.partial(holder.reduce, [weights * (1 + team.rank)])
    reduced, transfers = gloo.start(reduce) if holder.reduces_in_place else (reduce(), [])
    gloo.finish(transfers)
    reduced = reduced.to(topology.device)
    mean = weights * (team.size + 1) / 2
    expected = mean.chunk(team.size)[team.rank] if backend.shards else mean
    reduces = reduced.shape == expected.shape and torch.allclose(reduced, expected, rtol=1e-3)
    spares, refills = _run_round_in_place(holder, weights)
    return {
        "it gathered other values than the shards have": gathers and refills,
        "it gathered into new memory each time": keeps_storage,
        "it reduced to other values than the mean": reduces,
        "it freed or moved the gathered memory in spite of keeps_memory": spares,
    }


def _run_round_in_place(holder: Holder, weights: torch.Tensor) -> tuple[bool, bool]:
    """With `keeps_memory`: whether the memory has stayed where it was, and whether a gather has filled it."""
    first = holder.gather()
    # On a GPU the comparison also waits for the upload of the shard, which is edited below.
    storage, refills = storage_of(first), torch.equal(first, -weights)
    addresses = {storage.data_ptr()}
    holder.keeps_memory = True
    holder.free()
    addresses.add(storage.data_ptr())
    holder.shard.neg_()
    whole = holder.gather()
    addresses.add(storage.data_ptr())
    refills &= storage_of(whole).nbytes() > 0 and torch.equal(whole, weights)
    holder.reduce([weights.clone()])
    addresses.add(storage.data_ptr())
    return len(addresses) == 1, refills
