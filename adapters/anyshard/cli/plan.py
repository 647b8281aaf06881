"""`anyshard plan`: units and bytes per rank, with no process group and no weights."""

from __future__ import annotations

import dataclasses
import functools
import sys
from typing import Any, Callable

import click
import torch
from torch import nn

from anyshard.backends import features, registry
from anyshard.backends.protocol import Backend, Level
from anyshard.cli.factory import as_users_code
from anyshard.cli.models import model_without_weights
from anyshard.cli.output import as_bytes, json_option, print_json
from anyshard.cli.plan_page import show_plan
from anyshard.cli.sharding import find_optimizer, read_options, sharding_flags
from anyshard.config import ShardConfig, dtype_name
from anyshard.errors import ShardingError
from anyshard.local.elementwise import refuse_whole_tensors, trains_pieces_differently
from anyshard.plan import cost
from anyshard.plan.budget import spend_budget
from anyshard.plan.build import buffer_bytes, make_plan
from anyshard.plan.layout import BucketPlan, Plan, item_size

_NOT_COUNTED = "Activations are not counted, nor are the allocator's and the backend's scratch buffers."


@click.command()
@click.argument("model")
@click.option("--world-size", type=click.IntRange(min=1), metavar="N", help="The number of ranks.")
@click.option("--memory", metavar="SIZE", callback=as_bytes, help="Find the fewest ranks that fit, as in 80GiB.")
@click.option("--memory-budget", metavar="SIZE", help="A rank's room, whose rest keeps units gathered, as in 20GiB.")
@click.option("--backend", metavar="NAME", help="fsdp2, fsdp1, fairscale, ddp or auto.")
@sharding_flags
@json_option
def command(
    model: str, world_size: int | None, memory: int | None, optimizer: str, as_json: bool, **flags: Any
) -> None:
    """Show a model's units and bytes per rank, with no ranks and no weights.

    MODEL is file.py:factory, package.module:factory, or a transformers name or folder. The exit status is 1 if it
    does not fit into --memory.
    """
    if world_size is None and memory is None:
        raise click.UsageError("Pass --world-size, --memory or both.")
    config = ShardConfig(**read_options(**flags))
    backend = registry.find(config.backend)
    notes = features.check(backend, config)
    backend().check_options(config.backend_options)
    group = config.shard_size or 1
    if config.strategy == "hybrid" and config.shard_size is None:
        raise ShardingError("strategy='hybrid' shards within a host, and a plan has no hosts. Pass --shard-size.")
    if (world_size or group) % group:
        raise ShardingError(f"shard_size={group} does not divide {world_size} ranks. Use a multiple of it.")
    make_optimizer = find_optimizer(optimizer)
    state_size = functools.cache(functools.partial(_state_size, optimizer, make_optimizer))
    module = model_without_weights(model)
    buffers = buffer_bytes(module, config)

    def plan_for(ranks: int) -> Plan:
        shard_size = (config.shard_size or ranks) if backend.shards and config.strategy != "none" else 1
        return make_plan(module, config, backend.name, ranks, shard_size, notes)

    def fits(ranks: int) -> bool:
        return (
            memory is None or cost.memory_of(plan_for(ranks), config, buffers, state_size).on_device(config) <= memory
        )

    # More copies of a hybrid group free no memory.
    fewest = cost.fewest_ranks(fits) if config.shard_size is None else group if fits(group) else None
    plan = spend_budget(plan_for(world_size or fewest or config.shard_size or cost.MAX_RANKS), config, buffers)
    if config.exposes_shards:
        _refuse_on_pieces(make_optimizer, plan)
    report = _report(module, plan, config, cost.memory_of(plan, config, buffers, state_size))
    report["optimizer"] = optimizer
    report["backends"] = {
        name: _support(each, config) for name, each in {**registry.BUILT_IN, backend.name: backend}.items()
    }
    is_fine = fits(plan.world_size)
    report["memory"] = None if memory is None else {"limit": memory, "fits": is_fine, "fewest_ranks": fewest}
    (print_json if as_json else show_plan)(report)
    sys.exit(0 if is_fine else 1)


def _refuse_on_pieces(make_optimizer: Callable[..., Any], plan: Plan) -> None:
    split = [bucket.slots[0].name for bucket in plan.buckets() if bucket.trainable and bucket.shard_size > 1]
    if split and trains_pieces_differently(make_optimizer, torch.device("cpu")):
        raise refuse_whole_tensors(getattr(make_optimizer, "__name__", "The optimizer"), split[0])


def _state_size(spec: str, make_optimizer: Callable[..., Any], dtype: torch.dtype) -> int:
    """The optimizer's bytes per element, from a real step on one matrix."""
    matrix = nn.Parameter(torch.ones(128, 128, dtype=dtype))
    matrix.grad = torch.ones_like(matrix)
    with as_users_code(f"A step of the optimizer {spec!r}"):
        optimizer = make_optimizer([matrix])
        optimizer.step()
        state = [value for value in optimizer.state[matrix].values() if isinstance(value, torch.Tensor)]
    return round(sum(value.numel() * value.element_size() for value in state) / matrix.numel())


def _count(bucket: BucketPlan) -> int:
    return sum(slot.count for slot in bucket.slots)


def _report(module: nn.Module, plan: Plan, config: ShardConfig, held: cost.Memory) -> dict[str, Any]:
    sent, buckets = dataclasses.asdict(cost.traffic_of(plan, config)), list(plan.buckets())
    return {
        "model": type(module).__name__,
        "parameters": sum(map(_count, buckets)),
        "trainable_parameters": sum(_count(bucket) for bucket in buckets if bucket.trainable),
        "backend": plan.backend,
        "strategy": plan.strategy,
        "world_size": plan.world_size,
        "shard_size": plan.shard_size,
        "units": [
            {
                "name": unit.name,
                "class": unit.class_name,
                "parts": list(map(_part, unit.buckets)),
                "group": list(unit.group),
                "kept_gathered": unit.name in plan.budgeted,
            }
            for unit in plan.units
        ],
        "ties": plan.ties,
        "frozen": [slot.name for bucket in buckets if not bucket.trainable for slot in bucket.slots],
        "replicated": {slot.name: b.whole_because for b in buckets if b.whole_because for slot in b.slots},
        "bytes_per_rank": {
            **dataclasses.asdict(held),
            "offloaded": held.on_host(config),
            "total": held.on_device(config),
        },
        "bytes_sent_per_step": {**sent, "total": sum(sent.values())},
        "collectives_per_step": cost.collectives_of(plan, config),
        "notes": [*plan.notes, _NOT_COUNTED],
    }


def _part(bucket: BucketPlan) -> dict[str, Any]:
    return {
        "parameters": _count(bucket),
        "stored": dtype_name(bucket.dtype),
        "computed": dtype_name(bucket.compute_dtype),
        "trainable": bucket.trainable,
        "sharded": bucket.shard_size > 1,
        "bytes_per_rank": bucket.range_length * item_size(bucket.dtype),
    }


def _support(backend: type[Backend], config: ShardConfig) -> dict[str, Any]:
    """What the backend makes of each feature that the options ask for."""
    missing = backend.why_missing()
    asked = [feature for feature, is_asked in features.FEATURES.items() if is_asked(config) and not missing]
    supports = {feature: features.support_of(backend, feature) for feature in asked}
    return {
        "runs": not missing and all(support.level is not Level.REFUSED for support in supports.values()),
        "missing": missing,
        "features": {name: {"level": s.level.value, "reason": s.reason or None} for name, s in supports.items()},
    }
