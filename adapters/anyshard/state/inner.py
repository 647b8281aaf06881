"""Sharded models within a sharded model, such as experts on a process group of their own.

Each stays a model of its own. The outer one is built without them, and then takes them in for norms and checkpoints.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping

from torch import nn

from anyshard.errors import ShardingError, name_ranks
from anyshard.front import behind_fronts
from anyshard.plan.ignored import FOLLOWS_FSDP
from anyshard.ranks.topology import Team
from anyshard.state.sharded import ShardedState, sharded_states_in


@contextlib.contextmanager
def without_inner_models(root: object) -> Iterator[dict[str, ShardedState]]:
    """For the length of the block, an empty module stands in the place of each. Gives them by their paths."""
    states = sharded_states_in(root)
    if not states or not isinstance(root, nn.Module) or any(each.root is behind_fronts(root) for each in states):
        yield {}
        return
    if FOLLOWS_FSDP in vars(root):
        by_module = {each.root: each for each in states if FOLLOWS_FSDP in vars(each.root)}
    else:
        by_module = {s.front: s for s in states if s.config.process_group is not None or s.config.mesh is not None}
    found: dict[str, ShardedState] = {}
    with contextlib.ExitStack() as stack:
        for prefix, parent in root.named_modules():  # which comes to the children after their parent
            for name, child in list(parent._modules.items()):
                if child is not None and (inner := by_module.get(child) or by_module.get(behind_fronts(child))):
                    found[f"{prefix}.{name}".lstrip(".")] = inner
                    stack.callback(parent._modules.__setitem__, name, child)
                    parent._modules[name] = nn.Module()
        yield found


def check_ranks(inner: Mapping[str, ShardedState], team: Team) -> None:
    for path, each in inner.items():
        if others := [rank for rank in each.topology.everyone.ranks if rank not in team.ranks]:
            raise ShardingError(
                f"{path!r} is sharded over {name_ranks(others)} too, which the model around it lacks. Give the inner "
                "model a process group within that of the outer."
            )


def take_in(sharded: ShardedState, inner: Mapping[str, ShardedState]) -> None:
    """Once they are back in their places. The FSDPs average such a gradient over its own group, and so do drop-ins."""
    sharded.inner, data = list(dict.fromkeys(inner.values())), sharded.topology.data
    for each in sharded.inner:
        each.outer = sharded
        share = len(set(data.ranks).intersection(each.topology.data.ranks)) / data.size
        for param in () if FOLLOWS_FSDP in vars(sharded.root) else (p for one in each.family() for p in one.params):
            param.gradient_scale *= share
    if inner or sharded.has_own:
        sharded.take_stock()
