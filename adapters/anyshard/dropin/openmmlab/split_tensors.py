"""The tensors of a run that are split over the ranks, and the jobs for which all ranks are needed.

A job's arguments are JSON values, so that one rank can ask the others to join it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint import values, writer
from anyshard.checkpoint.dtypes import dtype_named
from anyshard.config import dtype_name
from anyshard.dropin.openmmlab.extras import extras_of, members_of
from anyshard.errors import ShardingError
from anyshard.state import ShardedParam, ShardedState, find_param, outline_states, param_of, part_of_state, read_grad

#: Names one split tensor in the same way on every rank: a kind, and then where to find it.
Source = Sequence[Any]
_SAVE = "Saving a checkpoint"


class SplitTensors:
    def __init__(self, states: Sequence[ShardedState], optimizers: Mapping[str, Any]) -> None:
        self.states, self.optimizers = list(states), dict(optimizers)
        self.roll_call = states[0].topology.roll_call
        self._params = [param for sharded in states for param in sharded.params]
        self._numbers = {param: number for number, param in enumerate(self._params)}
        self._averagers = [averages for sharded in states for averages in extras_of(sharded).averages]
        self._members = {key: members_of(optimizer) for key, optimizer in optimizers.items()}
        self._averages: dict[int, Mapping[str, tuple[ShardedParam, torch.Tensor]]] = {}

    def source_of(self, param: ShardedParam, kind: str = "weight") -> Source:
        return [kind, self._numbers[param]]

    def averages_number(self, averages: object) -> int:
        return self._averagers.index(averages)  # type: ignore[arg-type]

    def key_of(self, optimizer: Any) -> str:
        key = next((key for key, each in self.optimizers.items() if each is optimizer), None)
        if key is None:
            raise ShardingError(
                "Rank 0 alone asked for the state of an optimizer that is not the runner's, and the other ranks hold "
                "most of it. Give it to the runner, in a dict of optimizers, or save it on every rank."
            )
        return key

    def part(self, source: Source) -> tuple[ShardedParam, torch.Tensor]:
        """This rank's elements, and the weight that they are split like."""
        kind, *where = source
        if kind == "average":
            if where[0] not in self._averages:
                self._averages[where[0]] = self._averagers[where[0]]()
            return self._averages[where[0]][where[1]]
        if kind == "state":
            key, position, name, dtype = where
            param = param_of(self._members[key][position])
            return param, part_of_state(
                param, self.optimizers[key].state.get(param.local, {}), name, dtype_named(dtype)
            )
        param = self._params[where[0]]
        part = param.shard if kind == "weight" else read_grad(param.local)
        return param, torch.zeros_like(param.shard) if part is None else part

    def gather(self, sources: Sequence[Source], device: str | None = None, keeps: bool = True) -> list[torch.Tensor]:
        wholes = []
        for param, part in map(self.part, sources):
            whole = param.gather(part)
            if keeps:
                wholes.append(whole.to(device or whole.device))
        return wholes

    def describe(self, key: str) -> dict[int, tuple[dict[str, Any], dict[str, Source]]]:
        """For each split parameter that has state, by position: its plain values, and the sources of the rest."""
        self.roll_call.meet("optimizer.state_dict()")
        positions = {p: i for i, p in enumerate(map(find_param, self._members[key])) if p is not None and p.is_split}
        states = {param: self.optimizers[key].state.get(param.local, {}) for param in positions}
        described = {}
        for param, (dtypes, rest) in outline_states(self.states[0].topology.everyone, states).items():
            values.encode(rest, f"The state of {param.name!r}", _refuse)
            sources = {
                name: ["state", key, positions[param], name, dtype_name(dtype)] for name, dtype in dtypes.items()
            }
            described[positions[param]] = (rest, sources)
        return described  # type: ignore[return-value]

    def write(self, folder: str, save_id: str, layout: Any, share: writer.Share | None = None) -> None:
        """Each rank writes its ranges of the sources in `layout`. The first brings a `share` with all else."""
        rank, path = self.roll_call.rank, Path(folder)
        share = share or writer.Share(save_id, rank)
        with self.roll_call.together(_SAVE):
            for optimizer, name, field, source in layout:
                param, part = self.part(source)
                if param.is_first_copy:
                    entry = share.add_range(
                        "/".join(filter(None, (optimizer, name, field))), param.shape, param.start, part
                    )
                    if optimizer is None:
                        share.index["tensors"][name] = entry
                    else:
                        states = share.index["optimizers"].setdefault(optimizer, {"state": {}})["state"]
                        states.setdefault(name, {"values": {}, "tensors": {}})["tensors"][field] = entry
            path.mkdir(parents=True, exist_ok=True)
            share.write(path)


def _refuse(tensor: Any) -> Any:
    raise ShardingError(
        f"The optimizer keeps a tensor of shape {tuple(tensor.shape)} that has no value per element of its parameter, "
        "so its pieces cannot be joined. Use an elementwise optimizer, or save_optimizer=False."
    )
