"""A load's writes to the model. They wait until a module's code may look, and then all ranks make them together."""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterable, Iterator
from typing import NamedTuple, Union

import torch

from anyshard.checkpoint.backup import Backup
from anyshard.errors import ShardingError, some_of
from anyshard.formats.contents import StoredTensor
from anyshard.formats.equality import same_value
from anyshard.state import ShardedParam, ShardedState, part_of, state_of_param
from anyshard.tensors.expressions import checksum
from anyshard.tensors.tensor import GlobalTensor, storage_behind
from anyshard.tensors.whole import value_of

Target = Union[ShardedParam, torch.Tensor]


class _OwnValues(NamedTuple):
    """What this rank writes."""

    values: torch.Tensor


_Source = Union[StoredTensor, torch.Tensor, _OwnValues]


class Writes:
    def __init__(self, sharded: ShardedState, call: str, backup: Backup | None, reads_first: bool) -> None:
        """With `reads_first`, all is read before anything is written, so no backup is needed."""
        self.backup, self._sharded, self._call, self._reads_first = backup, sharded, call, reads_first
        self._pending: list[tuple[Target, _Source]] = []
        self._inner = set(sharded.family()[1:])
        self._tied: dict[ShardedParam, _Source] = {}
        #: One that all ranks know of.
        self._failure: ShardingError | None = None
        self._are_together = True

    def add(self, target: Target, value: StoredTensor | torch.Tensor) -> None:
        source = self._own_part(target, value) if isinstance(value, GlobalTensor) else value
        if isinstance(target, ShardedParam) and len(target.slot.names) > 1:
            if target in self._tied:
                _require_tied(target, self._tied[target], source)
                return
            self._tied[target] = source
        self._pending.append((target, source))

    def forget_ties(self, targets: Iterable[Target]) -> None:
        """These are about to be written a second time."""
        for target in targets:
            if isinstance(target, ShardedParam):
                self._tied.pop(target, None)

    def _own_part(self, target: Target, value: GlobalTensor) -> _OwnValues:
        storage = storage_behind(value)
        if storage is None or storage.label is not None:  # it may be a weight that we are about to write
            self.flush()
        values = part_of(target, value) if isinstance(target, ShardedParam) else value_of(value, self._call)
        return _OwnValues(values.clone())

    def read(self) -> None:
        """After this, nothing more is read."""
        if self._reads_first:
            self._pending = [(target, _OwnValues(_values(target, source))) for target, source in self._pending]
        else:
            self.flush()

    def flush(self) -> None:
        pending, self._pending = self._pending, []
        by_model: dict[ShardedState, list[tuple[Target, _Source]]] = {each: [] for each in self._sharded.family()}
        for target, source in pending:
            by_model[self._model_of(target)].append((target, source))
        self._agree(None, _digest(by_model[self._sharded]))
        for model in self._sharded.family():
            self._write(model, by_model[model])
        if self._sharded.has_own or any(isinstance(target, ShardedParam) for target, _ in pending):
            self._agree(None)  # so that no rank reads another's shard too early

    def _model_of(self, target: Target) -> ShardedState:
        """The inner model whose ranks write it together, or else the one that is being loaded."""
        owner = state_of_param(target) if isinstance(target, ShardedParam) else self._sharded
        return owner if owner in self._inner else self._sharded

    def _write(self, model: ShardedState, pending: list[tuple[Target, _Source]]) -> None:
        has_shards = any(isinstance(target, ShardedParam) for target, _ in pending)
        with model.writing_shards(self._call) if has_shards else contextlib.nullcontext(), torch.no_grad():
            for target, source in pending:
                values = _values(target, source)
                if self.backup is not None:
                    self.backup.keep(target)
                if isinstance(target, ShardedParam):
                    target.local.view(-1).copy_(values)
                else:
                    target.copy_(values.reshape(target.shape))

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """If this block fails on any rank, it fails on all, and the backup is put back."""
        try:
            try:
                yield
                self.flush()
                self._agree(None)
            except Exception as error:
                self._agree(error)
        except ShardingError:
            if self.backup is not None:
                # Ranks that are lost, or whose hooks have written other values, are refused at their next call too.
                if self._are_together:
                    for model in self._sharded.family():
                        with contextlib.suppress(ShardingError), model.writing_shards(self._call):
                            self.backup.restore_shards(p for p in self.backup.params() if self._model_of(p) is model)
                self.backup.restore_modules()
            raise

    def _agree(self, error: Exception | None, digest: int = 0) -> None:
        """A rank that has failed comes here once, and meets the others at whichever such point they reach next."""
        if self._failure is not None:
            raise self._failure
        try:
            self._compare(error, digest)
        except ShardingError as failure:
            self._failure = failure
            raise

    def _compare(self, error: Exception | None, digest: int) -> None:
        roll_call, urgency = self._sharded.topology.roll_call, int(error is not None)
        self._are_together = False
        try:
            reports = roll_call.exchange(self._call, (urgency, digest))
        except ShardingError:
            # The others were waiting for this rank within a module's code. They have an error now, and come here.
            urgency *= 2
            reports = roll_call.exchange(self._call, (urgency, digest))
        self._are_together = True
        if highest := max(report[0] for report in reports):
            roll_call.barrier(self._call, error if urgency == highest else None)
        if len({report[1] for report in reports}) > 1:
            raise ShardingError(
                f"In {self._call}, the model's load hooks gave the ranks different values for a weight. Make them "
                "compute the same on all ranks, as by seeding them alike."
            )


def _values(target: Target, source: _Source) -> torch.Tensor:
    if isinstance(source, _OwnValues):
        return source.values
    if isinstance(source, StoredTensor):
        return target.read(source) if isinstance(target, ShardedParam) else source.whole()
    return target.cut(source.detach()) if isinstance(target, ShardedParam) else source.detach()


def _digest(pending: list[tuple[Target, _Source]]) -> int:
    """Each rank takes its range of a value that a hook has made, so values that differ would be mixed."""
    described = [
        (target.name, checksum(source) if isinstance(source, torch.Tensor) else None)
        for target, source in pending
        if isinstance(target, ShardedParam)
    ]
    return zlib.crc32(ascii(described).encode())


def _require_tied(param: ShardedParam, first: _Source, other: _Source) -> None:
    if first is not other and not same_value(_values(param, first).cpu(), _values(param, other).cpu()):
        raise ShardingError(
            f"The model ties {some_of(param.slot.names)}, but the checkpoint has different values for them. "
            "Build the model without that tie."
        )
