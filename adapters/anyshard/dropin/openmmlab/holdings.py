"""The tensors of a run that are split over the ranks, and the jobs for which all ranks are needed.

A job's arguments are JSON values, so that one rank can ask the others to join it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint import values, writer
from anyshard.checkpoint.tensorfile import dtype_named
from anyshard.config import dtype_name
from anyshard.dropin.openmmlab.extras import extras_of, members_of
from anyshard.errors import ShardingError
from anyshard.runtime.engine import Engine
from anyshard.runtime.pieces import Weight, read_grad, weight_of
from anyshard.runtime.viewer import collect

#: Names one split tensor in the same way on every rank: a kind, and then where to find it.
Source = Sequence[Any]
_SAVE = "Saving a checkpoint"


class Holdings:
    def __init__(self, engines: Sequence[Engine], optimizers: Mapping[str, Any]) -> None:
        self.engines, self.optimizers = list(engines), dict(optimizers)
        self.roll_call = engines[0].topology.roll_call
        self._weights = [weight for engine in engines for weight in engine.weights]
        self._numbers = {weight: number for number, weight in enumerate(self._weights)}
        self._shadows = [shadows for engine in engines for shadows in extras_of(engine).shadows]
        self._members = {key: members_of(optimizer) for key, optimizer in optimizers.items()}
        self._averages: dict[int, Mapping[str, tuple[Weight, torch.Tensor]]] = {}

    def source_of(self, weight: Weight, kind: str = "weight") -> Source:
        return [kind, self._numbers[weight]]

    def shadows_number(self, shadows: object) -> int:
        return self._shadows.index(shadows)  # type: ignore[arg-type]

    def key_of(self, optimizer: Any) -> str:
        key = next((key for key, each in self.optimizers.items() if each is optimizer), None)
        if key is None:
            raise ShardingError(
                "Rank 0 alone asked for the state of an optimizer that is not the runner's, and the other ranks hold "
                "most of it. Give it to the runner, in a dict of optimizers, or save it on every rank."
            )
        return key

    def part(self, source: Source) -> tuple[Weight, torch.Tensor]:
        """This rank's elements, and the weight that they are split like."""
        kind, *where = source
        if kind == "shadow":
            if where[0] not in self._averages:
                self._averages[where[0]] = self._shadows[where[0]]()
            return self._averages[where[0]][where[1]]
        if kind == "state":
            key, position, name, dtype = where
            piece = self._members[key][position]
            # An empty piece has no state.
            state = self.optimizers[key].state.get(piece, {}).get(name)
            return weight_of(piece), torch.zeros_like(piece, dtype=dtype_named(dtype)) if state is None else state
        weight = self._weights[where[0]]
        part = weight.range if kind == "weight" else read_grad(weight.piece)
        return weight, torch.zeros_like(weight.range) if part is None else part

    def gather(self, sources: Sequence[Source], device: str | None = None, keeps: bool = True) -> list[torch.Tensor]:
        wholes = []
        for weight, part in map(self.part, sources):
            whole = collect(weight.bucket.engine.topology, weight, part)
            if keeps:
                wholes.append(whole.to(device or whole.device))
        return wholes

    def describe(self, key: str) -> dict[int, tuple[dict[str, Any], dict[str, Source]]]:
        """For each split parameter that has state, by position: its plain values, and the sources of the rest."""
        optimizer, mine = self.optimizers[key], []
        with self.roll_call.together("optimizer.state_dict()"):
            for position, piece in enumerate(self._members[key]):
                weight, state = getattr(piece, "_anyshard_weight", None), optimizer.state.get(piece)
                if state and weight and weight.is_split and weight.start == 0 < weight.stop and _writes(weight):
                    split = {name: value for name, value in state.items() if weight.is_per_element(name, value)}
                    rest = {name: value for name, value in state.items() if name not in split}
                    dtypes = {name: dtype_name(value.dtype) for name, value in split.items()}
                    mine.append([position, values.encode(rest, f"The state of {weight.name!r}", _refuse), dtypes])
        return {
            position: (
                values.decode(rest, _refuse),
                {name: ["state", key, position, name, dtype] for name, dtype in dtypes.items()},
            )
            for described in self.roll_call.exchange("optimizer.state_dict()", mine)
            for position, rest, dtypes in described
        }

    def write(self, folder: str, save_id: str, layout: Any, share: writer.Share | None = None) -> None:
        """Each rank writes its ranges of the sources in `layout`. The first brings a `share` with all else."""
        rank, path = self.roll_call.rank, Path(folder)
        share = share or writer.Share(save_id, rank)
        with self.roll_call.together(_SAVE):
            for optimizer, name, field, source in layout:
                weight, part = self.part(source)
                if _writes(weight):
                    entry = share.add_range(
                        "/".join(filter(None, (optimizer, name, field))), weight.shape, weight.start, part
                    )
                    if optimizer is None:
                        share.index["tensors"][name] = entry
                    else:
                        states = share.index["optimizers"].setdefault(optimizer, {"state": {}})["state"]
                        states.setdefault(name, {"values": {}, "tensors": {}})["tensors"][field] = entry
            path.mkdir(parents=True, exist_ok=True)
            share.write(path)


def _writes(weight: Weight) -> bool:
    """One replica of each range does."""
    return weight.bucket.engine.topology.everyone.rank < weight.bucket.plan.shard_size


def _refuse(tensor: Any) -> Any:
    raise ShardingError(
        f"The optimizer keeps a tensor of shape {tuple(tensor.shape)} that has no value per element of its parameter, "
        "so its pieces cannot be joined. Use an elementwise optimizer, or save_optimizer=False."
    )
