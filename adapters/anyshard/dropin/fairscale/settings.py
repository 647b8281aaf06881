"""One `ShardConfig` from the arguments of nested wraps."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from anyshard.config import ShardConfig
from anyshard.dropin.fairscale.front import Front
from anyshard.errors import ShardingError
from anyshard.plan.build import keeps_precision
from anyshard.plan.units import has_forward
from anyshard.versions.groups import global_ranks

#: What `install()` was given.
INSTALLED: dict[str, Any] = {}

_PRECISION = {
    "param_dtype": "mixed_precision or compute_dtype",
    "reduce_dtype": "fp32_reduce_scatter",
    "buffer_dtype": "buffer_dtype",
    "offload": "move_params_to_cpu",
}


@dataclasses.dataclass(frozen=True)
class Wrap:
    """One wrap."""

    name: str
    wrapper: Front
    config: ShardConfig
    #: The options of ours that it was given.
    options: Mapping[str, Any]

    @property
    def label(self) -> str:
        return f"The wrap of {self.name!r}" if self.name else "The outermost wrap"

    def owners(self) -> list[nn.Module]:
        """The modules with parameters that no inner wrap has taken."""
        return [module for module in _members(self.wrapper._behind) if any(p is not None for p in _own(module))]

    def parameters(self) -> list[nn.Parameter]:
        """In the order of fairscale's flat parameter."""
        return list(dict.fromkeys(p for module in self.owners() for p in _own(module) if p is not None))


def _own(module: nn.Module) -> Any:
    return dict.values(module._parameters)  # the shards, also within a call


def _members(module: nn.Module) -> Iterator[nn.Module]:
    if not isinstance(module, Front):
        yield module
        for child in module.children():
            yield from _members(child)


def merge(units: Sequence[Wrap]) -> ShardConfig:
    """`units` starts with the outermost."""
    root = units[0]
    # Batch norms keep their precision under any config, which is what wraps of their own are for.
    deciding = [unit for unit in units if not all(map(keeps_precision, unit.owners()))] or [root]
    for unit in units:
        if _ranks(unit.config) != _ranks(root.config):
            raise _refuse_difference(unit, root, "process_group")
    for unit in deciding:
        for option, argument in _PRECISION.items():
            if getattr(unit.config, option) != getattr(deciding[0].config, option):
                raise _refuse_difference(unit, deciding[0], argument)
    marked = set(filter(has_forward, (unit.wrapper._plain for unit in units))) - {root.wrapper._plain}
    inner = [unit for unit in deciding if unit.wrapper._plain in marked] or [root]
    merged = {
        **vars(root.config),
        **{option: getattr(deciding[0].config, option) for option in _PRECISION},
        "strategy": "grad_op" if all(unit.config.strategy == "grad_op" for unit in inner) else "full",
        "device": next((unit.config.device for unit in units if unit.config.device is not None), None),
    }
    if marked:
        merged["units"] = lambda module: module in marked
    for unit in reversed(units):
        merged.update(unit.options)
    return ShardConfig(**merged)


def _ranks(config: ShardConfig) -> tuple[int, ...] | None:
    group = config.process_group
    ranks = tuple(global_ranks(group)) if isinstance(group, dist.ProcessGroup) else None
    return None if ranks is None or len(ranks) == dist.get_world_size() else ranks


def _refuse_difference(unit: Wrap, other: Wrap, argument: str) -> ShardingError:
    return ShardingError(
        f"{unit.label} and t{other.label[1:]} differ in {argument}, and all wraps of one model share that setting. "
        "Give them the same value, or make them separate models."
    )
