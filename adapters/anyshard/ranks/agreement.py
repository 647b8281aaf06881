"""Checks that all ranks built the same model with the same options."""

from __future__ import annotations

import hashlib
import itertools
import json
from collections.abc import Iterator

from torch import nn

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.plan import packed
from anyshard.plan.ignored import managed_buffers, managed_parameters
from anyshard.plan.layout import Plan
from anyshard.plan.outer import outer_of
from anyshard.ranks.rollcall import RollCall

CALL = "ShardedModel()"
LOCAL_OPTIONS = ("device", "process_group", "mesh", "timeout")


def _spell(value: object) -> str:
    return json.dumps(value, sort_keys=True, default=lambda other: getattr(other, "__name__", type(other).__name__))


def describe_options(config: ShardConfig) -> Iterator[str]:
    options = config.to_dict() | {"init": config.init and "given"}  # a path may differ between hosts
    return (f"{name}={_spell(value)}" for name, value in options.items() if name not in LOCAL_OPTIONS)


def describe_model(root: nn.Module) -> Iterator[str]:
    for name, parameter in managed_parameters(root).items():
        state = "trainable" if parameter.requires_grad else "frozen"
        outer = outer_of(parameter)
        yield f"{state} parameter {name!r} of shape {tuple((outer or parameter).shape)} in {parameter.dtype}"
        if outer is not None:
            place = "the meta device" if parameter.is_meta else f"a mesh of shape {tuple(outer.mesh.shape)}"
            yield f"{name!r} with placements {outer.placements} on {place}"
        if packed.will_be_packed(parameter):
            yield f"{name!r} as a {parameter.__class__.__name__}"
            yield from (f"{name}.{key}={value}" for key, value in sorted(packed.settings_of(parameter).items()))
    for prefix, module in root.named_modules():
        for name, scale in packed.scales_of(module).items() if packed.packed_in(module) else ():
            yield f"{prefix}.{name} of shape {tuple(scale.shape)} in {scale.dtype}"
    for name, buffer in managed_buffers(root).items():
        yield f"buffer {name!r} of shape {tuple(buffer.shape)} in {buffer.dtype}"


def describe_plan(plan: Plan) -> Iterator[str]:
    for unit in plan.units:
        for slot in (slot for bucket in unit.buckets for slot in bucket.slots):
            yield f"{' = '.join(slot.names)!r} in unit {unit.name!r} on {plan.backend}"


def require_same(roll_call: RollCall, description: Iterator[str]) -> None:
    lines = list(description)
    digests = roll_call.exchange(CALL, hashlib.sha256("\n".join(lines).encode()).hexdigest())
    other = next((rank for rank, digest in enumerate(digests) if digest != digests[0]), None)
    if other is not None:
        shown = roll_call.exchange(CALL, lines if roll_call.rank in (0, other) else None)
        pairs = itertools.zip_longest(shown[0], shown[other], fillvalue="nothing more")
        ours, theirs = next(pair for pair in pairs if pair[0] != pair[1])
        raise ShardingError(
            f"Ranks differ: rank {roll_call.ranks[0]} has {ours}, where rank {roll_call.ranks[other]} has {theirs}. "
            "Build the same model with the same options on every rank."
        )
