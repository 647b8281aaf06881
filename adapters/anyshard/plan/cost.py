"""The bytes that a rank holds and sends in a step that runs each unit once, in the model's order.

Collectives count as rings, in which a rank receives as much as it sends. Frozen units count as gathered twice, though
backward skips those that come before every trained weight. An embedding counts once, though old releases of torch save
it for backward. The optimizer's state is what a real step on a small matrix leaves, per element. What `offload` keeps
on the CPU is not in the total.
"""

from __future__ import annotations

import dataclasses
from typing import Callable

import torch

from anyshard.config import ShardConfig
from anyshard.plan.build import is_castable
from anyshard.plan.layout import BucketPlan, Plan, UnitPlan, item_size

MAX_RANKS = 1 << 16


@dataclasses.dataclass(frozen=True)
class Memory:
    weights: int
    gradients: int
    optimizer: int
    buffers: int
    gathered_peak: int
    #: Whole gradients that wait for the end of their unit's backward.
    unreduced_gradients: int

    def on_host(self, config: ShardConfig) -> int:
        return self.weights + self.gradients + self.optimizer if config.offload else 0

    def on_device(self, config: ShardConfig) -> int:
        return sum(dataclasses.astuple(self)) - self.on_host(config)


@dataclasses.dataclass(frozen=True)
class Traffic:
    """What one rank sends, by ring collectives. It receives as much."""

    all_gather: int
    reduce_scatter: int
    all_reduce: int


def reduce_dtype_of(bucket: BucketPlan, config: ShardConfig) -> torch.dtype:
    is_wider = bucket.compute_dtype == torch.float64 and config.reduce_dtype == torch.float32
    return bucket.compute_dtype if is_wider or not is_castable(bucket.dtype) else config.reduce_dtype


def memory_of(plan: Plan, config: ShardConfig, buffers: int, state_size: Callable[[torch.dtype], int]) -> Memory:
    """`state_size` gives the optimizer's bytes for one element of a dtype."""
    trained = [bucket for bucket in plan.buckets() if bucket.trainable]

    def gathered(bucket: BucketPlan) -> int:
        is_copied = bucket.shard_size > 1 or bucket.compute_dtype != bucket.dtype or config.offload
        return _whole_bytes(bucket) * (is_copied or bool(bucket.slice_indices))

    kept, passing, stays = 0, {}, _staying(plan, config)
    for unit in plan.units:
        kept += sum(gathered(bucket) for bucket in unit.buckets if stays(unit, bucket))
        passing[unit.name] = sum(gathered(bucket) for bucket in unit.buckets if not stays(unit, bucket))
    unreduced = {unit.name: sum(_whole_bytes(b) for b in unit.buckets if b.trainable) for unit in plan.units}
    nests = [_with_outer_names(unit.name) for unit in plan.units if unit.buckets or not unit.group]
    # While one unit runs, the next is fetched.
    neighbours = [first | second for first, second in zip(nests, nests[1:])] or nests
    return Memory(
        weights=plan.scale_bytes + sum(bucket.range_length * item_size(bucket.dtype) for bucket in plan.buckets()),
        gradients=sum(bucket.range_length * item_size(bucket.dtype) for bucket in trained),
        optimizer=sum(bucket.range_length * state_size(bucket.dtype) for bucket in trained),
        buffers=buffers,
        gathered_peak=kept + max(sum(passing.get(name, 0) for name in names) for names in neighbours),
        unreduced_gradients=max(sum(unreduced.get(name, 0) for name in names) for names in nests),
    )


def traffic_of(plan: Plan, config: ShardConfig) -> Traffic:
    has_backward = any(bucket.trainable for bucket in plan.buckets())
    stays = _staying(plan, config)
    all_gather = reduce_scatter = all_reduce = 0
    for unit in plan.units:
        for bucket in unit.buckets:
            others_elements = bucket.length - bucket.range_length
            gathers = 2 if has_backward and not (stays(unit, bucket) or unit.is_lookup) else 1
            gathers *= bucket.trainable or unit.name not in resident_units(plan, config)
            all_gather += gathers * others_elements * item_size(bucket.compute_dtype)
            if bucket.trainable:
                size, replicas = item_size(reduce_dtype_of(bucket, config)), plan.world_size // bucket.shard_size
                reduce_scatter += others_elements * size
                all_reduce += 2 * (replicas - 1) * bucket.range_length * size // replicas
    return Traffic(all_gather, reduce_scatter, all_reduce)


