"""Spends what `memory_budget` leaves over on keeping units gathered."""

from __future__ import annotations

import dataclasses

from anyshard.config import ShardConfig
from anyshard.errors import ShardingError
from anyshard.plan.cost import memory_of
from anyshard.plan.layout import Plan, item_size
from anyshard.sizes import show_bytes


def spend_budget(plan: Plan, config: ShardConfig, buffers: int) -> Plan:
    """The last units first, since backward starts there. The optimizer is taken to keep two values, as Adam does."""
    if config.memory_budget is None:
        return plan
    names = [unit.name for unit in plan.units if unit.buckets]
    names = [*names[:1], *reversed(names[1:])] if names[:1] == [""] else names[::-1]

    def keeping(count: int) -> tuple[Plan, int]:
        chosen = dataclasses.replace(plan, budgeted=frozenset(names[:count]))
        return chosen, memory_of(chosen, config, buffers, lambda dtype: 2 * item_size(dtype)).on_device(config)

    if (least := keeping(0)[1]) > config.memory_budget:
        raise ShardingError(
            f"memory_budget={show_bytes(config.memory_budget)} cannot be met on {plan.world_size} rank(s). The least "
            f"that would do is {show_bytes(least)} ({least} bytes). Raise it, or use more ranks or offload=True."
        )
    fits, too_many = 0, len(names) + 1
    while too_many - fits > 1:
        middle = (fits + too_many) // 2
        fits, too_many = (middle, too_many) if keeping(middle)[1] <= config.memory_budget else (fits, middle)
    return keeping(fits)[0]