def collectives_of(plan: Plan, config: ShardConfig) -> dict[str, int]:
    """How many a step makes, and how many all-gathers each further batch of an accumulation adds."""
    has_backward, stays = any(bucket.trainable for bucket in plan.buckets()), _staying(plan, config)
    counts = dict.fromkeys(("all_gather", "reduce_scatter", "all_reduce", "all_gather_per_further_batch"), 0)
    for unit, bucket in ((each, part) for each in plan.units for part in each.buckets):
        gathers = (bucket.shard_size > 1) * (2 if has_backward and not (stays(unit, bucket) or unit.is_lookup) else 1)
        is_resident = unit.name in resident_units(plan, config)
        counts["all_gather"] += gathers * (bucket.trainable or not is_resident)
        counts["all_gather_per_further_batch"] += gathers * (not is_resident)
        counts["reduce_scatter"] += bucket.trainable and bucket.shard_size > 1
        counts["all_reduce"] += bucket.trainable and bucket.shard_size < plan.world_size
    return counts


def fewest_ranks(fits: Callable[[int], bool]) -> int | None:
    """Doubles first, since at very many ranks padding makes a small model larger again."""
    too_few, enough = 0, 1
    while not fits(enough):
        if enough >= MAX_RANKS:
            return None
        too_few, enough = enough, 2 * enough
    while enough - too_few > 1:
        middle = (too_few + enough) // 2
        too_few, enough = (too_few, middle) if fits(middle) else (middle, enough)
    return enough


def _whole_bytes(bucket: BucketPlan) -> int:
    return bucket.length * item_size(bucket.compute_dtype)


def kept_units(plan: Plan, config: ShardConfig, is_inner: bool = False) -> set[str]:
    """Those whose trained weights stay gathered from forward to backward."""
    keeps_root = config.strategy == "grad_op" if is_inner else not config.reshard_root
    kept = {u.name for u in plan.units if (keeps_root if u.is_root else config.strategy == "grad_op")}
    kept |= plan.budgeted | (in_place_of_root(plan, config) if keeps_root else set())
    return kept | {unit.name for unit in plan.units if unit.group and unit.group[0] in kept}


def in_place_of_root(plan: Plan, config: ShardConfig) -> set[str]:
    """If the root has no weights, the last unit. Backward starts there, and no head's computation hides its gather."""
    if config.exposes_shards:  # backward would miss an edit of a piece's `.data` since the forward
        return set()
    if any(_has_own_weights(unit, plan) for unit in plan.units if unit.is_root):
        return set()
    return set(plan.units[-1].group or [plan.units[-1].name])


def _has_own_weights(unit: UnitPlan, plan: Plan) -> bool:
    inner = tuple(f"{each.name}." for each in plan.units if each.name) if unit.serves_inner else ()
    return any(not slot.name.startswith(inner) for bucket in unit.buckets for slot in bucket.slots)


def resident_units(plan: Plan, config: ShardConfig) -> frozenset[str]:
    """Those that stay gathered until their weights change. That needs every write to be seen."""
    return frozenset() if config.exposes_shards else plan.budgeted


def _staying(plan: Plan, config: ShardConfig) -> Callable[[UnitPlan, BucketPlan], bool]:
    kept, resident = kept_units(plan, config), resident_units(plan, config)
    return lambda unit, bucket: unit.name in (kept if bucket.trainable else resident)


def _with_outer_names(name: str) -> set[str]:
    parts = name.split(".")
    return {".".join(parts[:depth]) for depth in range(len(parts) + 1)}
